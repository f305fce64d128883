"""Requests with NUL, lone surrogates or non-finite numbers are rejected, and store nothing."""

import json
import os
from random import Random
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from nasmith.client.user import Client
from nasmith.errors import SpecError
from nasmith_master.storage.tables import metadata
from tests.master.conftest import CHOICES_SPACE, SQLITE_ONLY

CHARACTER_RANGES = [(0, 1), (0, 0x80), (0x80, 0x3000), (0xD800, 0xE000), (0xFFF0, 0x10010), (0, 0x110000)]


@pytest.fixture
def send_json(api):
    """Return a function that posts with escapes as `json.dumps` writes them, and does not raise on a 500."""
    headers = {**api.http.headers, "Content-Type": "application/json"}
    http = TestClient(api.http.app, headers=headers, raise_server_exceptions=False)
    return lambda url, body: http.post(f"/v1/{url}", content=json.dumps(body))


def dump_tables(api):
    return [api.master.store._fetch_rows(sa.select(table)) for table in metadata.sorted_tables]


def generate_text(rng):
    return "".join(chr(rng.randrange(*rng.choice(CHARACTER_RANGES))) for _ in range(rng.randint(1, 3)))


def create_specs(text):
    """Return a job spec for each position that takes free text."""
    external = {"trainer": "external", "space": CHOICES_SPACE}
    return [
        {"data": text},
        {"data": {"name": text}},
        {"data": {"path": "set", "ignore": [text]}},
        {"data": "set", "train": text},
        {"data": "set", "space": {"name": "nas_fpn", "weights": text}},
        {"data": "set", "preset": "blockqnn", "proxy": text},
        {"data": "set", "preset": "nas_fpn", "space": text},
        {**external, text: 1},
        {**external, "name": text},
        {**external, "warm_start": text},
        {**external, "agent": text},
        {**external, "budget": {"time": text}},
        {**external, "queue": [{text: text}]},
        {**external, "proxy": {"space": {text: [text]}}},
        {**external, "space": {"name": "choices", "decisions": {text: [1, 2]}}},
        {**external, "space": {"name": "choices", "decisions": {"a": [text]}}, "queue": [{"a": text}]},
    ]


def test_submissions_with_arbitrary_unicode_are_stored_completely_or_rejected(api, send_json):
    rng, job_ids, tables = Random(0), [], dump_tables(api)
    for index in range(160):
        specs = create_specs(generate_text(rng))
        response = send_json("jobs", spec := specs[index % len(specs)])
        assert response.status_code in (201, 422), ascii(spec)
        if response.status_code == 201:
            job_ids.append(response.json()["id"])
            tables = dump_tables(api)
        else:
            assert dump_tables(api) == tables, ascii(spec)
    api.restart_master()
    jobs = api.get_json("jobs")["items"]
    assert len(job_ids) > 10 and [job["id"] for job in jobs] == job_ids[::-1]
    assert not any(job["error"] for job in jobs)
    assert api.post("work", pool={}).json()["jobs"]
    assert api.http.get("/").status_code == 200


def test_trial_requests_with_invalid_values_are_rejected(api, send_json):
    trial = api.ask_trial(job_id := api.submit_job())
    lease, tables = {"lease": trial["lease"]}, dump_tables(api)
    for text in ("a\0b", "caf\udce9"):
        for url, body, key_path in (
            (f"trials/{trial['id']}/tell", {**lease, "error": text}, "error"),
            (f"trials/{trial['id']}/tell", {**lease, "reward": 1, "metrics": {text: 1}}, "metrics"),
            (f"trials/{trial['id']}/release", {**lease, "error": text}, "error"),
            (f"trials/{trial['id']}/heartbeat", {"lease": text}, "lease"),
            (f"jobs/{job_id}/trials", {"encoding": {"a": [text]}}, "encoding.a.0"),
            ("jobs", {"trainer": "external", "proxy": {"space": {"a": float("nan")}}}, "proxy.space.a"),
        ):
            response = send_json(url, body)
            assert response.status_code == 422 and response.json()["detail"].startswith(f"{key_path}: ")
    assert dump_tables(api) == tables


def test_urls_with_invalid_text_are_rejected(api):
    job_id = api.submit_job()
    for text in ("a\0b", "caf\udce9"):
        escaped = quote(text, errors="surrogatepass")
        for url in ("/v1/jobs/{}", "/jobs/{}", "/v1/trials/{}-1", f"/v1/jobs/{job_id}/trials?state={{}}"):
            assert api.http.get(url.format(escaped)).status_code in (404, 422)
    assert api.http.get(f"/v1/jobs/{job_id}/best?task=%00").status_code == 422


@SQLITE_ONLY
def test_link_to_directory_with_non_utf8_name_is_rejected(api, send_json):
    (target := api.data_root / os.fsdecode(b"caf\xe9")).mkdir()
    (api.data_root / "link").symlink_to(target)
    response = send_json("jobs", {"data": "link"})
    assert response.status_code == 422 and "U+DCE9" in response.text
    assert not any(dump_tables(api))


@SQLITE_ONLY
def test_client_names_invalid_text_and_escapes_it_in_errors(api, master_url):
    with Client(master_url, "secret") as client:
        job_id = api.submit_job()
        for send_text in (
            lambda text: client.submit({"data": {"path": "set", "ignore": [text]}}),
            lambda text: client.submit({"data": text}),
            lambda text: client.enqueue_trial(job_id, {text: 1}),
            lambda text: client.list_best_trials(job_id, task=text),
            client.get_trial,
        ):
            with pytest.raises(SpecError, match=r"'caf\\udce9' contains U\+DCE9"):
                send_text("caf\udce9")
        assert client.release(client.ask(job_id), "caf\udce9").lost_leases == 1
        assert client.tell(client.ask(job_id), error="caf\udce9\0").error == r"caf\udce9\x00"
