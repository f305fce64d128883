import pytest

from nasmith_master.storage.artifacts import ArtifactStore
from tests.master.conftest import PREPARATION_RESULT, SQLITE_ONLY

BASELINE = {
    "space": {"name": "handmade"},
    "encoding": {"family": "resnet"},
}


def start_final_training(
    api, labels=("resnet",), cost_ratio=1, same_as=None, plan=None, latency_ms=None, **spec
):
    """Return the id of a job in final training, whose baselines cost `cost_ratio` times the winner's cost."""
    job_id = api.submit_prepared_job(trials=3, final=True, **spec)
    assert api.run_trials(job_id, lambda trial: {"reward": trial["number"]})["state"] == "planning"
    best_trial = api.get_json(f"jobs/{job_id}/best")["items"][0]
    winner = {"label": "winner", **{name: best_trial[name] for name in ("encoding", "key", "params", "macs")}}
    cost = {name: round(best_trial[name] * cost_ratio) for name in ("params", "macs")}
    finalists = [
        {**winner, "role": "winner", "same_as": same_as, "latency_ms": latency_ms},
        *(
            {
                "label": label,
                "role": "extra" if index or plan == {"epochs": None} else "baseline",
                "key": label,
                **BASELINE,
                **cost,
            }
            for index, label in enumerate(labels)
        ),
    ]
    api.post(
        f"jobs/{job_id}/stage",
        stage="planning",
        planned={"finalists": finalists, "epochs": 5, **(plan or {})},
    ).raise_for_status()
    return job_id


def upload_file(api, trial, file_type, content):
    return api.http.put(
        f"/v1/trials/{trial['id']}/files/{file_type}", content=content, headers={"Lease": trial["lease"]}
    )


def finish_final_training(api, job_id, epochs=None, validation=None, **correct_counts):
    """Complete final training and return the job.

    `correct_counts` gives, by label, the hits among each class's 50 test images, or None for a failure.

    `epochs` and `validation` override, by label, the epochs trained and the validation accuracy.
    """
    while trial := api.ask_trial(job_id):
        if (count := correct_counts[trial["label"]]) is None:
            api.post_with_lease("tell", trial, error="diverged")
            continue
        upload_file(api, trial, "export", trial["label"]).raise_for_status()
        test = {"metrics": {"accuracy": count / 50}, "hits": [f"{2**count - 1:x}"] * 2}
        test["epochs"] = (epochs or {}).get(trial["label"], 5)
        metrics = {"accuracy": (validation or {}).get(trial["label"], count / 50)}
        api.post_with_lease("tell", trial, reward=count / 50, metrics=metrics, test=test).raise_for_status()
    return api.post(f"jobs/{job_id}/stage", stage="timing", latencies={f"{job_id}-4": 1.5}).json()


@pytest.mark.parametrize(
    ("correct_count", "verdict", "expected_verb"),
    [(48, "better", "beats"), (41, "tie", "ties"), (30, "worse", "loses")],
)
def test_verdict_follows_paired_interval(api, correct_count, verdict, expected_verb):
    job_id = start_final_training(api, limits={"params": "1M"})
    finished_job = finish_final_training(api, job_id, winner=correct_count, resnet=40)
    result, best_trials = finished_job["result"], api.get_json(f"jobs/{job_id}/best")["items"]
    assert (finished_job["state"], finished_job["done"], result["verdict"]) == ("completed", 3, verdict)
    assert expected_verb in result["summary"] and "not the training seed" in result["summary"]
    winner, baseline = result["models"]
    assert (winner["latency_ms"], winner["per_class"]) == (1.5, [correct_count / 50] * 2)
    assert baseline["lead"] == pytest.approx(correct_count / 50 - 0.8)
    assert [(t["number"], t["test_metrics"]) for t in best_trials] == [
        (4, {"accuracy": correct_count / 50}),
        (2, None),
        (1, None),
    ]
    api.restart_master()
    assert api.get_job(job_id) == finished_job


