"""The pages, the report and the downloads, without a browser."""

import csv
import io
import re
from random import Random
from xml.etree import ElementTree

import pytest

from nasmith import plugins
from nasmith.agents.moves import draw
from nasmith.schemas.data import Problem
from nasmith.space import make_space
from nasmith.utils import login_tokens
from nasmith_master.web.charts import Axis, Series, render_chart
from nasmith_master.web.diagrams import render_diagram
from tests.master.conftest import SQLITE_ONLY
from tests.master.test_final import finish_final_training, start_final_training

HTML_HEADERS = {"Accept": "text/html"}
UNSAFE_TEXT = "=<script>alert(1)</script>\"'"
SVG_PREFIX = "{http://www.w3.org/2000/svg}"


def run_job_with_unsafe_text(api):
    space = {"name": "choices", "decisions": {UNSAFE_TEXT: [UNSAFE_TEXT, "\x01", "c"]}}
    job_id = api.submit_job(name=UNSAFE_TEXT, space=space)
    api.run_trials(job_id, lambda _: {"error": UNSAFE_TEXT}, count=1)
    api.run_trials(
        job_id,
        lambda trial: {"reward": -trial["number"], "metrics": {UNSAFE_TEXT: 1}, "curve": [[1, 2], [2, 1]]},
    )
    return job_id


def test_user_text_is_escaped(api):
    job_id = run_job_with_unsafe_text(api)
    pages = [
        "/",
        f"/jobs/{job_id}",
        f"/trials/{job_id}-1",
        f"/trials/{job_id}-2",
        f"/v1/jobs/{job_id}/report",
    ]
    for path in [*pages, f"/compare?trial={job_id}-1&trial={job_id}-2"]:
        text = api.http.get(path, headers=HTML_HEADERS).raise_for_status().text
        assert "<script>alert" not in text and "&lt;script&gt;alert" in text, path
    for number in (1, 2, 3):
        svg = ElementTree.fromstring(api.http.get(f"/v1/trials/{job_id}-{number}/diagram.svg").content)
        assert (
            svg.find(f"{SVG_PREFIX}text").text.startswith(UNSAFE_TEXT)
            and svg.find(f".//{SVG_PREFIX}script") is None
        )
    rows = list(csv.DictReader(io.StringIO(api.http.get(f"/v1/jobs/{job_id}/trials.csv").text)))
    assert [(row["error"], row["reward"]) for row in rows] == [
        (f"'{UNSAFE_TEXT}", ""),
        ("", "-2.0"),
        ("", "-3.0"),
    ]


def test_trial_table_sorts_null_values_last(api):
    job_id = run_job_with_unsafe_text(api)
    for descending, expected in ((1, "231"), (0, "321")):
        text = api.http.get(f"/jobs/{job_id}", params={"sort": "reward", "down": descending}).text
        assert "".join(re.findall(r'aria-label="compare trial (\d)"', text)) == expected


@SQLITE_ONLY
def test_report_has_no_external_references(api):
    finish_final_training(api, job_id := start_final_training(api), winner=48, resnet=40)
    text = api.http.get(f"/v1/jobs/{job_id}/report").text
    assert "resnet" in text and "<svg" in text and "<script" not in text
    assert all(url.startswith("data:") for url in re.findall(r'(?:href|src)="([^"]*)', text))


@SQLITE_ONLY
@pytest.mark.parametrize(
    ("agent", "expected_text"),
    [("q_learning", "Exploration"), ("ppo", "entropy</h2>"), ("surrogate", "Kendall&#39;s tau is")],
)
def test_job_page_shows_agent_figure(api, agent, expected_text):
    api.run_trials(job_id := api.submit_job(trials=24, agent=agent))
    assert expected_text in api.http.get(f"/jobs/{job_id}").text


@SQLITE_ONLY
def test_login_link_expires_and_cookie_requires_csrf_header(api, monkeypatch):
    job_id = api.submit_job()
    del api.http.headers["Authorization"]
    for link_token in (
        "",
        "1.2",
        "é",
        login_tokens.create_signed_token("other", "link"),
        login_tokens.create_signed_token("secret", "cookie"),
    ):
        response = api.http.get("/", params={"login": link_token}, headers=HTML_HEADERS)
        assert response.status_code == 401 and "Log in" in response.text
    link = login_tokens.create_login_link("", "secret")
    cookie = api.http.get(link, follow_redirects=False).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "secret" not in cookie
    assert "frame-ancestors 'none'" in api.http.get("/").raise_for_status().headers["content-security-policy"]

    cancel_url = f"/v1/jobs/{job_id}/cancel"
    assert api.http.post(cancel_url).status_code == 403
    preflight = api.http.options(
        cancel_url, headers={"Origin": "http://other", "Access-Control-Request-Method": "POST"}
    )
    assert "access-control-allow-origin" not in preflight.headers
    assert api.http.post(cancel_url, headers={"X-Nasmith": "1"}).json()["state"] == "cancelled"

    api.http.post("/logout", headers={"X-Nasmith": "1"})
    now = login_tokens.time.time()
    monkeypatch.setattr(login_tokens.time, "time", lambda: now + 601)
    assert api.http.get(link).status_code == 401


def test_login_token_is_valid_when_signed_with_a_clock_that_is_ahead(monkeypatch):
    now = login_tokens.time.time()
    with monkeypatch.context() as patch:
        patch.setattr(login_tokens.time, "time", lambda: now + 30)
        link_token = login_tokens.create_signed_token("secret", "link")
    assert login_tokens.verify_signed_token("secret", "link", link_token)


@pytest.mark.parametrize("name", [name for name in plugins.list_installed("space") if name != "choices"])
def test_diagram_boxes_are_disjoint_and_in_bounds(name):
    space, rng = make_space(name), Random(0)
    for _ in range(20):
        svg = ElementTree.fromstring(render_diagram(space, draw(space, rng)))
        rects = svg.iter(f"{SVG_PREFIX}rect")
        boxes = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in rects]
        assert len(boxes) > 1
        for index, (x, y, width, height) in enumerate(boxes):
            assert 0 <= x <= float(svg.get("width")) - width and 0 <= y <= float(svg.get("height")) - height
            assert all(abs(x - x0) >= width or abs(y - y0) >= height for x0, y0, _, _ in boxes[:index])


@pytest.mark.parametrize(("task", "expected_label"), [("detection", "P3, 1/8"), ("segmentation", "P2, 1/4")])
def test_neck_diagram_labels_actual_strides(task, expected_label):
    space = make_space("nas_fpn", {}, Problem(3, (64, 64), task))
    assert re.findall(r"P\d, 1/\d+", render_diagram(space, space.parse("nas-fpn")))[-1] == expected_label


@pytest.mark.parametrize("unit", ["plain", "count", "seconds"])
@pytest.mark.parametrize(
    "values", [[0], [5, 5], [0, 1e-300], [0, 5e-324], [1, 1 + 2e-16], [-1e100, 1e100], [1, 2**63]]
)
def test_chart_renders_extreme_ranges(unit, values):
    svg = render_chart(Axis("x", unit), Axis("y"), Series("", [(value, value) for value in values]))
    assert "nan" not in svg and len(svg) < 5000
