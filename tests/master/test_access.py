"""Authentication, request validation, uploads and the service routes."""

import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import NullPool, create_engine

from nasmith.data import archive
from nasmith.errors import NasmithError
from nasmith.settings import derive_worker_token
from nasmith_master.storage.tables import metadata

JSON_HEADERS = {"Content-Type": "application/json"}
WORKER_ROUTES = {
    "GET /v1/status",
    "POST /v1/work",
    "GET /v1/jobs/{job_id}",
    "GET /v1/jobs/{job_id}/best",
    "GET /v1/jobs/{job_id}/finals",
    "GET /v1/jobs/{job_id}/trials",
    "GET /v1/jobs/{job_id}/weights",
    "GET /v1/jobs/{job_id}/inputs/{name}",
    "GET /v1/jobs/{job_id}/inputs/{name}/version",
    "POST /v1/jobs/{job_id}/ask",
    "POST /v1/jobs/{job_id}/stage",
    "GET /v1/trials/{trial_id}",
    "POST /v1/trials/{trial_id}/tell",
    "POST /v1/trials/{trial_id}/heartbeat",
    "POST /v1/trials/{trial_id}/release",
    "GET /v1/trials/{trial_id}/files/{kind}",
    "PUT /v1/trials/{trial_id}/files/{kind}",
}


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer secre", "Basic secret", b"Bearer \xe9"])
def test_routes_except_health_require_token(api, header):
    paths = {"/openapi.json": ["get"], **api.http.get("/openapi.json").json()["paths"]}
    assert len(paths) > 15
    for path, methods in paths.items():
        for method in methods:
            response = api.http.request(
                method, re.sub(r"{\w+}", "x", path), headers={"Authorization": header}
            )
            assert response.status_code == (200 if path == "/healthz" else 401)


def test_submit_rejects_paths_outside_data_roots(api):
    (api.directory / "private").mkdir()
    (api.data_root / "link").symlink_to(api.directory / "private")
    for path in ("../private", "link", str(api.directory / "private"), "missing", "a\0b"):
        response = api.post("jobs", data={"path": path})
        assert response.status_code == 422, path
    assert api.post("jobs", data={"name": ".."}).status_code == 422
    assert api.get_json("jobs")["items"] == []
    assert api.post("jobs", data={"path": "set"}).json()["spec"]["data"]["path"] == str(api.data_root / "set")


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        ('{"data": "set", "budget": {"trails": 3}}', JSON_HEADERS, 422, "budget.trails: unknown key"),
        ('{"data": "set"', JSON_HEADERS, 422, "not JSON"),
        ('{"data": "set"}', {"Content-Type": "application/x-www-form-urlencoded"}, 422, "Content-Type"),
        ('{"data": "set", "\\ud800": 1}', JSON_HEADERS, 422, "unicode"),
        ('{"data": "set", "space": {"name": "nsc", "width": NaN}}', JSON_HEADERS, 422, "space.width"),
        ("[" * 100_000, JSON_HEADERS, 422, "nested deeper than the limit of 32"),
        ('{"data": "set", "nmae": "\\"' + "[" * 99 + '"}', JSON_HEADERS, 422, "nmae: unknown key"),
        (" " * 5_000_000, JSON_HEADERS, 413, "4 MiB"),
    ],
    ids=range(8),
)
def test_invalid_body_is_rejected_with_cause(api, content, headers, status, cause):
    response = api.http.post("/v1/jobs", content=content, headers=headers)
    assert response.status_code == status and cause in response.json()["detail"]


@pytest.mark.parametrize(
    "url", ["jobs/abc", "jobs/%00", "jobs/abc/best", "jobs/abc/events", "trials/abc-1", "trials/x"]
)
def test_unknown_id_returns_404(api, url):
    assert api.http.get(f"/v1/{url}").status_code == 404


def test_dataset_upload_submit_and_delete(api, digits):
    def upload_dataset(name, content):
        return api.http.put(f"/v1/datasets/{name}", content=content).status_code

    tar_bytes = b"".join(archive.pack_dataset(digits / "0"))
    assert [
        upload_dataset("custom", tar_bytes),
        upload_dataset("custom", tar_bytes),
        upload_dataset("cifar10", tar_bytes),
    ] == [201, 409, 409]
    assert [upload_dataset("invalid", b"invalid"), upload_dataset("huge", bytes(10**6 + 1))] == [422, 413]
    assert [path.name for path in (api.directory / "uploads").iterdir()] == ["custom"]
    job_id = api.post("jobs", data={"name": "custom"}).json()["id"]
    assert api.http.delete("/v1/datasets/custom").status_code == 409
    api.post(f"jobs/{job_id}/cancel")
    assert api.http.delete("/v1/datasets/custom").status_code == 204
    assert "custom" not in [item["name"] for item in api.get_json("datasets")["items"]]


def test_catalog_describes_plugins(api):
    spaces = {item["name"]: item for item in api.get_json("spaces")["items"]}
    assert "block-qnn-s" in spaces["nsc"]["named"] and "width" in spaces["nsc"]["settings"]["properties"]
    assert all(item["summary"] for item in api.get_json("agents")["items"])


def test_migrations_create_current_schema_in_wal_mode(api):
    with create_engine(api.database_url, poolclass=NullPool).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        if connection.dialect.name == "sqlite":
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_database_with_newer_revision_is_rejected(api):
    with create_engine(api.database_url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(NasmithError, match="newer nasmith"):
        api.restart_master()


def test_worker_token_runs_trials_but_cannot_control_jobs(api):
    job_id, finished_id = api.submit_job(trials=1), api.submit_job()
    api.post(f"jobs/{finished_id}/cancel")
    api.http.headers["Authorization"] = f"Bearer {derive_worker_token('secret')}"
    for method, path in [
        ("DELETE", f"jobs/{finished_id}"),
        ("POST", f"jobs/{job_id}/cancel"),
        ("POST", "jobs"),
        ("PUT", "datasets/a"),
        ("DELETE", "datasets/a"),
        ("GET", f"jobs/{job_id}/export"),
    ]:
        assert api.http.request(method, f"/v1/{path}").status_code == 403
    assert api.run_trials(job_id)["state"] == "completed"


def test_worker_token_is_rejected_outside_worker_routes_before_body_is_parsed(api):
    paths = api.http.get("/openapi.json").json()["paths"].keys() - {"/healthz"}
    undocumented_paths = {"/", "/docs", "/login", "/openapi.json", "/jobs/{job_id}", "/unknown"}
    headers = {"Authorization": f"Bearer {derive_worker_token('secret')}", **JSON_HEADERS}
    allowed_routes = set()
    for path in paths | undocumented_paths:
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE"):
            response = api.http.request(method, re.sub(r"{\w+}", "x", path), content="{", headers=headers)
            if response.status_code != 403:
                allowed_routes.add(f"{method} {path}")
    assert allowed_routes == WORKER_ROUTES


def test_metrics_report_job_and_trial_counts(api):
    api.post(f"jobs/{api.submit_job()}/cancel")
    api.run_trials(job_id := api.submit_job(), lambda _: {"reward": 0.5}, count=2)
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["nasmith_jobs", "cancelled"] == values["nasmith_jobs", "running"] == 1
    assert (values["nasmith_trials", job_id, "completed"], values["nasmith_best_reward", job_id]) == (2, 0.5)
