"""Renders line charts, scatter plots and heat maps as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from markupsafe import Markup

from nasmith.utils.units import format_count, format_seconds
from nasmith_master.web.svg import COLORS, GRID_COLOR, MUTED_COLOR, Point, Svg

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 462, 28, 238
CELL_SIZE = 3
"""At most one dot is drawn in each square of this size, in pixels."""
_TICK_STEPS_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)


class Series(NamedTuple):
    label: str
    points: Sequence[Point]
    style: Literal["dots", "line", "steps"] = "dots"
    color: str | None = None
    links: Sequence[tuple[str, str]] = ()
    """A (tooltip, URL) pair for each of the first points. The URL may be empty."""


class Axis(NamedTuple):
    title: str
    unit: Literal["plain", "count", "seconds"] = "plain"
    """Counts have a logarithmic scale if their maximum exceeds 8 times their minimum."""

    def fit_scale(
        self, values: Sequence[float], start: int, end: int
    ) -> tuple[Callable[[float], float], dict[float, str]]:
        """Return a function that maps `values` to pixels from `start` to `end`, and tick labels by value."""
        low, high = min(values), max(values)
        is_log = self.unit == "count" and low > 0 and high > 8 * low
        scale: Callable[[float], float] = math.log10 if is_log else float
        margin = 0.04 * (scale(high) - scale(low)) + 1e-9 * abs(low)
        if high - low <= 1e-100:
            margin = 0.05 * abs(low) + 0.01
        first, last = scale(low) - margin, scale(high) + margin
        if is_log:
            mantissas = (1, 2, 5) if last - first < 2.2 else (1,)
            exponents = range(math.floor(first), math.ceil(last), math.ceil((last - first) / 7))
            ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        else:
            magnitude = 10.0 ** math.floor(math.log10(min_step := (last - first) / 6))
            time_steps = _TICK_STEPS_SECONDS if self.unit == "seconds" else ()
            steps = [*time_steps, *(mantissa * magnitude for mantissa in (1, 2, 5, 10))]
            step = next(step for step in steps if step >= min_step)
            ticks = [index * step for index in range(math.ceil(first / step), math.floor(last / step) + 1)]
        formatters: dict[str, Callable[[float], str]] = {"count": format_count, "seconds": format_seconds}
        format_tick = formatters.get(self.unit, "{:.5g}".format)
        labels = {tick: format_tick(tick) for tick in ticks if first <= scale(tick) <= last}
        if len(set(labels.values())) < len(labels):  # more digits are needed to distinguish the ticks
            is_count = self.unit == "count"
            labels = {tick: format_count(tick, 3) if is_count else f"{tick:.8g}" for tick in labels}
        return lambda value: start + (scale(value) - first) / (last - first) * (end - start), labels


def render_chart(x_axis: Axis, y_axis: Axis, *all_series: Series) -> Markup | None:
    """Return a chart of `all_series`, or None if they have no points."""
    if not (visible_series := [series for series in all_series if series.points]):
        return None
    xs, ys = zip(*(point for series in visible_series for point in series.points), strict=True)
    scale_x, x_ticks = x_axis.fit_scale(xs, LEFT, RIGHT)
    scale_y, y_ticks = y_axis.fit_scale(ys, BOTTOM, TOP)
    svg = Svg(WIDTH, HEIGHT, f"{y_axis.title} against {x_axis.title}")
    for value, label in x_ticks.items():
        svg.add_path(f"M{scale_x(value):.1f} {TOP}V{BOTTOM}", GRID_COLOR, 1)
        svg.add_text((scale_x(value), BOTTOM + 12), label, fill=MUTED_COLOR)
    for value, label in y_ticks.items():
        svg.add_path(f"M{LEFT} {scale_y(value):.1f}H{RIGHT}", GRID_COLOR, 1)
        svg.add_text((LEFT - 6, scale_y(value)), label, "end", fill=MUTED_COLOR)
    svg.add_text(((LEFT + RIGHT) / 2, HEIGHT - 10), x_axis.title)
    svg.add_text((-(TOP + BOTTOM) / 2, 8), y_axis.title, transform="rotate(-90)")
    legend_x = float(LEFT)
    for index, series in enumerate(visible_series):
        color = series.color or COLORS[index % len(COLORS)]
        _draw_series(svg, series, [(scale_x(x), scale_y(y)) for x, y in series.points], color)
        if len(visible_series) > 1:
            offsets = [6] if series.style == "dots" else [0, 12]
            _draw_series(svg, series._replace(links=()), [(legend_x + dx, 10) for dx in offsets], color)
            svg.add_text((legend_x + 16, 10), series.label, "start")
            legend_x += 28 + 6.4 * len(series.label)
    return svg.to_markup()


def _draw_series(svg: Svg, series: Series, pixels: Sequence[Point], color: str) -> None:
    """Draw `pixels` with the style and the links of `series`."""
    if series.style == "dots":
        dots = {(x // CELL_SIZE, y // CELL_SIZE): f"M{x:.0f} {y:.0f}h.1" for x, y in pixels}
        diameter = 7 if len(dots) < 300 else 3.5
        svg.add_path("".join(dots.values()), color, diameter, stroke_linecap="round", opacity="0.65")
    else:
        command = "H{:.1f}V{:.1f}" if series.style == "steps" else "L{:.1f} {:.1f}"
        segments = "".join(command.format(*pixel) for pixel in pixels)
        svg.add_path("M{:.1f} {:.1f}".format(*pixels[0]) + segments, color, 2)
    for (x, y), (tooltip, url) in zip(pixels, series.links, strict=False):
        link = svg.add_element("a", href=url) if url else svg.add_element("g")
        marker = svg.add_element("circle", link, cx=x, cy=y, r=4.5, fill=color, stroke="white")
        svg.add_element("title", marker).text = tooltip


def render_heat_map(title: str, progress: Sequence[float], rows: dict[str, list[float]]) -> Markup:
    """Return a heat map of `rows`, each with one probability for each search fraction in `progress`."""
    left, right, height = 110, RIGHT - 36, 16
    svg = Svg(WIDTH, (bottom := height * len(rows)) + 42, title)
    edges = [left + round(min(1, max(0, fraction)) * (right - left)) for fraction in (0, *progress)]
    for row, (name, values) in enumerate(rows.items()):
        svg.add_text((left - 6, (row + 0.5) * height), name, "end", fill=MUTED_COLOR)
        for start, end, value in zip(edges, edges[1:], values, strict=False):
            bounds = {"x": start, "y": row * height, "width": max(0, end - start), "height": height - 1}
            color, opacity = COLORS[0 if value >= 0.5 else 1], f"{abs(2 * value - 1):.2f}"
            svg.add_element("rect", None, **bounds, fill=color, opacity=opacity, shape_rendering="crispEdges")
        svg.add_text((RIGHT, (row + 0.5) * height), f"{values[-1]:.0%}", "end")
    for fraction in (0, 0.5, 1):
        svg.add_text((left + fraction * (right - left), bottom + 10), f"{fraction:.0%}", fill=MUTED_COLOR)
    svg.add_text(((left + right) / 2, bottom + 32), "search progress")
    return svg.to_markup()