@pytest.mark.parametrize(
    ("cost_ratio", "epochs", "expected_reason"),
    [
        (1, {"winner": 0.0996, "resnet": 0.0142}, "trained for 0.0996 epochs and resnet for 0.0142"),
        (1, {"resnet": 4.8}, "trained for 5 epochs and resnet for 4.8"),
        (1, {"winner": 0.5, "resnet": 0.5}, "only 3 steps"),
        (0.5, {}, "resnet costs 0.5 times"),
        (2, {}, "resnet costs 2 times"),
    ],
)
@SQLITE_ONLY
def test_verdict_requires_equal_training_and_comparable_cost(api, cost_ratio, epochs, expected_reason):
    result = finish_final_training(
        api, start_final_training(api, cost_ratio=cost_ratio), epochs, winner=48, resnet=25
    )["result"]
    assert result["verdict"] == "inconclusive" and "beats" not in result["summary"]
    assert expected_reason in result["reason"] and result["reason"] in result["summary"]


@SQLITE_ONLY
def test_winner_that_is_the_baseline_is_reported_and_exported_as_such(api):
    job_id = start_final_training(api, labels=(), same_as="resnet")
    result = finish_final_training(api, job_id, winner=40)["result"]
    assert result["verdict"] == "inconclusive" and "is the baseline resnet itself" in result["summary"]
    assert api.http.get(f"/v1/jobs/{job_id}/export?model=resnet").content == b"winner"


@pytest.mark.parametrize(("cost_ratio", "expected"), [(1, "resnet"), (10**4, "winner")])
@SQLITE_ONLY
def test_best_model_on_validation_within_limits_is_delivered(api, cost_ratio, expected):
    job_id = start_final_training(api, cost_ratio=cost_ratio, limits={"params": "1M"})
    result = finish_final_training(
        api, job_id, validation={"winner": 0.6, "resnet": 0.7}, winner=40, resnet=30
    )["result"]
    assert result["delivered"] == api.http.get(f"/v1/jobs/{job_id}/export").text == expected
    assert bool(result["models"][1]["over_limits"]) == (expected == "winner")


@SQLITE_ONLY
def test_estimate_in_a_tell_does_not_replace_a_measured_latency(api):
    trial = api.ask_trial(start_final_training(api, latency_ms=2.0))
    test = {"metrics": {"accuracy": 0.02}, "hits": ["1", "1"], "epochs": 5}
    told = api.post_with_lease("tell", trial, reward=0.5, test=test, latency_ms=3.0).json()
    assert (told["state"], told["latency_ms"], told["latency_measured"]) == ("completed", 2.0, True)


@SQLITE_ONLY
def test_weights_are_kept_only_for_best_trials(api, monkeypatch):
    monkeypatch.setattr("nasmith_master.jobs.trial_weights.KEPT_WEIGHTS_PER_LEVEL", 3)
    job_id = api.submit_prepared_job(trials=7, final=True)
    for accuracy in (0.3, 0.9, 0.1, 0.7, 0.8, 0.2):
        upload_file(api, trial := api.ask_trial(job_id), "weights", b"weights").raise_for_status()
        api.post_with_lease(
            "tell", trial, reward=-accuracy, metrics={"accuracy": accuracy}
        ).raise_for_status()
    upload_file(api, api.ask_trial(job_id), "weights", b"of a running trial").raise_for_status()
    assert [trial["number"] for trial in api.get_json(f"jobs/{job_id}/weights")["items"]] == [2, 5, 4]
    assert ArtifactStore(api.directory / "models").list_trial_numbers(job_id, "weights") == [2, 4, 5, 7]


def test_final_trials_are_leased_by_progress_and_keep_checkpoints(api):
    job_id = start_final_training(api, ["resnet", "other"])
    first = api.ask_trial(job_id)
    api.post_with_lease("heartbeat", first, progress=0.3)
    upload_file(api, first, "checkpoint", b"step 30").raise_for_status()
    api.post_with_lease("release", first)
    assert upload_file(api, first, "checkpoint", b"stale").status_code == 409
    assert [api.ask_trial(job_id)["role"] for _ in range(3)] == ["baseline", "winner", "extra"]
    api.post(f"jobs/{job_id}/pause")
    api.restart_master()
    assert api.post(f"jobs/{job_id}/resume").json()["state"] == "training"
    assert api.http.get(f"/v1/trials/{first['id']}/files/checkpoint").content == b"step 30"


def test_failed_baseline_is_reported_and_failed_winner_fails_job(api):
    finished_job = finish_final_training(api, start_final_training(api), winner=40, resnet=None)
    assert (finished_job["state"], finished_job["result"]["verdict"]) == ("completed", "inconclusive")
    assert "resnet could not be trained: diverged" in finished_job["result"]["summary"]
    finished_job = finish_final_training(api, start_final_training(api), winner=None, resnet=40)
    assert (finished_job["state"], finished_job["error"]) == ("failed", "final training failed: diverged")


