"""Runs Schemathesis with requests that are valid and invalid according to the OpenAPI document."""

import subprocess
import sys

import pytest

from nasmith.client.user import Client
from nasmith.launcher.service import Service
from nasmith.settings import Settings
from tests.master.conftest import CHOICES_SPACE


@pytest.mark.cluster
@pytest.mark.timeout(600)
def test_generated_requests_get_documented_responses(database, tmp_path):
    settings = Settings(home=tmp_path, database_url=database)
    service = Service(settings, workers=False)
    try:
        client = Client(service.url, settings.get_token())
        spec = {"trainer": "external", "space": CHOICES_SPACE, "agent": "random", "budget": {"trials": 200}}
        job_ids = [client.submit(spec).id for _ in range(2)]
        trial = client.ask(job_ids[1])
        config = f'[parameters]\njob_id = "{job_ids[0]}"\n'
        config += f'trial_id = "{trial.id}"\n"body.lease" = "{trial.lease}"\n'
        (tmp_path / "schemathesis.toml").write_text(config)
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
            f"--header=Authorization: Bearer {settings.get_token()}",
            "--checks=not_a_server_error,status_code_conformance",
            "--checks=content_type_conformance,response_schema_conformance",
            "--exclude-path-regex=/(events|cancel)$",  # the stream is endless, and cancel ends the job
            *("--phases=coverage,fuzzing", "--max-examples=20", "--seed=0", "--no-shrink"),
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
    finally:
        service.stop()
