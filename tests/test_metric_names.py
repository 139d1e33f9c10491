from pathlib import Path

import pytest

from observer_server.analysis.findings.history import _distance_from_training_loss
from observer_server.importing.history import History
from observer_server.importing.objectives import choose_objective
from observer_server.metric_names import infer_mode, is_held_out, is_loss

SCORES = """val_accuracy val/acc1 Accuracy/test eval_f1 valid_0/auc val_BinaryAUROC mIoU metrics/mAP50-95(B)
ndcg@10 pass@1
eval/rougeL r2_score rollout/ep_rew_mean eval/mean_reward charts/episodic_return success_rate neg_log_loss"""
ERRORS = """loss Loss/val reward_loss dice_loss val_DiceLoss top1_error brier_score fid_score binary_logloss mape wer l2
val_perplexity accumulated_cost heatmap reward_std window neg_log_likelihood_loss unknown"""


def test_infer_mode_maximizes_scores_and_rewards_only():
    expected = dict.fromkeys(SCORES.split(), "max") | dict.fromkeys(ERRORS.split(), "min")
    assert {metric: infer_mode(metric) for metric in expected} == expected


@pytest.mark.parametrize("name", ["val_loss", "lm/loss", "Loss/val", "val_loss_epoch", "Loss/evaluation", "l1loss"])
def test_is_loss_accepts_trailing_qualifiers(name):
    assert is_loss(name)


@pytest.mark.parametrize("name", ["loss_scale", "loss/weight", "glossary", "loss2", "val", ""])
def test_is_loss_rejects_other_last_words(name):
    assert not is_loss(name)


def test_is_held_out_matches_whole_words():
    names = ["val_loss", "evaluation/loss", "testLoss", "value_loss", "latest_loss"]
    assert list(filter(is_held_out, names)) == names[:3]


@pytest.mark.parametrize(
    "name", ["loss", "train/loss", "Loss/train", "total_loss", "running_loss", "epoch_loss", "trainLoss", "trainloss"]
)
def test_findings_and_importer_agree_on_training_loss(name):
    history = History("id", Path(), 0, {}, dict.fromkeys([name, "aux_loss", "accuracy"], ()))
    assert choose_objective(history, None, None).metric == name
    assert _distance_from_training_loss(name) == 0


def test_training_loss_excludes_auxiliary_and_held_out_losses():
    expected = {"lm_loss": 1, "train/ce_loss": 1, "critic_loss": 2, "val_loss": 2, "eval/lm_loss": 2, "": 2}
    assert {name: _distance_from_training_loss(name) for name in expected} == expected
