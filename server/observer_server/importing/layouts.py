"""Joins the directories of one training into one run: TensorBoard's writers spread it over several."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from observer_server.importing.event_files import EventDirectory, make_run_id
from observer_server.importing.history import History

_TRAINING_DIRECTORIES = frozenset({"train", "training"})
_SPLIT_DIRECTORIES = _TRAINING_DIRECTORIES | {"validation", "val", "valid", "eval", "test", "dev", "metrics"}
# The default name of a directory that `add_hparams` makes.
_TIMESTAMP = re.compile(r"\d{9,}\.\d+")

ReadDirectory = Callable[[list[Path]], EventDirectory | None]


class _Member(NamedTuple):
    directory: EventDirectory
    names: dict[str, str]
    """The name in the run of each of the directory's tags."""


@dataclass
class _Layout:
    """A directory, and those below it that belong to the same run."""

    path: Path
    own: EventDirectory | None
    """The events directly in `path`."""
    has_training_directory: bool = False
    members: list[_Member] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    trials: list["_Layout"] = field(default_factory=list)
    """Subdirectories from `add_hparams`, which can be assigned only once all of them are known."""
    session_parts: list["_Layout"] = field(default_factory=list)
    """Subdirectories that only this directory's hyperparameters describe, which are likewise assigned together."""
    trial_keys: frozenset[str] = frozenset()
    """The config keys of the trials that are runs of their own."""

    def __post_init__(self) -> None:
        if self.own is not None:
            self.members.append(_Member(self.own, {tag: tag for tag in self.own.list_tags()}))
            self.config |= self.own.config

    def list_names(self) -> list[str]:
        return [name for member in self.members for name in member.names.values()]

    def find_start_time(self) -> float:
        return min((member.directory.started for member in self.members), default=math.inf)

    def accepts_config(self, config: dict[str, Any]) -> bool:
        # By `repr`, so that NaN equals itself.
        return all(repr(self.config.get(key, value)) == repr(value) for key, value in config.items())

    def merge(self, other: "_Layout", names: dict[str, str]) -> None:
        """Take the directories of `other`, with its series renamed by `names`."""
        for directory, old_names in other.members:
            self.members.append(_Member(directory, {tag: names.get(name, name) for tag, name in old_names.items()}))
        self.config |= other.config


def read_runs(
    files: dict[Path, list[Path]], root: Path, read: ReadDirectory, stored_ids: Container[str]
) -> Iterator[History]:
    """Yield the runs in `files`, which has the event files by directory. Only one branch of the tree is in memory.

    A directory whose own id is in `stored_ids` stays a run of its own, so that no point is imported twice.
    """
    split_parents = {path.parent for path in files if path.name in _TRAINING_DIRECTORIES and path != root}
    branch: list[_Layout] = []
    for path in [*sorted(files.keys() | split_parents), None]:
        while branch and (path is None or not path.is_relative_to(branch[-1].path)):
            layout = branch.pop()
            complete = [*_assign_session_parts(layout, stored_ids), *_assign_trials(layout, stored_ids)]
            if not (branch and _attach_to_ancestor(branch, layout, stored_ids)):
                complete.append(layout)
            for each in complete:
                yield from _build_histories(each, stored_ids)
        if path is not None:
            branch.append(_Layout(path, read(files[path]) if path in files else None, path in split_parents))


def _attach_to_ancestor(ancestors: list[_Layout], child: _Layout, stored_ids: Container[str]) -> bool:
    """Return whether one of `ancestors` has taken `child`. If none has, `child` is a run."""
    parent = ancestors[-1]
    may_merge = not _is_stored_as_joined_run(child, stored_ids)
    if may_merge and (_attach_add_scalars(ancestors, child) or _attach_trial_or_split(parent, child)):
        return True
    # TensorBoard's rule for sessions, unless the parent is a training itself and so has curves.
    if parent.own and parent.own.config and not parent.own.has_curves():
        if not child.config:
            parent.session_parts.append(child)
            return True
        if parent.accepts_config(child.config):
            child.config = parent.own.config | child.config
    return False


def _attach_trial_or_split(parent: _Layout, child: _Layout) -> bool:
    subpath = child.path.relative_to(parent.path).as_posix()
    if parent.own and child.own and child.own.is_from_add_hparams and len(child.members) == 1 and "/" not in subpath:
        parent.trials.append(child)
        return True
    if subpath in _SPLIT_DIRECTORIES and _is_same_training(parent, child) and parent.accepts_config(child.config):
        parent.merge(child, {name: _add_prefix(subpath, name) for name in child.list_names()})
        return True
    return False


def _add_prefix(subpath: str, name: str) -> str:
    return f"{subpath}/{name.removeprefix(f'{subpath}/')}"


def _is_same_training(parent: _Layout, split: _Layout) -> bool:
    """Below a directory that has values, a name such as `test` may also be that of another experiment."""
    own = parent.own
    if own is None or not own.list_tags():
        return parent.has_training_directory
    return any(
        own.may_share_process(directory) and (parent.has_training_directory or own.overlaps_in_time(directory))
        for directory, _ in split.members
    )


