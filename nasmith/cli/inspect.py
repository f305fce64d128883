"""The command that reports an architecture's cost without a service."""

import re
from typing import Annotated, Any

from typer import Argument, Option, Typer

from nasmith.cli import options
from nasmith.cli.output import format_encoding, print_json, print_stdout
from nasmith.errors import SpecError
from nasmith.utils.units import format_count

app = Typer()


def parse_architecture(text: str) -> Any:
    """Parse `text` as a published name, JSON, or the BlockQNN paper's notation: `(1,4,0,0,0) (2,7,0,0,0)`."""
    from nasmith.utils.yaml_loader import parse_yaml

    text = text.strip()
    if re.fullmatch(r"[\[\]()\d,\s]+", text) and "(" in text:
        layers = re.sub(r"\)\s*\(", "),(", text.strip("[]")).replace("(", "[").replace(")", "]")
        text = f"[{layers}]"
    return parse_yaml(text, "the encoding")


@app.command("inspect")
def inspect_architecture(
    space_name: Annotated[str, Argument(metavar="SPACE")],
    architecture: Annotated[str, Argument(metavar="NAME_OR_ENCODING", help="Such as block-qnn-s, or JSON.")],
    classes: Annotated[int | None, Option(min=1, max=10**6, help="Default: 10, or 91 for detection.")] = None,
    size: Annotated[int | None, Option(min=8, max=2048, help="The input size in pixels.")] = None,
    task: Annotated[str | None, Option(help="The task, if the space supports several.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="A space setting, such as width=80.")] = None,
    as_json: options.Json = False,
) -> None:
    """Count an architecture's parameters and multiply-adds."""
    from nasmith.jobs.job_file import apply_assignments
    from nasmith.schemas.data import Problem, scale_input_size
    from nasmith.search.profiling import get_or_profile_cost
    from nasmith.space import get_architecture_settings, make_space

    values: dict[str, Any] = {}
    apply_assignments(values, [setting.removeprefix("space.") for setting in settings or []])
    name_or_encoding = parse_architecture(architecture)
    space = make_space(space_name, values := get_architecture_settings(space_name, name_or_encoding, values))
    default, data_defaults = space.problem, space.get_data_defaults()
    if task not in (None, default.task, *space.other_tasks):
        raise SpecError(f"the {space_name} space does not support the task {task!r}")
    size = size or data_defaults.get("size") or default.size[0]
    shape = scale_input_size((size, size), data_defaults.get("size_factor", 1))
    space = make_space(space_name, values, Problem(classes or default.classes, shape, task or default.task))
    cost = get_or_profile_cost(space, encoding := space.parse(name_or_encoding))
    if as_json:
        result = {"params": cost.params, "macs": cost.macs, "encoding": encoding, "key": space.key(encoding)}
        print_json({**result, "space": {"name": space_name, **space.config.model_dump(mode="json")}})
        return
    height, width = space.get_input_spec(encoding).size
    print_stdout(f"parameters     {format_count(cost.params or 0)} ({cost.params:,})")
    print_stdout(f"multiply-adds  {format_count(cost.macs or 0)} at {height}x{width}")
    print_stdout(f"settings       {', '.join(f'{name}={value}' for name, value in space.config)}")
    print_stdout(f"encoding       {format_encoding(encoding)}")
