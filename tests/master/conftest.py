"""Fixtures that run a master in the test process, on SQLite and on PostgreSQL."""

import socket
import threading

import pytest
import sqlalchemy as sa
import uvicorn
from fastapi.testclient import TestClient

from nasmith_master.app import create_app
from nasmith_master.jobs.manager import Master
from nasmith_master.storage.database import JobStore
from tests.conftest import require_dependency
from tests.support.postgres import INITDB, start_postgresql

CHOICES_SPACE = {"name": "choices", "decisions": {name: [0, 1, 2, 3] for name in "abcd"}}
SEARCH_ONLY = {"final": False, "halving": {"levels": 1}}
SQLITE_ONLY = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
SPLIT_SUMMARY = {"images": 100, "per_class": [50, 50]}
PREPARATION_RESULT = {
    "data": {
        "task": "classification",
        "format": "folders",
        "classes": ["a", "b"],
        "splits": {"train": SPLIT_SUMMARY, "val": SPLIT_SUMMARY, "test": SPLIT_SUMMARY},
        "repairs": [],
        "size": [32, 32],
        "fingerprint": "f",
    },
    "hardware": {"device": "cpu", "name": "test", "bf16": False},
}


class MasterApi:
    """A master on the database `database_url`, with an HTTP client. Only `advance_clock` moves its clock."""

    def __init__(self, directory, database_url):
        self.directory, self.database_url, self.data_root = directory, database_url, directory / "root"
        self.master = None
        for path in (self.data_root / "set", directory / "uploads", directory / "models"):
            path.mkdir(parents=True)
        self.restart_master()

    def restart_master(self):
        if self.master:
            self.master.store.close()
        store = JobStore(self.database_url)
        self.master = Master(store, [self.data_root], self.directory / "uploads", self.directory / "models")
        app = create_app(self.master, "secret", max_upload_bytes=10**6)
        self.http = TestClient(app, headers={"Authorization": "Bearer secret"})

    def get_json(self, path, **params):
        """Return the JSON body of `GET /v1/{path}`, which must succeed."""
        return self.http.get(f"/v1/{path}", params=params).raise_for_status().json()

    def post(self, path, **body):
        """Return the response to `POST /v1/{path}`."""
        return self.http.post(f"/v1/{path}", json=body)

    def submit_job(self, trials=5, **spec):
        """Submit a job, by default with an external trainer and a budget of `trials`, and return its id."""
        defaults = {
            "trainer": "external",
            "space": CHOICES_SPACE,
            "agent": "random",
            "budget": {"trials": trials},
        }
        response = self.post("jobs", **defaults | spec)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def submit_prepared_job(self, latency_model=None, **spec):
        """Submit a job for the workers, complete its `preparing` stage, and return its id."""
        job_id = self.submit_job(
            **{"trainer": "nasmith", "data": "set", "space": "nsc", **SEARCH_ONLY, **spec}
        )
        prepared = {**PREPARATION_RESULT, "latency_model": latency_model}
        self.post(f"jobs/{job_id}/stage", stage="preparing", prepared=prepared).raise_for_status()
        return job_id

    def get_job(self, job_id):
        return self.get_json(f"jobs/{job_id}")

    def list_trials(self, job_id):
        return self.get_json(f"jobs/{job_id}/trials", limit=1000)["items"]

    def ask_trial(self, job_id, **body):
        """Return a leased trial, or None if none is available."""
        response = self.post(f"jobs/{job_id}/ask", **body).raise_for_status()
        return None if response.status_code == 204 else response.json()

    def post_with_lease(self, action, trial, **body):
        """Post `action` (tell, heartbeat or release) with the lease of `trial`, and return the response."""
        return self.post(f"trials/{trial['id']}/{action}", lease=trial["lease"], **body)

    def run_trials(
        self, job_id, get_result=lambda trial: {"reward": sum(trial["encoding"].values())}, count=10**6
    ):
        """Lease up to `count` trials, tell `get_result(trial)` for each, and return the job."""
        while count and (trial := self.ask_trial(job_id)):
            self.post_with_lease("tell", trial, **get_result(trial)).raise_for_status()
            count -= 1
        return self.get_job(job_id)

    def advance_clock(self, job_id, seconds=0, has_workers=True):
        """Advance the job's clock by `seconds`, which count against its budget only if `has_workers`."""
        self.master.get_runner(job_id).advance_clock(seconds, rate=float(has_workers))


class FakeClock:
    """A replacement for the `time` module, whose monotonic clock moves only in `advance`."""

    def __init__(self):
        self._seconds = 0.0

    def monotonic(self):
        return self._seconds

    def advance(self, seconds):
        self._seconds += seconds


@pytest.fixture(scope="session")
def postgresql_url():
    require_dependency(INITDB, "PostgreSQL")
    with start_postgresql(fsync=False) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """Return the URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db"
    url = request.getfixturevalue("postgresql_url")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("drop schema public cascade; create schema public")
    return url


@pytest.fixture
def api(tmp_path, database):
    api = MasterApi(tmp_path, database)
    yield api
    api.master.store.close()


@pytest.fixture
def master_url(api):
    """Serve the master of `api` on a loopback socket, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(api.http.app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def fake_clock(monkeypatch):
    """Return the `FakeClock` that leases and stage reports are timed with."""
    clock = FakeClock()
    for module in ("runner", "record"):
        monkeypatch.setattr(f"nasmith_master.jobs.{module}.time", clock)
    return clock
