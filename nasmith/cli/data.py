"""Commands that process a dataset without a service."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from nasmith.cli import options, output
from nasmith.cli.output import print_stderr, print_stdout
from nasmith.cli.submit import parse_data_source

if TYPE_CHECKING:
    from nasmith.schemas.data import DataSpec

app, data_app = Typer(), Typer(help="Work with datasets.", no_args_is_help=True)
app.add_typer(data_app, name="data")

DataSource = Annotated[str, Argument(metavar="PATH", help="A dataset's path or name.")]


@data_app.command("check")
def check_dataset(
    source: DataSource,
    size: Annotated[int | None, Option(help="The input size in pixels. Default: from the images.")] = None,
    task: Annotated[str | None, Option(help="The task, or all, if there are labels for several.")] = None,
    as_json: options.Json = False,
) -> None:
    """Read every image, and report the dataset's contents and repairs."""
    from nasmith.data import prepare
    from nasmith.settings import Settings

    with _show_progress_bar("reading the images") as progress:
        spec, settings = _create_data_spec(source, size=size, task=task), Settings.load()
        summary = prepare.check_dataset(spec, cache=settings.ensure_directory("cache"), progress=progress)
    if as_json:
        output.print_json(summary)
        return
    print_stdout("\n".join([f"format: {summary.format}", *output.describe_data(summary)]))
    for name, data in summary.tasks.items():
        rows = zip(data.classes, *(split.per_class for split in data.splits.values()), strict=True)
        output.print_table([name if summary.others else "class", *data.splits], rows)


@data_app.command("pseudo-label")
def label_dataset(
    source: DataSource,
    teacher: Annotated[list[str], Option(help="An export directory, torchvision:MODEL or hf:REPOSITORY.")],
    out: Annotated[Path, Option(help="The new directory to write.")],
    as_json: options.Json = False,
) -> None:
    """Copy a dataset, adding the classes, boxes or masks that trained models predict."""
    from nasmith.data.prepare import read_source_for_labeling
    from nasmith.pseudo_labeling.labeler import pseudo_label
    from nasmith.pseudo_labeling.teachers import load_teacher
    from nasmith.settings import Settings

    spec = _create_data_spec(source, task="all")
    dataset = read_source_for_labeling(spec, Settings.load().ensure_directory("cache"))
    teachers, image_count = list(map(load_teacher, teacher)), len(dataset.labels)
    with _show_progress_bar("labeling") as progress:
        skipped = pseudo_label(dataset, teachers, out.expanduser(), lambda n: progress(n, image_count))
    for line in [*dataset.repairs, *(f"skipped {image}" for image in skipped)]:
        print_stderr(line)
    tasks, written_count = [model.task for model in teachers], image_count - len(skipped)
    message = f"wrote {written_count:,} images to {out}, model-labelled for {' and '.join(tasks)}"
    output.print_result(as_json, {"out": str(out), "images": written_count, "model_labelled": tasks}, message)


def _create_data_spec(source: str, **settings: Any) -> "DataSpec":
    """Return the spec of the dataset `source` with `settings`. A path is made absolute."""
    from nasmith.schemas.data import DataSpec

    if "path" in (location := parse_data_source(source)):
        location["path"] = str(Path(source).expanduser().resolve())
    return DataSpec.parse(location | settings)


@contextmanager
def _show_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar if standard error is a terminal. The callback takes (completed, total)."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
