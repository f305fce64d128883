"""Formats and prints results. Control characters from users and their files are always escaped."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nasmith.utils.units import format_count, format_metric_name

if TYPE_CHECKING:
    from nasmith.schemas.data import DataSummary
    from nasmith.schemas.job import Job
    from nasmith.schemas.results import Comparison, Interval
    from nasmith.schemas.trial import Trial

MAX_PRINTED_CLASSES = 20


def escape_unprintable(text: str) -> str:
    """Return `text` with each unprintable character except newline replaced by its escape sequence."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_stdout(text: str = "") -> None:
    print(escape_unprintable(text), flush=True)


def print_stderr(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=lambda model: model.model_dump(mode="json")))


def print_result(as_json: bool, value: Any, text: str) -> None:
    """Print `value` as JSON if `as_json`, and otherwise `text`."""
    print_json(value) if as_json else print_stdout(text)


def print_state(job: Job, as_json: bool) -> None:
    print_result(as_json, job, f"job {job.id} is {job.state}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns, without wrapping or truncation, so that cells can be copied."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print_stdout("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def format_encoding(encoding: Any) -> str:
    return json.dumps(encoding, separators=(",", ":"))


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def describe_data(data: DataSummary) -> list[str]:
    """Return the lines that summarize `data`, followed by its notes and repairs."""
    splits = ", ".join(f"{split.images:,} {name}" for name, split in data.splits.items())
    height, width = data.size
    boxes = f"; {sum(split.boxes for split in data.splits.values()):,} boxes" if data.box_fit else ""
    lines = [f"{data.task}, {len(data.classes)} classes; images: {splits}; input {height}x{width}{boxes}"]
    for other in data.others:
        teacher = f", model-labelled by {other.model_labelled_by}" if other.model_labelled_by else ""
        lines.append(f"also {other.task}, {len(other.classes)} classes{teacher}")
    return [*lines, *data.notes, *(f"repaired: {repair}" for repair in data.repairs)]


def print_trials(trials: Sequence[Trial]) -> None:
    """Print `trials` as a table, without the columns that have no values."""
    # The metrics are shown beside a reward with cost terms, so that it is not mistaken for one of them.
    has_cost_terms = any(trial.reward not in trial.metrics.values() for trial in trials)
    metrics = ("accuracy", "balanced_accuracy", "ap", "ap50", "miou") if has_cost_terms else ("ap50",)
    columns = {
        "trial": [trial.id for trial in trials],
        "task": [trial.task or "-" for trial in trials],
        "level": ["final" if trial.label else str(trial.level) for trial in trials],
        "reward": [format_number(trial.reward) for trial in trials],
        **{name: [format_number(trial.metrics.get(name)) for trial in trials] for name in metrics},
        "params": [format_count(trial.params) if trial.params else "-" for trial in trials],
        "macs": [format_count(trial.macs) if trial.macs else "-" for trial in trials],
        "latency": [_format_latency(trial) for trial in trials],
        "encoding": [format_encoding(trial.encoding) for trial in trials],
    }
    names = [name for name, cells in columns.items() if set(cells) - {"-", "0"} or name == "reward"]
    print_table(names, zip(*(columns[name] for name in names), strict=True))


def print_comparison(comparison: Comparison, data: DataSummary) -> None:
    """Print the scores and costs of the models in `comparison`, their exits, and the summary."""
    models, metric, classes = comparison.models, format_metric_name(comparison.metric), data.classes
    score_label = f"{data.held_out_split} {metric}, %"
    leads = ["the winner's lead", *(_format_percent(m.lead, m.lead_interval, "+") for m in models)]
    rows = [
        [score_label, *(_format_percent(m.score, m.interval) for m in models)],
        *([leads] if len(models) > 1 else []),
        ["parameters", *(format_count(m.params or 0) for m in models)],
        ["multiply-adds", *(format_count(m.macs or 0) for m in models)],
        ["latency, ms", *(f"{m.latency_ms or 0:.3g}" for m in models)],
        ["epochs", *(f"{m.epochs:.3g}" for m in models)],
    ]
    class_metric = "recall" if "accuracy" in metric else metric.removeprefix("m")
    by_score = sorted(range(len(classes)), key=lambda i: 2 if (s := models[0].per_class[i]) is None else s)
    for i in sorted(by_score[:MAX_PRINTED_CLASSES]):
        rows.append([f"{class_metric} of {classes[i]}", *(_format_percent(m.per_class[i]) for m in models)])
    print_stdout()
    print_table([data.task, *(m.label for m in models)], rows)
    if len(classes) > MAX_PRINTED_CLASSES:
        print_stdout(f"These are the winner's {MAX_PRINTED_CLASSES} weakest classes; --json has all.")
    exit_rows = []
    for model in models:
        for early_exit in model.exits:
            score = _format_percent(early_exit.test_metrics[comparison.metric])
            costs = format_count(early_exit.params or 0), format_count(early_exit.macs or 0)
            exit_rows.append([model.label, early_exit.stacks, score, *costs])
    if exit_rows:
        print_stdout()
        print_table(["", "stacks", score_label, "parameters", "multiply-adds"], exit_rows)
    for model in models:
        if model.over_limits:
            print_stdout(f"{model.label}: {model.over_limits}")
    print_stdout(f"\n{comparison.summary}")


def _format_latency(trial: Trial) -> str:
    return f"{'' if trial.latency_measured else '~'}{trial.latency_ms:.3g} ms" if trial.latency_ms else "-"


def _format_percent(value: float | None, interval: Interval | None = None, sign: str = "") -> str:
    """Format the fraction `value` and its `interval` in percent. `sign` is the format's sign option."""
    bounds = f" ({100 * interval[0]:{sign}.1f} to {100 * interval[1]:{sign}.1f})" if interval else ""
    return "-" if value is None else f"{100 * value:{sign}.1f}{bounds}"
