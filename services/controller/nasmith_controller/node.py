"""Runs `ray start --block` until the parent process exits. The parent sets Ray's environment."""

import os
import signal
import sys

from nasmith.utils.process import block_sigint, stop_on_parent_exit


def main() -> None:
    block_sigint()
    stop_on_parent_exit(lambda: os.kill(os.getpid(), signal.SIGTERM))
    from ray.scripts.scripts import start

    start(["--block", *sys.argv[1:]])


if __name__ == "__main__":
    main()
