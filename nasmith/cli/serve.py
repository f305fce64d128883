"""Commands that run the service."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import nasmith
from nasmith.cli import options
from nasmith.cli.output import print_result, print_stdout
from nasmith.errors import NasmithError

app = Typer()

DEFAULT_PORT = 8470


@app.command("serve")
def run_service(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 selects a free one.")] = DEFAULT_PORT,
    data_root: Annotated[
        list[Path] | None,
        Option(exists=True, file_okay=False, resolve_path=True, help="A readable directory. Repeatable."),
    ] = None,
    master_only: Annotated[bool, Option("--master-only", help="Start no controller or workers.")] = False,
) -> None:
    """Run the service until Ctrl-C."""
    from nasmith.client.transport import ServiceConnectionError
    from nasmith.launcher.service import start_service
    from nasmith.quiet_ray import TOKEN_FILE
    from nasmith.settings import Settings
    from nasmith.utils.login_tokens import create_login_link

    settings, workers = Settings.load(), not master_only
    token = settings.get_token()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    service = start_service(settings, host=host, port=port, data_roots=data_root or (), workers=workers)
    try:
        with suppress(ServiceConnectionError), nasmith.Client(service.url, token) as client:
            client.get_status()
            print_stdout(f"nasmith is serving at {service.url} (`nasmith token` prints the token)")
            if settings.log_format == "text":  # JSON logs are collected, so they omit the login link
                print_stdout(f"open {create_login_link(service.url, token)} (within 10 minutes, to log in)")
            while workers and not service.stopped.wait(0.2):
                if pool := client.get_status().pool:
                    print_stdout(f"workers: {pool.workers} on {pool.device}")
                    if pool.dashboard:
                        path = settings.ensure_directory("ray") / TOKEN_FILE
                        print_stdout(f"Ray dashboard: open {pool.dashboard} and paste the token in {path}")
                    break
        service.stopped.wait()
    except KeyboardInterrupt:
        pass
    finally:
        service.stop()
    if service.error:
        raise NasmithError(service.error)


@app.command("controller")
def run_controller(
    ray: Annotated[str | None, Option(metavar="HOST:PORT", help="The Ray cluster's head.")] = None,
) -> None:
    """Run workers for a running master, on this machine or on a Ray cluster, until Ctrl-C."""
    from nasmith.launcher.ray_node import parse_head_address
    from nasmith.launcher.service import find_running_service, start_controller
    from nasmith.quiet_ray import get_cluster_environment
    from nasmith.settings import Settings

    settings = Settings.load()
    service = find_running_service(settings)
    if not (url := settings.url or (service and service.url)):
        raise NasmithError("no master: set NASMITH_URL, or start one with `nasmith serve --master-only`")
    if service and service.has_workers:
        raise NasmithError(f"the service on {settings.home} already has this machine's workers")
    if head := ray and parse_head_address(ray):
        get_cluster_environment()
    with nasmith.Client(url, settings.get_token()) as client:
        client.get_status()
    print_stdout(f"working for {url}")
    start_controller(settings, url, dashboard=True, head=head).supervise()


@app.command("node")
def run_node(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="The address of the cluster's head.")],
    head: Annotated[bool, Option("--head", help="Run the head, which has no workers.")] = False,
    dashboard: Annotated[bool, Option(help="Serve Ray's dashboard on the head's 127.0.0.1:8265.")] = True,
) -> None:
    """Make this machine a node of a Ray cluster, until Ctrl-C."""
    from nasmith.launcher.ray_node import parse_head_address, start_node, wait_for_head
    from nasmith.quiet_ray import quiet_ray
    from nasmith.settings import Settings
    from nasmith.utils import logs

    settings, address = Settings.load(), parse_head_address(address)
    logs.configure_logging("node")
    with quiet_ray(settings.ensure_directory("ray-head" if head else "ray-node"), address) as ray_options:
        if head:
            settings = settings.model_copy(update={"cpus": 0, "gpus": 0})
        else:
            wait_for_head(address)
        start_node(settings, ray_options, head=head, dashboard=dashboard).supervise()


@app.command("token")
def print_token(
    worker: Annotated[bool, Option("--worker", help="Print the token for `nasmith controller`.")] = False,
    link: Annotated[bool, Option("--link", help="Print a login link for a browser.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print the bearer token."""
    from nasmith.launcher.service import find_running_service
    from nasmith.settings import Settings, derive_worker_token
    from nasmith.utils.login_tokens import create_login_link

    secret = (settings := Settings.load()).get_token()
    if link:
        if not (url := settings.url or ((service := find_running_service(settings)) and service.url)):
            raise NasmithError("no service is running: start one with `nasmith serve`, or set NASMITH_URL")
        secret = create_login_link(url, secret)
    elif worker:
        secret = derive_worker_token(secret)
    print_result(as_json, secret, secret)


@app.command("secrets")
def generate_secrets() -> None:
    """Print new secrets for a cluster, in the format of the file that docker/ and k8s/ read."""
    from secrets import token_hex

    from nasmith.settings import derive_worker_token

    values = {name: token_hex(32) for name in ("token", "auth_token", "postgres_password")}
    for name, secret in {**values, "worker_token": derive_worker_token(values["token"])}.items():
        print(f"{name}={secret}")
