from random import Random

import pytest
from scipy.stats import kendalltau

from nasmith.schemas.job_spec import JobSpec
from nasmith.search.successive_halving import Calibration, ProxyResult, SuccessiveHalving

SPEC = JobSpec.parse({"data": "set"})


def create_halving(losses, start_keys=()):
    halving = SuccessiveHalving(SPEC, start_keys)
    for key, loss in losses.items():
        halving.add_proxy_result(key, ProxyResult(1 - loss, loss, 1000))
    return halving


def test_promotions_are_capped_until_search_is_finishing():
    halving = create_halving({"a": 0.9, "b": 0.5, "c": 0.8, **dict.fromkeys("wxyz", 1.0)})
    assert halving.get_next_promotion(2) is None
    halving.add_proxy_result("d", ProxyResult(0.3, 0.7, 1000))
    assert (halving.get_next_promotion(2), halving.get_next_promotion(0)) == (("b", 1), None)
    halving.mark_promoted("b", 1)
    halving.mark_promoted("d", 1)
    halving.add_proxy_result("e", ProxyResult(0.9, 0.1, 1000))
    assert (halving.get_next_promotion(2), halving.get_next_promotion(2, is_finishing=True)) == (
        None,
        ("e", 1),
    )


def test_best_start_is_promoted_second_at_every_level():
    losses = {"poor start": 3.0, "start": 2.0, **{str(n): n / 100 for n in range(30)}}
    halving, order = create_halving(losses, ["poor start", "untried start", "start"]), {1: [], 2: []}
    while promotion := halving.get_next_promotion(2):
        key, level = promotion
        order[level].append(key)
        halving.mark_promoted(key, level)
        halving.add_promoted_result(key, level, 1 - losses[key] / 4)
    assert order == {1: ["0", "start", *"123456"], 2: ["0", "start"]}


def test_calibration_preserves_cost_terms():
    calibration, metrics = Calibration(SPEC), {"accuracy": 0.8, "loss": 0.5}
    unadjusted, adjusted = (
        ProxyResult.from_metrics(SPEC.reward, reward, metrics, 1000) for reward in (0.8, 0.9)
    )
    assert calibration(adjusted) - calibration(unadjusted) == pytest.approx(0.1)


def test_promoted_result_overrides_proxy_result():
    halving = create_halving({"fast": 0.5, "slow": 0.6, "poor": 1.5})
    assert halving.get_calibrated_reward("fast") > halving.get_calibrated_reward("slow")
    halving.add_promoted_result("fast", 1, 0.70)
    halving.add_promoted_result("slow", 1, 0.71)
    assert (
        halving.get_calibrated_reward("slow")
        > halving.get_calibrated_reward("fast")
        > halving.get_calibrated_reward("poor")
    )


def test_calibration_learns_effect_of_parameter_count():
    rng = Random(0)
    results = [ProxyResult(0.5, rng.gauss(1.2, 0.05), int(10 ** rng.uniform(4, 6))) for _ in range(60)]
    rewards = [
        0.7 - 0.2 * result.loss + 0.12 * len(str(result.params)) + 1e-7 * result.params for result in results
    ]
    prior, posterior = Calibration(SPEC), Calibration(SPEC, results[:15], rewards[:15])
    taus = [kendalltau(list(map(model, results[15:])), rewards[15:])[0] for model in (prior, posterior)]
    assert taus[1] > max(0.75, taus[0] + 0.1)
