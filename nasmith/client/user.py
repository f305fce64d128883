"""The typed Python client."""

import io
import math
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from httpx_sse import EventSource

from nasmith.client.transport import ApiError, ServiceConnectionError, Transport, format_job_path
from nasmith.errors import NasmithError
from nasmith.schemas.fields import Page
from nasmith.schemas.job import Job
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.service import DatasetInfo, Status
from nasmith.schemas.trial import (
    Ask,
    Enqueue,
    Heartbeat,
    HeartbeatResponse,
    LeasedTrial,
    Probabilities,
    Release,
    Tell,
    Trial,
)
from nasmith.storable import check_storable, escape_text
from nasmith.utils.heartbeat import KeepAlive

POLL_INTERVAL_SECONDS = 0.25


class Client(Transport):
    """A thread-safe client of the service at `url`. `nasmith.connect` looks up the URL and the token."""

    def get_status(self) -> Status:
        return self._get(Status, "/v1/status")

    def submit(self, job: JobSpec | Mapping[str, Any]) -> Job:
        """Start `job`. A `data.path` that exists locally is uploaded, unless the service can read it."""
        spec = job if isinstance(job, JobSpec) else JobSpec.parse(dict(job))
        check_storable(spec.model_dump())  # before the upload
        if spec.data and spec.data.path and (path := Path(spec.data.path).expanduser()).exists():
            path = path.resolve()
            data = spec.data.model_copy(update=self._make_dataset_available(path))
            spec = spec.model_copy(update={"data": data, "name": spec.name or path.name or None})
        return self._post(Job, "/v1/jobs", spec, idempotent=False)

    def upload_dataset(self, path: Path | str, name: str | None = None) -> str:
        """Upload the dataset at `path` as `name`, and return its name.

        The default name is derived from the dataset, and the upload is skipped if the service has it already.
        """
        from nasmith.data import archive

        path = Path(path)
        if name is None:
            name = archive.compute_upload_name(path)
            if name in {dataset.name for dataset in self.list_datasets()}:
                return name
        check_storable(name, "name")
        url = f"/v1/datasets/{quote(name, safe='')}"
        self._send_request("PUT", url, idempotent=False, content=archive.pack_dataset(path), timeout=None)
        return name

    def list_datasets(self) -> list[DatasetInfo]:
        return self._get(Page[DatasetInfo], "/v1/datasets").items

    def get_job(self, job_id: str) -> Job:
        return self._get(Job, format_job_path(job_id))

    def list_jobs(self) -> Iterator[Job]:
        """Yield all jobs, newest first."""
        return self._iterate_items(Page[Job], "/v1/jobs")

    def pause_job(self, job_id: str) -> Job:
        return self._post(Job, format_job_path(job_id, "/pause"))

    def resume_job(self, job_id: str) -> Job:
        return self._post(Job, format_job_path(job_id, "/resume"))

    def cancel_job(self, job_id: str) -> Job:
        return self._post(Job, format_job_path(job_id, "/cancel"))

    def delete_job(self, job_id: str) -> None:
        """Delete the finished job `job_id` with its trials and trained models."""
        self._send_request("DELETE", format_job_path(job_id), idempotent=False)

    def export(
        self, job_id: str, directory: Path | str, model: str | None = None, task: str | None = None
    ) -> list[Path]:
        """Write the files of the trained model labeled `model` into `directory`, and return their paths.

        `task` selects one task of a supernet job. An existing file with other content is never overwritten.
        """
        check_storable(params := {"model": model or "", **({"task": task} if task else {})})
        response = self._send_request("GET", format_job_path(job_id, "/export"), params=params)
        archive, directory = zipfile.ZipFile(io.BytesIO(response.content)), Path(directory)
        files = {directory / Path(name).name: archive.read(name) for name in archive.namelist()}
        try:
            for path, content in files.items():
                if path.exists() and path.read_bytes() != content:
                    raise NasmithError(f"{path} exists already; export to another directory")
            directory.mkdir(parents=True, exist_ok=True)
            for path, content in files.items():
                path.write_bytes(content)
        except OSError as error:
            raise NasmithError(f"cannot write to {directory}: {error.strerror}") from error
        return list(files)

    def get_report_html(self, job_id: str) -> bytes:
        """Return the results of the job `job_id` as one self-contained HTML file."""
        return self._send_request("GET", format_job_path(job_id, "/report")).content

    def get_trial(self, trial_id: str) -> Trial:
        check_storable(trial_id, "trial_id")
        return self._get(Trial, f"/v1/trials/{quote(trial_id, safe='')}")

    def list_trials(self, job_id: str) -> Iterator[Trial]:
        return self._iterate_items(Page[Trial], format_job_path(job_id, "/trials"))

    def list_best_trials(self, job_id: str, k: int = 10, task: str | None = None) -> list[Trial]:
        """Return the `k` best trials for `task`, which defaults to the job's main task."""
        return self._get(Page[Trial], format_job_path(job_id, "/best"), k=k, task=task or None).items

    def get_probabilities(self, job_id: str) -> Probabilities:
        """Return the snapshots of the block probabilities of the supernet job `job_id`."""
        return self._get(Probabilities, format_job_path(job_id, "/probabilities"))

    def list_final_trials(self, job_id: str) -> list[Trial]:
        """Return the trials of final training: the winner, then its baselines."""
        return self._get(Page[Trial], format_job_path(job_id, "/finals")).items

    def get_pareto_front(self, job_id: str, cost: str = "params") -> list[Trial]:
        """Return the Pareto front of reward against `cost`: `params`, `macs` or `latency_ms`."""
        return self._get(Page[Trial], format_job_path(job_id, "/pareto"), cost=cost).items

    def enqueue_trial(self, job_id: str, encoding: Any) -> Trial:
        """Queue a trial of `encoding`, which may also be the name of a published architecture."""
        return self._post(Trial, format_job_path(job_id, "/trials"), Enqueue(encoding=encoding))

    def watch(self, job_id: str, *, after: int = 0) -> Iterator[Job | Trial]:
        """Yield each ended trial whose `sequence` exceeds `after`, and each job update, until the job ends.

        Deleting the job ends the iteration with its last state. If it is deleted while the connection is
        down, that state is unknown, and this raises `ApiError` with status 404.
        """
        while True:
            path, headers = format_job_path(job_id, "/events"), {"Last-Event-ID": str(after)}
            response = self._send_request("GET", path, stream=True, headers=headers)
            with closing(response), suppress(httpx.TransportError):
                for event in EventSource(response).iter_sse():
                    if event.event == "trial":
                        yield (trial := Trial.model_validate_json(event.data))
                        after = trial.sequence or after
                    elif event.event == "job":
                        yield (job := Job.model_validate_json(event.data))
                        if job.finished:
                            return
            time.sleep(POLL_INTERVAL_SECONDS)

    def wait(self, job_id: str) -> Job:
        """Block until the job `job_id` has finished, and return it whether or not it succeeded."""
        return next(e for e in self.watch(job_id, after=2**31 - 1) if isinstance(e, Job) and e.finished)

    def ask(self, job_id: str, *, lease_seconds: float = 3600) -> LeasedTrial | None:
        """Lease a trial for `lease_seconds`, or return None if no trial is available now."""
        body = Ask(lease_seconds=lease_seconds).model_dump()
        response = self._send_request("POST", format_job_path(job_id, "/ask"), idempotent=False, json=body)
        return LeasedTrial.model_validate_json(response.content) if response.content else None

    def tell(self, trial: LeasedTrial, reward: float | None = None, **details: Any) -> Trial:
        """Report a `reward` or an `error` for `trial`, with any of `metrics`, `params`, `macs`, `latency_ms`.

        A reward that is NaN or infinite fails the trial. NUL and surrogates in `error` are escaped.
        """
        if reward is not None and not math.isfinite(reward := float(reward)):
            reward, details = None, {"error": f"the reward was {reward}"}
        if isinstance(error := details.get("error"), str):
            details["error"] = escape_text(error)
        body = Tell.parse({"lease": trial.lease, "reward": reward, **details})
        return self._post(Trial, f"/v1/trials/{trial.id}/tell", body)

    def send_heartbeat(
        self, trial: LeasedTrial, progress: float | None = None, probabilities: Probabilities | None = None
    ) -> HeartbeatResponse:
        """Renew the lease of `trial`, and report its `progress` and a supernet's `probabilities`."""
        body = Heartbeat(lease=trial.lease, progress=progress, probabilities=probabilities)
        return self._post(HeartbeatResponse, f"/v1/trials/{trial.id}/heartbeat", body)

    def release(self, trial: LeasedTrial, error: str | None = None) -> Trial:
        """End the lease of `trial` without a result. With an `error`, it counts as a lost lease."""
        body = Release(lease=trial.lease, error=error and escape_text(error))
        return self._post(Trial, f"/v1/trials/{trial.id}/release", body)

    def keep_alive(self, trial: LeasedTrial) -> KeepAlive:
        """Return a context manager that renews the lease of `trial` from a thread.

        Its value is a progress callback, which raises `TrialCancelledError` once the trial should stop.
        """

        def renew_lease(progress: float | None) -> bool:
            try:
                return not self.send_heartbeat(trial, progress).stop
            except (ApiError, ServiceConnectionError) as error:
                return not isinstance(error, ApiError) or error.status >= 500

        return KeepAlive(renew_lease, interval=min(1.0, trial.lease_seconds / 3))

    def leases(self, job_id: str, *, lease_seconds: float = 120) -> Iterator[LeasedTrial]:
        """Yield trials to train and `tell`, until the job ends. Each lease is renewed in the background."""
        while True:
            if trial := self.ask(job_id, lease_seconds=lease_seconds):
                with self.keep_alive(trial):
                    yield trial
                # After a tell, the release has no effect.
                self.release(trial, "tell() was not called before the next iteration of leases()")
            elif self.get_job(job_id).finished:
                return
            else:
                time.sleep(POLL_INTERVAL_SECONDS)

    def _make_dataset_available(self, path: Path) -> dict[str, str | None]:
        """Upload the dataset at `path` unless the service can read it, and return the `DataSpec` changes."""
        from nasmith.data.roots import is_dataset_under_roots

        if self.is_loopback and is_dataset_under_roots(path, [*map(Path, self.get_status().data_roots)]):
            return {"path": str(path)}
        return {"path": None, "name": self.upload_dataset(path)}
