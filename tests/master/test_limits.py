LATENCY_MODEL = {"weights": [0, 1e-8, 0, 0, 0], "error": 0}


def create_result(trial):
    return {"reward": trial["number"]}


def test_candidates_over_limit_are_not_leased(api):
    settings = {"space": {"name": "nsc", "width": 16}, "limits": {"params": "300k", "macs": "50M"}}
    job_id = api.submit_prepared_job(trials=20, queue=["block-qnn-s"], **settings)
    assert api.run_trials(job_id, create_result)["trials"] == {"rejected": 1, "completed": 20}
    queued, *proposed = api.list_trials(job_id)
    assert "over the limit of 300,000" in queued["error"] and queued["started_at"] is None
    assert all(trial["params"] <= 300_000 and trial["macs"] <= 50e6 for trial in proposed)


def test_default_width_scales_each_block_to_limit(api):
    job_id = api.submit_prepared_job(trials=2, limits={"params": "300k"}, queue=["block-qnn-s", "residual"])
    assert api.run_trials(job_id, create_result)["trials"] == {"completed": 2}
    assert all(120_000 < trial["params"] <= 300_000 for trial in api.list_trials(job_id))


def test_blocks_without_convolution_run_only_if_queued(api):
    job_id = api.submit_prepared_job(trials=30, queue=[[[1, 2, 3, 0, 0], [2, 7, 0, 0, 0]]])
    assert api.run_trials(job_id, create_result)["trials"] == {"completed": 30}
    assert [any(layer[1] == 1 for layer in t["encoding"]) for t in api.list_trials(job_id)] == [False] + [
        True
    ] * 29


def test_unsatisfiable_limit_reports_smallest_cost(api):
    finished_job = api.run_trials(api.submit_prepared_job(limits={"params": 100}))
    assert (finished_job["state"], finished_job["trials"]) == ("failed", {})
    assert "smallest seen, params is " in finished_job["error"]


def test_tell_with_cost_over_limit_rejects_trial(api):
    def create_cost_result(trial):
        params = 10 * trial["encoding"]["a"]
        return {"params": params} if params > 15 else {"params": params, "reward": 1}

    finished_job = api.run_trials(api.submit_job(trials=10, limits={"params": 15}), create_cost_result)
    assert (
        finished_job["done"] == finished_job["trials"]["completed"] == 10
        and finished_job["trials"]["rejected"] > 0
    )


def test_job_fails_when_all_trials_are_rejected(api):
    finished_job = api.run_trials(
        api.submit_job(limits={"params": 15}), lambda trial: {"params": 20 + trial["number"]}
    )
    assert finished_job["state"] == "failed" and "the smallest: params is 21" in finished_job["error"]


def test_measuring_repeats_until_best_trial_is_within_limit(api):
    job_id = api.submit_prepared_job(LATENCY_MODEL, trials=4, limits={"latency_ms": 2})
    assert api.run_trials(job_id, create_result)["state"] == "measuring"
    assert all(trial["latency_ms"] == trial["macs"] * 1e-8 <= 2 for trial in api.list_trials(job_id))
    for number, latency, state in ((4, 2.5, "measuring"), (3, 1.5, "completed")):
        updated_job = api.post(
            f"jobs/{job_id}/stage", stage="measuring", latencies={f"{job_id}-{number}": latency}
        ).json()
        assert updated_job["state"] == state
    winner = api.get_json(f"jobs/{job_id}/best")["items"][0]
    assert (winner["number"], winner["latency_ms"], winner["latency_measured"]) == (3, 1.5, True)
    assert (updated_job["best_reward"], updated_job["done"]) == (3, 4)


def test_pareto_front_contains_undominated_trials(api):
    job_id = api.submit_job(trials=80)
    api.run_trials(
        job_id,
        lambda t: {
            "reward": sum(t["encoding"].values()),
            "macs": t["encoding"]["a"] * 5 + t["encoding"]["b"],
        },
    )
    points = {(trial["macs"], trial["reward"]) for trial in api.list_trials(job_id)}
    expected_front = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)]
    actual_front = api.get_json(f"jobs/{job_id}/pareto", cost="macs")["items"]
    assert [(trial["macs"], trial["reward"]) for trial in actual_front] == sorted(expected_front)
    assert len(expected_front) > 2


def test_unsupported_input_size_fails_while_preparing(api):
    space = {"name": "backbone", "models": ["test_vit"], "sizes": [32, 40], "cuts": [0]}
    job = api.get_job(api.submit_prepared_job(space=space))
    assert job["state"] == "failed" and "test_vit cannot be built at size 40" in job["error"]