def _attach_add_scalars(ancestors: list[_Layout], child: _Layout) -> bool:
    """`add_scalars(tag, {key: value})` writes to `tag_key` in PyTorch, and to `tag/key` in tensorboardX."""
    parent, names = next((each for each in reversed(ancestors) if each.own), None), child.list_names()
    if not (parent and parent.own and child.own) or len(names) != 1 or child.config:
        return False
    if not (child.own.is_from_add_scalars and child.own.may_share_process(parent.own)):
        return False
    tag, subpath = names[0], child.path.relative_to(parent.path).as_posix()
    for prefix in (f"{tag.replace('/', '_')}_", f"{tag}/"):
        if subpath.startswith(prefix):
            parent.merge(child, {tag: f"{tag}/{subpath.removeprefix(prefix)}"})
            return True
    return False


def _assign_session_parts(parent: _Layout, stored_ids: Container[str]) -> list[_Layout]:
    """Merge the parts into `parent`, unless they repeat a series as seeds do. Return those that are runs."""
    parts, parent.session_parts = sorted(parent.session_parts, key=_Layout.find_start_time), []
    result_names = set(parent.own.list_tags() if parent.own else ())
    used_names = set(parent.list_names()) - result_names
    distinct_count = 0
    for part in parts:
        if not used_names.isdisjoint(part.list_names()):
            break
        used_names.update(part.list_names())
        distinct_count += 1
    joined = [part for part in parts[:distinct_count] if not _is_stored_as_joined_run(part, stored_ids)]
    if distinct_count < len(parts):
        # A seed that was imported before the second one began is stored as the parent's run, and must stay there.
        joined = [part for part in joined if part.members and _choose_run_id(part, stored_ids) not in stored_ids]
        members = [member for layout in (parent, *joined) for member in layout.members]
        if _choose_run_id(_Layout(parent.path, parent.own, members=members), stored_ids) not in stored_ids:
            joined = []
    for part in joined:
        # Other series keep their names, so that such a seed is ranked with the later ones.
        subpath = part.path.relative_to(parent.path).as_posix()
        parent.merge(part, {name: _add_prefix(subpath, name) for name in result_names})
    joined_paths = {part.path for part in joined}
    runs = [part for part in parts if part.path not in joined_paths]
    for run in runs:
        run.config = dict(parent.config)
    return runs


def _assign_trials(parent: _Layout, stored_ids: Container[str]) -> list[_Layout]:
    """Merge the trials that describe `parent`'s training into it. Return the others, one for each config."""
    by_config: dict[str, _Layout] = {}
    for trial in sorted(parent.trials, key=_Layout.find_start_time):
        if (first := by_config.setdefault(repr(sorted(trial.config.items())), trial)) is not trial:
            first.merge(trial, {})
    trials, parent.trials = list(by_config.values()), []
    key_counts = Counter(key for trial in trials for key in trial.config)
    is_sweep = any(count > 1 for count in key_counts.values())
    used_names = set(parent.list_names())
    may_merge = (
        parent.accepts_config(trial.config) and not _is_stored_as_joined_run(trial, stored_ids) for trial in trials
    )
    if used_names and not is_sweep and all(may_merge):
        for trial in trials:
            # A final result at step 0 must not become a point of the curve that has the same tag.
            parent.merge(trial, {name: f"hparam/{name}" for name in trial.list_names() if name in used_names})
        return []
    parent.trial_keys = frozenset(key_counts)
    for trial in trials:
        trial.config = parent.config | trial.config
        if len(trials) == 1 and not used_names and _TIMESTAMP.fullmatch(trial.path.name):
            trial.path = parent.path
    return trials


def _choose_run_id(layout: _Layout, stored_ids: Container[str]) -> str:
    """From the oldest directory, so that the id stays when others are added."""
    oldest, own = min((member.directory for member in layout.members), key=lambda each: each.started), layout.own
    if own is not None and (oldest is own or own.id in stored_ids):
        return own.id
    return make_run_id(os.fsencode(layout.path.resolve()) + oldest.id.encode())


def _is_stored_as_joined_run(layout: _Layout, stored_ids: Container[str]) -> bool:
    """Such a layout joins no other, which would import its subdirectories a second time."""
    has_subdirectories = any(member.directory is not layout.own for member in layout.members)
    return has_subdirectories and _choose_run_id(layout, stored_ids) in stored_ids


def _build_histories(layout: _Layout, stored_ids: Container[str]) -> Iterator[History]:
    if not layout.members:
        return
    members, own = sorted(layout.members, key=lambda member: member.directory.started), layout.own
    joined = History(_choose_run_id(layout, stored_ids), layout.path, members[0].directory.started, layout.config)
    joined.trial_keys = layout.trial_keys
    for directory, names in members:
        if directory is not own and directory.id in stored_ids:
            separate = History(directory.id, directory.path, directory.started, layout.config, parent_path=layout.path)
            _add_directory(separate, directory, {})
            yield separate
        else:
            _add_directory(joined, directory, names)
    yield joined


def _add_directory(history: History, directory: EventDirectory, names: dict[str, str]) -> None:
    for target, tracks in ((history.scalars, directory.scalars), (history.histograms, directory.histograms)):
        for tag, track in tracks.items():
            target.setdefault(names.get(tag, tag), []).append(track)
    history.skipped += directory.skipped
