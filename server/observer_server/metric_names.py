"""Classifies metrics by name, for findings and for the importer's default objective."""

import re

from observer.best import Mode

VALIDATION_WORDS = frozenset({"val", "valid", "validation", "eval", "evaluation", "dev"})
_HELD_OUT_WORDS = VALIDATION_WORDS | {"test"}
_AGGREGATION_WORDS = {"mean", "avg", "average", "running", "total", "epoch", "batch", "step"}
_QUALIFIER_WORDS = _HELD_OUT_WORDS | {"train", "training"} | _AGGREGATION_WORDS
"""These name a data split or an aggregation. Any other word may name one term of a sum, as in `value_loss`."""

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"train(?:ing)?(?=loss)|[a-z]+|[^\W_a-z]+")
_ERROR_WORDS = (
    r"[a-z]*loss(?:es)?|[a-z]*errors?|err|cost|penalty|regret|distance|divergence|deviance|perplexity|ppl|nll"
    r"|r?msl?e|mae|s?mape|[wc]er|fid|kid|lpips|brier|bouldin|gap|std"
)
_SCORE_WORDS = (
    r"[a-z]*accuracy|acc|accuracies|scores?|rewards?|rew|returns?|success|win|precision|recall|sensitivity|specificity"
    r"|f1|fbeta|r2|au(?:c|cpr|roc|prc)|m?ap|m?iou|dice|jaccard|ndcg|mrr|bleu|sacrebleu|rouge(?:l|lsum)?|meteor|chrf"
    r"|cider|psnr|ssim|mcc|kappa|corr|correlation|pearsonr?|spearmanr?|exact.match|explained.variance|pass(?=@)"
    r"|elbo|throughput"
)


def split_words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub("_", name).lower())


def get_terms(name: str) -> list[str]:
    """Return the words of `name` without its qualifiers: `["lm", "loss"]` for `train/lm_loss_epoch`."""
    return [word for word in split_words(name) if word not in _QUALIFIER_WORDS]


def is_loss(name: str) -> bool:
    # The substring test is a fast path: a run may have 100,000 metrics.
    return "loss" in name.lower() and get_terms(name)[-1:] == ["loss"]


def is_held_out(name: str) -> bool:
    return not _HELD_OUT_WORDS.isdisjoint(split_words(name))


def infer_mode(metric: str) -> Mode:
    """Return the direction that a metric's name implies: "max" for a score or a reward, and "min" for any other.

    A word for an error outranks a word for a score, as in `reward_loss` and `brier_score`.
    """
    # Both spellings, because `BinaryAUC` is two words and `mIoU` is one.
    text = f"{metric} {_CAMEL_CASE_BOUNDARY.sub('_', metric)}".lower()

    def has_word(words: str) -> bool:
        return re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text) is not None

    if has_word(_ERROR_WORDS):
        # scikit-learn negates errors, as in `neg_log_loss`.
        return "max" if has_word(r"neg_(?:log_loss|brier|(?:root_)?mean|median|max)") else "min"
    return "max" if has_word(_SCORE_WORDS) else "min"