def test_search_deadline_reserves_final_time(api):
    job_id = api.submit_prepared_job(budget={"time": 100}, final={"time": 40})
    api.run_trials(job_id, lambda trial: {"reward": 1}, count=1)
    for seconds, state in ((59, "running"), (2, "planning")):
        api.advance_clock(job_id, seconds)
        assert api.get_job(job_id)["state"] == state


def test_export_and_delete(api):
    job_id = start_final_training(api)
    assert api.http.get(f"/v1/jobs/{job_id}/export").status_code == 409
    assert api.http.delete(f"/v1/jobs/{job_id}").status_code == 409
    finish_final_training(api, job_id, winner=40, resnet=30)
    assert api.http.get(f"/v1/jobs/{job_id}/export").content == b"winner"
    assert api.http.get(f"/v1/jobs/{job_id}/export?model=ResNet").content == b"resnet"
    assert "only winner, resnet" in api.http.get(f"/v1/jobs/{job_id}/export?model=../x").json()["detail"]
    (api.directory / "models" / job_id / "4.checkpoint").touch()
    ArtifactStore(api.directory / "models").delete_intermediate_files(job_id)
    assert sorted(path.name for path in (api.directory / "models" / job_id).iterdir()) == [
        "4.export",
        "5.export",
    ]
    assert api.http.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert not list((api.directory / "models").iterdir())
    assert (
        api.http.get(f"/v1/jobs/{job_id}").status_code
        == api.http.get(f"/v1/trials/{job_id}-1").status_code
        == 404
    )


def test_export_without_final_training_suggests_train_command(api):
    job_id = api.submit_prepared_job(trials=1)
    api.run_trials(job_id, lambda trial: {"reward": 1})
    assert f"nasmith train {job_id}" in api.http.get(f"/v1/jobs/{job_id}/export").json()["detail"]


@SQLITE_ONLY
def test_timed_job_is_sized_from_the_measured_speed(api):
    def resolve_spec(speed, seconds=900, **data):
        job_id = api.post("jobs", data="set", budget={"time": seconds}).json()["id"]
        splits = {name: {"images": 20_000, "per_class": [10_000] * 2} for name in ("train", "val", "test")}
        prepared = {
            "data": {**PREPARATION_RESULT["data"], "splits": splits, **data},
            "hardware": {**PREPARATION_RESULT["hardware"], "measured_speed": speed},
            "space_settings": {"models": ["resnet18"]} if data else {},
        }
        job = api.post(f"jobs/{job_id}/stage", stage="preparing", prepared=prepared).json()
        assert job["hardware"]["measured_speed"] == speed
        return job["spec"]

    slow, fast = resolve_spec(2e10), resolve_spec(4e10)
    assert slow["space"]["name"] == "stages" and fast["max_work"] == pytest.approx(2 * slow["max_work"])
    assert slow["final"]["time"] == pytest.approx(0.87 * 900)
    photographs = {"photographs": True, "size": [224, 224]}
    short, long = resolve_spec(2e10, **photographs), resolve_spec(1e12, 3600, **photographs)
    assert (short["space"]["name"], short["proxy"]["method"]) == ("backbone", "probe")
    assert short["space"]["models"] == ["resnet18"]
    assert (short["final"]["freeze"], long["final"]["freeze"]) == (0.5, 0.25)
    assert long["final"]["time"] == pytest.approx(
        0.45 * 3600
    )  # the model converges sooner, so the search is wider


@pytest.mark.parametrize(("sizes", "expected_state"), [([64, 96], "planning"), ([64], "measuring")])
@SQLITE_ONLY
def test_resizable_timed_job_is_not_screened(api, sizes, expected_state):
    space = {"name": "backbone", "models": ["test_resnet"], "sizes": sizes, "cuts": [0]}
    spec = {"space": space, "budget": {"time": 900, "trials": 1}, "limits": {"latency_ms": 5}}
    job_id = api.post("jobs", data="set", **spec).json()["id"]
    api.post(f"jobs/{job_id}/stage", stage="preparing", prepared=PREPARATION_RESULT).raise_for_status()
    assert api.run_trials(job_id, lambda _: {"reward": 1})["state"] == expected_state


