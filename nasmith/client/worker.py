"""The client of the controller and its workers."""

from collections.abc import Iterator
from contextlib import closing

import httpx

from nasmith.client.transport import ServiceConnectionError, format_job_path
from nasmith.client.user import Client
from nasmith.schemas.fields import Page
from nasmith.schemas.job import Job
from nasmith.schemas.trial import FileType, LeasedTrial, Trial
from nasmith.schemas.worker import InputVersion, Poll, PollResponse, StageReport


class WorkerClient(Client):
    """A `Client` with the requests that only the controller and its workers send."""

    def poll_jobs(self, poll: Poll) -> PollResponse:
        """Report the pool in `poll`, and return the jobs that need workers."""
        return self._post(PollResponse, "/v1/work", poll)

    def report_stage(self, job_id: str, report: StageReport) -> Job:
        """Send `report`, the status or the result of a stage of the job `job_id`."""
        return self._post(Job, format_job_path(job_id, "/stage"), report)

    def put_file(self, trial: LeasedTrial, file_type: FileType, content: bytes) -> None:
        """Store `content` as the `file_type` file of `trial`."""
        path = f"/v1/trials/{trial.id}/files/{file_type}"
        self._send_request("PUT", path, content=content, headers={"Lease": trial.lease})

    def get_file(self, trial: Trial, file_type: FileType) -> bytes:
        """Return the `file_type` file of `trial`, or empty bytes if it has none."""
        return self._send_request("GET", f"/v1/trials/{trial.id}/files/{file_type}").content

    def list_weights(self, job_id: str) -> list[Trial]:
        """Return the search trials whose weights are stored, in descending order of validation score."""
        return self._get(Page[Trial], format_job_path(job_id, "/weights")).items

    def get_input_version(self, job_id: str, name: str) -> str:
        """Return the version of the input `name`, which is `data` or a file setting of the job's space."""
        return self._get(InputVersion, format_job_path(job_id, f"/inputs/{name}/version")).version

    def stream_input(self, job_id: str, name: str) -> Iterator[bytes]:
        """Yield the input `name` as the chunks of a tar archive."""
        path = format_job_path(job_id, f"/inputs/{name}")
        try:
            with closing(self._send_request("GET", path, stream=True)) as response:
                yield from response.iter_bytes()
        except httpx.TransportError as error:
            raise ServiceConnectionError(f"the download of {self.url}{path} failed: {error}") from error
