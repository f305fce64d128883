"""python -m nasmith.testing AGENT [SETTINGS_AS_JSON]"""

import argparse
import json
import sys
import traceback

from nasmith.errors import NasmithError
from nasmith.testing import resolve_agent
from nasmith.testing.contract import CHECKS, SPACES, ContractCase


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the agent contract on every built-in space.")
    parser.add_argument("agent", help="an installed name, or module:Class")
    parser.add_argument("settings", nargs="?", type=json.loads, default={}, help="as JSON")
    args = parser.parse_args()
    try:
        agent_class, failure_count = resolve_agent(args.agent), 0
    except NasmithError as error:
        sys.exit(f"error: {error}")
    for space in SPACES:
        for check in CHECKS:
            try:
                check(ContractCase(agent_class, args.settings, space))
            except Exception:
                failure_count += 1
                print(f"FAILED {check.__name__} on {space}\n{traceback.format_exc()}")
    print(f"{len(SPACES) * len(CHECKS) - failure_count} passed, {failure_count} failed")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
