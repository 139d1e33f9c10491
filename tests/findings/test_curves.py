"""The rules that read a loss curve."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from observer import Objective
from observer.results.strict_json import strict_json

NAN, INF = float("nan"), float("inf")


def falling(count, start=2.3):
    return start * (1 + 30 * np.linspace(0, 1, count)) ** -0.5


def noisy(curve, rng, spread=0.05):
    return curve * rng.lognormal(0, spread, len(curve))


HEALTHY = {
    "power law": lambda n, rng: noisy(falling(n), rng),
    "very noisy": lambda n, rng: noisy(falling(n), rng, 0.8),
    "one example a step": lambda n, rng: falling(n) * rng.exponential(1, n),
    "language model": lambda n, rng: noisy(2.5 + 8.5 * (1 + np.arange(n)) ** -0.4, rng, 0.01),
    "solved": lambda n, rng: noisy(np.exp(-np.arange(n) / 5) + 1e-6, rng, 1.0),
    "spikes": lambda n, rng: noisy(falling(n), rng) * np.where(rng.random(n) < 0.02, 50, 1),
    "warm restarts": lambda n, rng: noisy(falling(n) + 0.4 * (-np.linspace(0, 3.1, n) % 1), rng),
    "slow start": lambda n, rng: noisy(np.minimum(2.3, np.linspace(4, 0.5, n)), rng),
    "negative": lambda n, rng: falling(n) - 5 + rng.normal(0, 0.05, n),
    "large offset": lambda n, rng: 1000 + noisy(falling(n), rng),
    "rise in warm-up": lambda n, rng: noisy(falling(n) * (1 + np.exp(-((np.arange(n) - 6) ** 2) / 8)), rng),
}


@pytest.mark.parametrize("shape", HEALTHY)
def test_healthy_curves_raise_nothing(bench, shape):
    for seed, count in enumerate([15, 25, 40, 60, 100, 300, 1000, 3000]):
        assert not bench.of_curves({"loss": HEALTHY[shape](count, np.random.default_rng(seed))}), count


@pytest.mark.parametrize(
    ("curve", "step"),
    [
        (np.r_[falling(300), np.geomspace(0.5, 1e6, 100)], 308),
        (np.r_[falling(300), np.full(100, 2.3)], 300),
        (np.r_[2.3, np.full(30, 400.0)], 1),
        (np.r_[2.3, 90, 4000, 700, 50, np.full(60, 2.31)], 1),
        (np.geomspace(1, 1e300, 50), 2),
    ],
    ids=["explodes", "falls back to chance", "explodes at once", "explodes and dies", "near overflow"],
)
def test_divergence_is_found_with_its_step(bench, curve, step):
    found = bench.of_curves({"train/loss": noisy(curve, np.random.default_rng(0))})
    assert list(found) == ["divergence"]
    assert found["divergence"].step == pytest.approx(step, abs=8)
    assert found["divergence"].evidence["metric"] == "train/loss"


def test_noise_whose_first_value_is_low_by_chance_has_not_diverged(bench):
    for first in (0.01, 0.001):
        assert not bench.of_curves({"loss": np.r_[first, 0.9, 0.3, 2.1, 0.6, 0.1, 1.4, 0.8, 3.0, 0.2, 1.1, 0.5, 0.7]})


def test_a_noisy_loss_that_jumped_sevenfold_at_once_has_diverged(bench):
    curve = np.r_[2.3, 6.0, noisy(np.full(200, 16.0), np.random.default_rng(0), 0.3)]
    assert bench.of_curves({"loss": curve})["divergence"].step == 1


def test_a_language_model_that_sticks_halfway_back_up_gets_a_warning(bench):
    rng = np.random.default_rng(0)
    learning = HEALTHY["language model"](1000, rng)
    finding = bench.of_curves({"loss": np.r_[learning, noisy(np.full(150, 7.0), rng, 0.01)]})["divergence"]
    assert (finding.severity, finding.step) == ("warning", 1000)
    assert "divergence" not in bench.of_curves({"loss": np.r_[learning, np.linspace(9, 6, 150)]})


@pytest.mark.parametrize("name", ["lm loss", "train/ce_loss", "train_loss_epoch", "trainLoss"])
def test_the_training_loss_is_known_by_its_usual_names(bench, name):
    assert list(bench.of_curves({name: np.r_[falling(60), np.full(20, 9.0)]})) == ["divergence"]


def test_a_validation_loss_alone_is_critical_only_far_above_its_start(bench):
    def finding(end):
        curves = {"val_loss": np.r_[falling(30), np.geomspace(0.42, end, 70)]}
        return bench.of_curves(curves, objective=Objective("val_loss"))["divergence"]

    assert (finding(3).severity, "overfitting" in finding(3).advice) == ("warning", True)
    assert finding(300).severity == "critical"


def test_a_loss_that_recovered_from_a_blow_up_has_not_diverged(bench):
    assert not bench.of_curves({"loss": np.r_[falling(200), np.full(30, 500.0), falling(200)]})


def test_a_rising_loss_is_no_divergence_while_the_reward_rises(bench):
    loss, objective = np.geomspace(0.1, 50, 200), Objective("reward", "max")
    assert not bench.of_curves({"loss": loss, "reward": np.arange(200.0)}, objective=objective)
    assert "divergence" in bench.of_curves({"loss": loss, "reward": -np.arange(200.0)}, objective=objective)


@pytest.mark.parametrize(
    ("objective", "values"),
    [
        (Objective("val/loss"), np.geomspace(6300, 426, 60)),
        (Objective("accuracy", "max"), np.r_[np.tile([0.09, 0.1], 29), 0.1, 0.11]),
    ],
)
def test_an_objective_that_creeps_back_after_a_blow_up_excuses_nothing(bench, objective, values):
    curves = {"train/loss": np.r_[2.3, 1e9, 1e34, np.geomspace(6000, 356, 57)], objective.metric: values}
    assert "divergence" in bench.of_curves(curves, objective=objective)


def test_overfitting_is_a_plateau_and_no_divergence(bench):
    curves = {"loss": falling(2000), "val_loss": np.r_[falling(400), np.linspace(0.42, 3, 1600)]}
    found = bench.of_curves(curves, objective=Objective("val_loss"))
    assert {kind: finding.severity for kind, finding in found.items()} == {"plateau": "info"}


def test_an_id_that_is_used_again_has_not_diverged(bench):
    first, second = bench.journal("again"), bench.journal("again", bench.start + 5000)
    for journal, began, count in ((first, bench.start, 100), (second, bench.start + 5000, 60)):
        for step, loss in enumerate(falling(count, start=2.3 if journal is first else 200).tolist()):
            journal.log(step, began + step, {"loss": loss})
        journal.end(began + count)
    assert not bench.findings(first, second)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_is_found_in_either_direction(bench, mode):
    curve = noisy(np.r_[falling(300), np.full(1700, 0.41)], np.random.default_rng(1))
    found = bench.of_curves({"score": curve if mode == "min" else 3 - curve}, objective=Objective("score", mode))
    assert [(finding.kind, finding.severity) for finding in found.values()] == [("plateau", "info")]


def test_a_run_that_never_learned_gets_a_warning(bench):
    found = bench.of_curves({"loss": noisy(np.full(1000, 2.3), np.random.default_rng(2))})
    assert [(finding.kind, finding.severity) for finding in found.values()] == [("plateau", "warning")]


@pytest.mark.parametrize("name", ["loss", "train/loss", "Loss/train", "Loss/val", "val_loss_epoch"])
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_non_finite_loss_is_critical_from_its_first_step(bench, name, bad):
    finding = bench.of_curves({name: np.r_[falling(50), np.full(3, bad)]})["non_finite"]
    assert (finding.severity, finding.step, finding.evidence["non_finite"]) == ("critical", 50, 3)


def test_one_nan_is_a_warning_and_a_resume_clears_it(bench):
    journal = bench.journal()
    for step, loss in enumerate([3.0, 2.0, NAN, 1.0]):
        journal.log(step, bench.now - 10 + step, {"loss": loss})
    assert bench.findings(journal)["non_finite"].severity == "warning"
    assert not bench.findings(journal.resume(2, bench.now))


@pytest.mark.parametrize("name", ["loss", "last_stage/Loss"])
def test_a_nan_on_another_rank_is_found_until_a_resume_hides_it(bench, name):
    journals = [bench.journal("job", rank=rank, world_size=3) for rank in range(3)]
    for step, loss in enumerate([3.0, 2.0, NAN, NAN]):
        for journal, values in zip(journals, [{"loss": 1.0}, {"loss_scale": INF}, {name: loss}], strict=True):
            journal.log(step, bench.now - 10 + step, values)
    finding = bench.findings(*journals)["non_finite"]
    assert (finding.severity, finding.step, finding.evidence["rank"]) == ("critical", 2, 2)
    assert finding.summary.startswith(f"{name} on rank 2 is NaN")
    assert not bench.findings(journals[2].resume(2, bench.now))


def test_a_nan_in_any_of_many_losses_is_found(bench):
    losses = {f"task{index}/loss": falling(5) for index in range(20)} | {"task20/loss": np.r_[falling(4), NAN]}
    assert bench.of_curves(losses)["non_finite"].summary.startswith("task20/loss is NaN")


def test_other_metrics_may_be_non_finite(bench):
    others = {name: np.full(20, INF) for name in ("grad_norm", "loss_scale", "gloss", "precision")}
    assert not bench.of_curves({"loss": falling(20), **others})


@pytest.mark.filterwarnings("ignore:overflow encountered in matmul")
@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(), st.floats()), min_size=1, max_size=20))
def test_no_values_break_a_rule(bench, points):
    journal = bench.journal()
    for step, loss, seconds in points * 8:
        journal.log(step, bench.now, {"loss": loss}).net(step, bench.now, abs(seconds), input_seconds=abs(loss))
    found = bench.findings(journal)
    assert ("non_finite" in found) == (not np.isfinite([loss for _, loss, _ in points]).all())
    assert strict_json(list(found.values()))
