"""Creates the figures of a job and the learning curves of its trials."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from markupsafe import Markup

from nasmith.errors import format_exception
from nasmith.schemas.job import Job
from nasmith.schemas.trial import Probabilities, Trial, format_trial_id
from nasmith.tasks.registry import TASKS
from nasmith_master.storage.database import JobStore
from nasmith_master.storage.rows import ChartRow
from nasmith_master.web.charts import Axis, Series, render_chart, render_heat_map
from nasmith_master.web.svg import MUTED_COLOR, TEXT_COLOR, Point

log = logging.getLogger(__name__)

COST_TITLES = {"params": "parameters", "macs": "multiply-adds", "latency_ms": "latency (ms)"}
MIN_PAIR_COUNT = 5
"""The minimum sample size at which a rank correlation is reported."""
MAX_LINK_COUNT = 200


class Figure(NamedTuple):
    title: str
    svg: Markup | None
    caption: str = ""


def create_job_figures(store: JobStore, job: Job, *, with_links: bool) -> list[Figure]:
    """Return the figures of `job` that have data. `with_links` links points to the pages of their trials.

    If a stored trial is invalid, returns one empty figure whose caption is the error.
    """
    try:
        if job.spec.supernet:
            return list(_plot_probabilities(store.get_probabilities(job.id)))
        return [figure for figure in _plot_search(store, job, with_links) if figure.svg]
    except (ValueError, TypeError, AttributeError) as error:
        log.warning("job %s has no charts", job.id, exc_info=True)
        return [Figure("No charts", Markup(), format_exception(error))]


def render_learning_curves(trials: Sequence[Trial], get_label: Callable[[Trial], str]) -> Markup | None:
    """Return a chart of the training loss of `trials`, or None if none of them has a curve."""
    curves = [(get_label(trial), trial.curve) for trial in trials if trial.curve]
    series = [Series(label, curve, "line" if len(curve) > 1 else "dots") for label, curve in curves]
    return render_chart(Axis("epochs"), Axis("training loss"), *series)


def _plot_search(store: JobStore, job: Job, with_links: bool) -> Iterator[Figure]:
    rows_by_level = defaultdict[int, list[ChartRow]](list)
    for row in store.list_chart_rows(job.id):
        rows_by_level[row.level].append(row)
    proxy_rows = rows_by_level[0]
    yield _plot_rewards(job, rows_by_level, with_links)
    yield _plot_pareto_front(job, proxy_rows, with_links)

    proxy_rewards = {row.key: row.reward for row in proxy_rows}
    points = [(proxy_rewards[row.key], row.reward) for row in rows_by_level[1] if row.key in proxy_rewards]
    svg = _render_scatter_plot("reward at level 0", "reward at level 1", points)
    caption = "Only the best architectures train for longer, and they are the hardest to rank."
    yield Figure("Short training against longer", svg, _describe_correlation(points) + caption)

    points = [(row.predicted, row.reward) for row in proxy_rows if row.predicted is not None]
    svg = _render_scatter_plot("predicted", "measured reward", points)
    caption = "Each prediction was made before its trial ran."
    yield Figure("The agent's predictions", svg, _describe_correlation(points) + caption)

    points = [(row.number, row.epsilon) for row in proxy_rows if row.epsilon is not None]
    svg = _render_scatter_plot("trial", "epsilon", points)
    yield Figure("Exploration", svg, "The probability that Q-learning takes a random action.")

    points = [(row.number, row.entropy) for row in proxy_rows if row.entropy is not None]
    svg = _render_scatter_plot("trial", "entropy", points)
    yield Figure("The policy's entropy", svg, "It decreases as the policy converges.")


def _plot_rewards(job: Job, rows_by_level: dict[int, list[ChartRow]], with_links: bool) -> Figure:
    def get_points(rows: Sequence[ChartRow]) -> list[Point]:
        return [((row.finished_at - job.created_at).total_seconds(), row.reward) for row in rows]

    series = [Series(f"level {level}", get_points(rows_by_level[level])) for level in sorted(rows_by_level)]
    maxima = _find_running_maxima(rows_by_level[0])
    # The line extends to the time of the last trial.
    steps = get_points(maxima) + [(time, maxima[-1].reward) for time, _ in get_points(rows_by_level[0][-1:])]
    links = _create_links(job, maxima, with_links)
    series.append(Series("best at level 0", steps, "steps", TEXT_COLOR, links))
    caption = "The best of each level train again for longer." if rows_by_level.get(1) else ""
    return Figure("Reward over time", render_chart(Axis("time", "seconds"), Axis("reward"), *series), caption)


def _plot_pareto_front(job: Job, rows: list[ChartRow], with_links: bool) -> Figure:
    """Plot the reward of `rows` against the first cost that `job` limits, or else its task's default cost."""
    default_cost = TASKS[job.data.task].default_cost if job.data else "params"
    cost = next(iter(job.spec.limits.get_active_limits()), default_cost)
    get_cost = attrgetter(cost)
    rows = [row for row in rows if get_cost(row) is not None]
    rows.sort(key=lambda row: (get_cost(row), -row.reward))
    front = _find_running_maxima(rows)
    points, steps = ([(get_cost(row), row.reward) for row in subset] for subset in (rows, front))
    x_axis = Axis(COST_TITLES[cost], "plain" if cost == "latency_ms" else "count")
    front_series = Series("front", steps, "steps", links=_create_links(job, front, with_links))
    svg = render_chart(x_axis, Axis("reward"), Series("level 0", points, color=MUTED_COLOR), front_series)
    return Figure("Pareto front", svg, "Each trial on the front has a higher reward than every cheaper one.")


def _plot_probabilities(probabilities: Probabilities) -> Iterator[Figure]:
    caption = "Blue blocks tend to run and orange ones to be skipped. White is 50%, as in the warm-up."
    for task, snapshots in probabilities.tasks.items():
        rows = defaultdict[str, list[float]](list)
        for snapshot in snapshots:
            for stage, paths in enumerate(snapshot, 1):
                for level, probability in enumerate(paths, 2):
                    rows[f"stage {stage}, P{level}"].append(probability)
        title = f"Block probabilities for {task}"
        yield Figure(title, render_heat_map(title, probabilities.done, rows), caption)


def _render_scatter_plot(x_title: str, y_title: str, points: list[Point]) -> Markup | None:
    return render_chart(Axis(x_title), Axis(y_title), Series("", points))


def _create_links(job: Job, rows: list[ChartRow], with_urls: bool) -> list[tuple[str, str]]:
    """Return the `Series.links` of the first `MAX_LINK_COUNT` rows."""
    numbers = [row.number for row in rows[:MAX_LINK_COUNT]]
    return [(f"trial {n}", f"/trials/{format_trial_id(job.id, n)}" if with_urls else "") for n in numbers]


def _find_running_maxima(rows: Sequence[ChartRow]) -> list[ChartRow]:
    """Return the `rows` whose reward exceeds that of every preceding row."""
    maxima: list[ChartRow] = []
    for row in rows:
        if not maxima or row.reward > maxima[-1].reward:
            maxima.append(row)
    return maxima


def _describe_correlation(points: list[Point]) -> str:
    """Return a sentence with the rank correlation of `points`, or an empty string if it is undefined."""
    if len(points) >= MIN_PAIR_COUNT:
        from scipy.stats import kendalltau

        if math.isfinite(tau := kendalltau([x for x, _ in points], [y for _, y in points]).statistic):
            return f"Kendall's tau is {tau:.2f} over {len(points):,} architectures. "
    return ""
