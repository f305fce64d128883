"""Commands that train one architecture, and export and run trained models."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import nasmith
from nasmith.cli import options
from nasmith.cli.inspect import parse_architecture
from nasmith.cli.output import print_json, print_result, print_stderr, print_stdout
from nasmith.cli.submit import apply_overrides, load_job, run_job
from nasmith.errors import NasmithError, SpecError

app = Typer()


@app.command("train")
def train_architecture(
    architecture: Annotated[
        str, Argument(help="A job id (for its best trial), a trial id, a published name or an encoding.")
    ],
    source: Annotated[
        str | None, Argument(metavar="[DATA_OR_JOB_FILE]", help="Default: the data of that job or trial.")
    ] = None,
    space: Annotated[str | None, Option(help="Default: the space of the published name, or nsc.")] = None,
    width: Annotated[int | None, Option(help="The channels of the first stage, or of a neck.")] = None,
    depth: Annotated[int | None, Option("--depth", "--repeats", help="The blocks per stage.")] = None,
    stacks: Annotated[int | None, Option(help="The number of times that a neck is repeated.")] = None,
    phi: Annotated[float | None, Option(help="The compound scaling coefficient of a neck's network.")] = None,
    epochs: Annotated[float | None, Option(help="Default: as many as --time allows.")] = None,
    time: Annotated[str | None, Option(help="The time budget. Default without --epochs: 15m.")] = None,
    compare: options.Compare = False,
    seed: options.Seed = None,
    name: options.Name = None,
    assignments: options.Assignments = None,
    detach: options.Detach = False,
    as_json: options.Json = False,
) -> None:
    """Train one architecture fully, as a job that can be paused and resumed."""
    from nasmith.schemas.trial import split_trial_id

    is_id = re.fullmatch(r"[0-9a-f]{10}", split_trial_id(architecture)[0])
    job = _get_retraining_spec(architecture) if is_id else {"train": parse_architecture(architecture)}
    job |= load_job(source) if source else {}
    if not job.get("data"):
        raise SpecError("DATA_OR_JOB_FILE is missing: name the data to train on, after the architecture")
    overrides = {
        "space.name": space,
        "space.width": width,
        "space.repeats": depth,
        "space.stacks": stacks,
        "space.phi": phi,
        "final.epochs": epochs,
        "final.baselines": "all" if compare else None,
        "budget.time": time,
        "seed": seed,
        "name": name,
    }
    run_job(apply_overrides(job, overrides, assignments), as_json, detach)


def _get_retraining_spec(job_or_trial_id: str) -> dict[str, Any]:
    """Return the settings of a job that fully trains the trial, or the job's best trial."""
    from nasmith.jobs.views import create_retraining_spec
    from nasmith.schemas.trial import split_trial_id

    job_id, trial_number = split_trial_id(job_or_trial_id)
    with nasmith.connect(workers=False) as client:
        job = client.get_job(job_id)
        trials = (
            [client.get_trial(job_or_trial_id)]
            if trial_number is not None
            else client.list_best_trials(job_id, 1)
        )
    if not trials:
        raise NasmithError(f"job {job_id} has no completed trial")
    return create_retraining_spec(job, trials[0])


@app.command("export")
def export_model(
    job_id: options.JobId,
    out: Annotated[Path, Option(help="The directory to write.")],
    model: Annotated[str | None, Option(help="A label, such as winner. Default: best on validation.")] = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Write a trained model as PyTorch source, safetensors weights and ONNX."""
    with nasmith.connect(workers=False) as client:
        files = [str(path) for path in client.export(job_id, out, model, task)]
        result = client.get_job(job_id).get_comparison(task)
    if result and not model and (result.verdict == "worse" or result.delivered != "winner"):
        print_stderr(result.summary)
    print_result(as_json, {"files": files}, "\n".join(files))


@app.command("predict")
def predict_images(
    model: Annotated[str, Argument(metavar="EXPORT_OR_JOB", help="An export directory, or a job's id.")],
    images: Annotated[list[Path], Argument(help="Image files, or directories of them.")],
    top: Annotated[int, Option(min=1, help="The number of classes to show for each image.")] = 3,
    min_score: Annotated[float, Option(min=0, max=1, help="The minimum score of a detection.")] = 0.4,
    stacks: Annotated[int | None, Option(min=1, help="The stack at which an anytime network exits.")] = None,
    out: Annotated[Path, Option(help="The directory for masks and annotated images.")] = Path("predictions"),
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Classify images with a trained model, or predict and draw their boxes or masks."""
    import tempfile

    from nasmith.export import inference

    rows = []
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(model).expanduser()
        if not directory.exists() and model.isalnum():
            with nasmith.connect(workers=False) as client:
                client.export(model, directory := Path(temp_directory), task=task)
        exported = inference.ExportedModel(directory, stacks)
    for row in inference.predict_files(exported, images, top, min_score=min_score, output_directory=out):
        rows.append(row)
        if "error" in row:
            print_stderr(f"{row['image']}: {row['error']}")
        elif not as_json:
            suffix = f" ({row['drawn']})" if "drawn" in row else ""
            print_stdout(f"{row['image']}: {exported.task.describe_prediction(row, top)}{suffix}")
    if as_json:
        print_json(rows)
    if error_count := sum("error" in row for row in rows):
        raise NasmithError(f"{error_count} of {len(rows)} images could not be read")
