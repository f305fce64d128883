import pytest

THREE_LEVELS = {"halving": {"levels": 3, "factor": 2}}


def create_result(trial):
    quality = int(trial["key"][:4], 16) / 2**16
    return {"reward": quality + trial["level"], "metrics": {"loss": 10 * (1 - quality)}}


@pytest.mark.parametrize("agent", ["random", "surrogate"])
def test_best_trials_are_promoted_and_budget_counts_architectures(api, agent):
    job_id = api.submit_prepared_job(trials=12, agent=agent, **THREE_LEVELS)
    finished_job, trials = (
        api.run_trials(job_id, create_result),
        {trial["id"]: trial for trial in api.list_trials(job_id)},
    )
    assert (
        finished_job["state"],
        finished_job["done"],
        finished_job["sampled"],
        finished_job["best_level"],
    ) == ("completed", 12, 12, 2)
    trials_by_level = [[t for t in trials.values() if t["level"] == level] for level in range(3)]
    assert (
        len(trials_by_level[0]) == 12
        and 6 <= len(trials_by_level[1]) < 12
        and 3 <= len(trials_by_level[2]) < len(trials_by_level[1])
    )
    for trial in trials_by_level[1] + trials_by_level[2]:
        parent = trials[trial["parent"]]
        assert (parent["key"], parent["level"]) == (trial["key"], trial["level"] - 1)
    best_trials = api.get_json(f"jobs/{job_id}/best", k=100)["items"]
    assert len({trial["key"] for trial in best_trials}) == len(best_trials) == 12
    assert best_trials[0]["key"] == max(trials_by_level[0], key=lambda t: t["reward"])["key"]
    assert best_trials[0]["reward"] == finished_job["best_reward"]


def test_initial_design_with_low_proxy_reward_reaches_top_level(api):
    job_id = api.submit_prepared_job(trials=12, agent="surrogate", **THREE_LEVELS)

    def create_slow_start_result(trial):
        if trial["key"] != api.list_trials(job_id)[0]["key"]:
            return create_result(trial)
        return {"reward": 9 if trial["level"] == 2 else 0, "metrics": {"loss": 20}}

    assert api.run_trials(job_id, create_slow_start_result)["best_reward"] == 9


def test_predictions_use_level_0_reward_scale(api):
    api.run_trials(
        job_id := api.submit_prepared_job(trials=12, agent="surrogate", **THREE_LEVELS), create_result
    )
    predictions = [trial["note"]["predicted"] for trial in api.list_trials(job_id) if trial["note"]]
    assert len(predictions) > 8 and all(0 <= value <= 1.1 for value in predictions)


def test_restarts_preserve_trial_sequence(api):
    def run_with_restarts(restart_interval):
        job_id = api.submit_prepared_job(trials=8, agent="surrogate", **THREE_LEVELS)
        while api.run_trials(job_id, create_result, count=restart_interval)["state"] == "running":
            api.restart_master()
        return [(trial["key"], trial["level"]) for trial in api.list_trials(job_id)]

    assert run_with_restarts(restart_interval=3) == run_with_restarts(restart_interval=1000)


def test_failed_promotion_is_not_repeated_or_counted_in_budget(api):
    job_id = api.submit_prepared_job(trials=4, **THREE_LEVELS)
    finished_job = api.run_trials(
        job_id, lambda trial: {"error": "out of memory"} if trial["level"] else create_result(trial)
    )
    failed_keys = [trial["key"] for trial in api.list_trials(job_id) if trial["state"] == "failed"]
    assert (finished_job["state"], finished_job["done"]) == ("completed", 4) and len(set(failed_keys)) == len(
        failed_keys
    ) >= 2
    assert len(api.get_json(f"jobs/{job_id}/best")["items"]) == 4
