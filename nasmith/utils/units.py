"""Parses and formats counts such as `1.5M` and durations such as `1h30m`."""

import re

_NUMBER_PATTERN = r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)"
_SUFFIX_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


def parse_count(value: object) -> object:
    """Convert a string `value` to a number, reject a boolean, and return other types unchanged."""
    if not isinstance(value, str | bool):
        return value
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    match = re.fullmatch(rf"{_NUMBER_PATTERN} ?([kmgb]?)", text) if len(text) < 40 else None
    if not match:
        raise ValueError(f"{value!r:.40} is not a count such as 500k, 1.5M or 2G")
    return round(float(match[1]) * _SUFFIX_FACTORS[match[2]], 3)


def parse_duration(value: object) -> object:
    """Convert a string `value` to seconds, reject a boolean, and return other types unchanged."""
    if not isinstance(value, str | bool):
        return value
    text = str(value).strip().lower()
    if len(text) < 40:
        if re.fullmatch(_NUMBER_PATTERN, text):
            return float(text)
        pattern = rf"{_NUMBER_PATTERN} ?([a-z]+) ?"
        parts = re.findall(pattern, text)
        if parts and not re.sub(pattern, "", text) and all(unit in _SECONDS_PER_UNIT for _, unit in parts):
            return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    raise ValueError(f"{value!r:.40} is not a duration such as 90s, 10m or 1h30m")


def format_count(value: float, decimals: int = 1) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:.{decimals}f}{suffix}"
    return f"{value:.3g}"


def format_seconds(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_metric_name(metric: str) -> str:
    return {"ap": "AP", "ap50": "AP50", "miou": "mIoU"}.get(metric, metric.replace("_", " "))
