"""Chooses the series by which an imported run is ranked."""

from observer.best import Mode, Objective
from observer_server.importing.history import History
from observer_server.metric_names import VALIDATION_WORDS, get_terms, infer_mode, split_words

_REWARD_WORDS = frozenset({"reward", "rewards", "rew", "return", "returns"})
# Frameworks add these to the names of whole losses and rewards.
_FRAMEWORK_WORDS = frozenset({"ep", "episode", "episodic", "rollout", "charts", "metrics", "hparam"})


def choose_objective(history: History, tag: str | None, mode: Mode | None) -> Objective | None:
    """`tag` and `mode` are the user's. Without a `tag`: a reward, else a loss, else a score, validation first."""
    if tag is None:
        ranked = [(kind, _rank_split(name), name) for name in history.scalars if (kind := _rank_kind(name)) is not None]
        metric = min(ranked)[-1] if ranked else None
    else:
        metric = find_series(history, tag) or tag
    return None if metric is None else Objective(metric, mode or infer_mode(metric))


def find_series(history: History, tag: str) -> str | None:
    """Return the series with that name, else one that was renamed from that tag, validation first."""
    if tag in history.scalars:
        return tag
    renamed = (name for name, tracks in history.scalars.items() if any(track.tag == tag for track in tracks))
    return min(renamed, key=_rank_split, default=None)


def _rank_kind(name: str) -> int | None:
    """Lower is preferred. None is no objective."""
    components = name.split("/")
    # The whole name, and then without leading directories, as in `fold0/loss` and `ray/tune/episode_reward_mean`.
    for first_rank, suffix in ((0, components), (2, components[-2:]), (2, components[-1:])):
        terms = set(get_terms("/".join(suffix))) - _FRAMEWORK_WORDS
        if terms and terms <= _REWARD_WORDS:
            return first_rank
        if terms == {"loss"}:
            return first_rank + 1
    return 4 if infer_mode(name) == "max" else None


def _rank_split(name: str) -> tuple[bool, bool, bool, int]:
    words = set(split_words(name))
    return not words & VALIDATION_WORDS, "test" in words, bool(words & {"hparam", "batch", "step"}), len(name)
