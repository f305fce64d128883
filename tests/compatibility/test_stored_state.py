"""A state directory that the released version wrote: one finished job, and one paused in final training."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from nasmith.export.inference import ExportedModel, predict_files
from nasmith.settings import Settings
from tests.support.in_process import finish_job
from tests.support.service import ServiceProcess

STATE_DIRECTORY = Path(__file__).with_name("state")


def test_stored_jobs_open_resume_and_predict(tmp_path, digits):
    shutil.copytree(STATE_DIRECTORY / "models", (home := tmp_path / "home") / "models")
    with closing(sqlite3.connect(home / "nasmith.db")) as connection:
        connection.executescript((STATE_DIRECTORY / "nasmith.sql").read_text())
    with ServiceProcess(home, "--master-only") as service:
        client = service.client
        paused, finished = client.list_jobs()
        assert (finished.result.summary, paused.paused_in) == ("Test accuracy is 90.0%.", "training")
        resumed = finish_job(client, Settings(home=home).get_token(), client.resume_job(paused.id))
        assert (resumed.state, resumed.result.models[0].epochs) == ("completed", 2)
        # The loss curve of the steps before the pause exists only in the checkpoint.
        assert client.list_final_trials(paused.id)[0].curve[0] == (0.08065, 2.345)
        for job in (finished, resumed):
            client.export(job.id, tmp_path / job.name)
            rows = list(predict_files(ExportedModel(tmp_path / job.name), [digits / "7"]))
            assert sum(row["class"] == "7" for row in rows) > 0.5 * len(rows)
