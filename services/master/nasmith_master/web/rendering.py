"""Renders a template as a self-contained HTML page."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse

from nasmith.schemas.trial import Trial
from nasmith.tasks.registry import TASKS
from nasmith.utils.units import format_count, format_metric_name, format_seconds

STYLE, SCRIPT = (Markup((files(__package__) / name).read_text()) for name in ("style.css", "script.js"))


def _hash_source(source: str) -> str:
    """Return the Content Security Policy hash that allows the inline style or script `source`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


SECURITY_POLICY = (
    f"default-src 'none'; style-src {_hash_source(STYLE)}; script-src {_hash_source(SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def format_role(trial: Trial) -> str:
    """Return the label of `trial`, or else its role or level, followed by its task if it has one."""
    name = trial.label or ("supernet" if trial.role == "supernet" else f"level {trial.level}")
    return f"{name}, {trial.task}" if trial.task else name


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals |= {"style": STYLE, "script": SCRIPT, "policy": SECURITY_POLICY, "is_report": False}
_environment.globals["tasks"] = TASKS
_environment.filters |= {
    "format_count": lambda value: "" if value is None else format_count(value),
    "format_number": lambda value: "" if value is None else f"{value:.4g}",
    "format_percent": "{:.1%}".format,
    "format_points": lambda value: f"{100 * value:+.1f}",
    "format_integer": "{:,}".format,
    "format_seconds": lambda value: "" if value is None else format_seconds(value),
    "format_metric": format_metric_name,
    "format_role": format_role,
}


def render_page(template: str, status_code: int = 200, **context: Any) -> HTMLResponse:
    """Return the response for `templates/{template}.html`, rendered with the variables in `context`."""
    headers = {
        "Content-Security-Policy": f"{SECURITY_POLICY}; frame-ancestors 'none'",
        "Cache-Control": "no-store",
        "Referrer-Policy": "no-referrer",
    }
    html = _environment.get_template(f"{template}.html").render(context)
    return HTMLResponse(html.encode(errors="replace"), status_code, headers)