def tell_final_trial(api, trial, accuracy, epochs):
    """Complete `trial` with `accuracy` on both validation and test images, or fail it if that is None."""
    if accuracy is None:
        return api.post_with_lease("tell", trial, error="diverged").raise_for_status()
    upload_file(api, trial, "export", f"{trial['label']} {epochs}").raise_for_status()
    metrics, hits = {"accuracy": accuracy}, [f"{2 ** round(50 * accuracy) - 1:x}"] * 2
    test = {"metrics": metrics, "hits": hits, "epochs": epochs}
    return api.post_with_lease("tell", trial, reward=accuracy, metrics=metrics, test=test).raise_for_status()


@pytest.mark.parametrize(
    ("baseline_accuracy", "continued_accuracy", "expected_verdict", "expected_export"),
    [
        (0.3, 0.9, "better", "winner 40"),
        (0.84, 0.9, "worse", "resnet 40"),
        (0.3, 0.58, "better", "winner 40"),
        (0.3, 0.4, "better", "winner 5"),
        (0.3, None, "better", "winner 5"),
    ],
)
def test_leader_of_the_comparison_is_trained_further(
    api, baseline_accuracy, continued_accuracy, expected_verdict, expected_export
):
    job_id = start_final_training(api, plan={"continues": True}, budget={"trials": 3, "time": 900})
    compared = {trial["label"]: trial for trial in (api.ask_trial(job_id), api.ask_trial(job_id))}
    tell_final_trial(api, compared["winner"], 0.6, 5)
    assert api.ask_trial(job_id) is None
    tell_final_trial(api, compared["resnet"], baseline_accuracy, 5)
    api.restart_master()
    continuation, (label, epochs) = api.ask_trial(job_id), expected_export.split()
    assert (continuation["parent"], continuation["epochs"]) == (compared[label]["id"], None)
    assert continuation["encoding"] == compared[label]["encoding"]
    tell_final_trial(api, continuation, continued_accuracy, 40)
    result = api.post(f"jobs/{job_id}/stage", stage="timing", latencies={}).json()["result"]
    assert (result["verdict"], result["compared_at_epochs"], result["delivered"]) == (
        expected_verdict,
        5,
        label,
    )
    assert result["models"][1]["lead"] == pytest.approx(0.6 - baseline_accuracy)
    assert {m["label"]: m["epochs"] for m in result["models"]} == {
        "winner": 5,
        "resnet": 5,
        label: int(epochs),
    }
    assert api.http.get(f"/v1/jobs/{job_id}/export").text == expected_export


@SQLITE_ONLY
def test_leader_over_the_limits_is_not_trained_further(api):
    budget, limits = {"trials": 3, "time": 900}, {"params": "1M"}
    job_id = start_final_training(
        api, cost_ratio=10**4, plan={"continues": True}, budget=budget, limits=limits
    )
    for trial in (api.ask_trial(job_id), api.ask_trial(job_id)):
        tell_final_trial(api, trial, 0.9 if trial["label"] == "resnet" else 0.5, 5)
    assert api.ask_trial(job_id)["label"] == "winner"


def test_compared_baselines_wait_for_the_winners_epochs(api):
    job_id = start_final_training(
        api, ["resnet", "other"], plan={"epochs": None}, budget={"trials": 3, "time": 900}
    )
    winner = api.ask_trial(job_id)
    assert api.ask_trial(job_id) is None and api.get_job(job_id)["blocked"] == 2
    tell_final_trial(api, winner, 0.9, 17.5)
    assert [api.ask_trial(job_id)["epochs"] for _ in range(2)] == [17.5, 17.5]


@SQLITE_ONLY
def test_search_without_a_result_continues_into_final_time(api):
    job_id = api.submit_prepared_job(budget={"time": 100}, final={"time": 80})
    trial = api.ask_trial(job_id)
    api.advance_clock(job_id, 50)
    api.post_with_lease("tell", trial, reward=1).raise_for_status()
    assert api.get_job(job_id)["state"] == "planning"


def test_checkpoint_resets_lost_lease_count(api):
    job_id = start_final_training(api)
    api.ask_trial(job_id)  # one of the two finalists stays leased
    for error in ["killed"] * 9 + [None] + ["killed"] * 9:
        assert api.post_with_lease("release", api.ask_trial(job_id), error=error).json()["state"] == "queued"
    assert api.post_with_lease("release", api.ask_trial(job_id), error="killed").json()["state"] == "failed"
