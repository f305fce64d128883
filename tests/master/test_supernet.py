from tests.master.conftest import PREPARATION_RESULT

MULTITASK_DATA = {
    **PREPARATION_RESULT["data"],
    "others": [{**PREPARATION_RESULT["data"], "task": "segmentation", "model_labelled_by": "a model"}],
}
TASKS = ("classification", "segmentation")
SUBNET = {"encoding": [[1, 0, 0, 1]] * 3, "key": "same for both", "params": 1, "macs": 1}


def start_supernet_job(api):
    job_id = api.post("jobs", data="set", space="fbnetv5", budget={"time": 100}).json()["id"]
    api.post(
        f"jobs/{job_id}/stage", stage="preparing", prepared={**PREPARATION_RESULT, "data": MULTITASK_DATA}
    ).raise_for_status()
    return job_id, api.ask_trial(job_id)


def test_each_task_gets_a_subnet_and_pseudo_labels_get_no_test_score(api):
    job_id, supernet = start_supernet_job(api)
    assert supernet["role"] == "supernet" and api.ask_trial(job_id) is None
    probabilities = {"done": [0.5], "tasks": {task: [[[0.5] * 4] * 3] for task in TASKS}}
    api.post_with_lease("heartbeat", supernet, progress=0.5, probabilities=probabilities).raise_for_status()
    api.advance_clock(job_id, 90)  # past the search deadline, which must not cancel the supernet trial
    api.restart_master()
    assert api.get_json(f"jobs/{job_id}/probabilities") == probabilities
    subnets = [{"task": task, **SUBNET, "reward": reward, "metrics": {}} for reward, task in enumerate(TASKS)]
    assert api.post_with_lease("tell", supernet, found=subnets[:1]).status_code == 422
    for _ in range(2):
        api.post_with_lease("tell", supernet, found=subnets).raise_for_status()
    assert [api.get_job(job_id)[key] for key in ("state", "done", "best_reward")] == ["planning", 2, 0]
    assert [t["reward"] for t in api.get_json(f"jobs/{job_id}/best", task="segmentation")["items"]] == [1]
    assert api.http.get(f"/v1/jobs/{job_id}/best?task=detection").status_code == 404

    finalists = [
        {"label": "winner", "role": "winner", "task": task, "parent": f"{job_id}-{n}", **SUBNET}
        for n, task in enumerate(TASKS, 2)
    ]
    api.post(f"jobs/{job_id}/stage", stage="planning", planned={"finalists": finalists, "epochs": 1})
    metrics = {"accuracy": 1, "miou": 0.25}
    statistics = {"per_class": [0.25, 0.25], "jackknife": [0.2, 0.3]}
    api.run_trials(
        job_id,
        lambda _: {
            "reward": 0,
            "metrics": metrics,
            "test": {"metrics": metrics, "epochs": 1, "spread": statistics},
        },
    )
    result = api.post(f"jobs/{job_id}/stage", stage="timing", latencies={}).json()["result"]
    assert result["summary"] == "Test accuracy is 100.0%."
    assert result["others"][0]["summary"].startswith("Validation mIoU is 25.0%. That is agreement")
    finals = api.get_json(f"jobs/{job_id}/finals")["items"]
    assert [(t["parent"][-1], t["test_metrics"]) for t in finals] == [("2", metrics), ("3", None)]


def test_supernet_job_rejects_enqueue_and_fails_with_its_trial(api):
    job_id, supernet = start_supernet_job(api)
    assert api.post(f"jobs/{job_id}/trials", encoding=[]).status_code == 409
    api.post_with_lease("tell", supernet, error="out of memory")
    assert api.get_job(job_id)["error"] == "the supernet's search failed: out of memory"
