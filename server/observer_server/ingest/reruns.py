"""Detects a rerun: a process that trains an existing run again from its start, with no resume.

A rerun is stored as a resume in epoch 0 to the lowest step, so it supersedes all that its rank recorded before it.
A journal declares it by its role, or else it is inferred from the config and the curves. Every condition is
read from stored journals, so they may arrive in any order. docs/attempts.md states the rule.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from observer.journal.records import Keys
from observer.limits import MIN_STEP
from observer_server.ingest.keysets import KeySets
from observer_server.store import catalog, configs, journals, rungs
from observer_server.store.database import Transaction
from observer_server.store.journals import CURVE_POINT_COUNT, JournalDigest, StoredJournal
from observer_server.store.points import Batch
from observer_server.store.resumes import StoredResume, get_latest_rerun_time
from observer_server.store.resuming import apply_resumes
from observer_server.store.runs import StoredRun

_TRACKED_METRIC_COUNT = 16


def track_metrics(
    db: Transaction, run: StoredRun, journal: StoredJournal, key_sets: KeySets, keys: Iterable[Keys]
) -> None:
    """Start counting the points of the first metrics that the journal declares."""
    counts = journal.digest.point_counts
    for name in (name for key_set in keys if key_set.namespace == "metric" for name in sorted(key_set.names)):
        if counts is None or len(counts) >= _TRACKED_METRIC_COUNT:
            return
        if (series := key_sets.number_of(db, run, journal.rank, "metric", name)) is not None and series >= 0:
            counts.setdefault(series, 0)


def count_points(digest: JournalDigest, batch: Batch) -> None:
    counts = digest.point_counts or {}
    for series, count in counts.items():
        if count < CURVE_POINT_COUNT and (points := batch.points(series)).size:
            counts[series] = min(CURVE_POINT_COUNT, count + points.size)
            digest.first_steps.setdefault(series, int(points.step[0]))


def depends_on_earlier_attempt(digest: JournalDigest, resume_step: int) -> bool:
    """Whether the journal's next resume continues another process's training, rather than rolling back its own."""
    return not (_may_train(digest) and digest.curves) or resume_step > digest.steps


def get_evidence(digest: JournalDigest) -> object:
    """All of a journal's digest that can make it or a later journal a rerun, to compare before and after a piece."""
    has_points = bool(digest.tail_batches or digest.sealed_steps)
    point_count = sum((digest.point_counts or {}).values())
    return _is_unresumed(digest), digest.role, digest.opens_steps, _logs_own_steps(digest), has_points, point_count


def apply_reruns(db: Transaction, run: StoredRun, journal: StoredJournal) -> bool:
    """Store the reruns that the saved `journal` is, or reveals. True if there are any."""
    digest = run.digest
    if _is_unresumed(journal.digest):
        digest.latest_unresumed_start = max(digest.latest_unresumed_start, journal.started)
    if digest.journals == 1 or journal.started > digest.latest_unresumed_start:
        return False
    rerun_start = digest.rerun_start
    current = journals.current_journals(db, run.id) if journal.rank == digest.lowest_rank else [journal]
    # A declared training counts before it has a point.
    declared: defaultdict[int, list[StoredJournal]] = defaultdict(list)
    for other in current:
        if other.digest.role == "new_training":
            declared[other.rank].append(other)
    found = _apply_reruns_of_rank(db, run, journal.rank, journal.started, declared[journal.rank])
    if digest.rerun_start != rerun_start:
        for rank in journals.ranks_from(db, run.id, journal.rank + 1):
            _apply_reruns_of_rank(db, run, rank, 0.0, declared[rank])
    return found


def _apply_reruns_of_rank(
    db: Transaction, run: StoredRun, rank: int, min_start: float, declared: list[StoredJournal]
) -> bool:
    attempt_start = get_latest_rerun_time(db, run.id, rank)
    by_number = {peer.number: peer for peer in (*declared, *journals.journals_reaching(db, run.id, rank, MIN_STEP))}
    peers = [peer for peer in by_number.values() if peer.started >= attempt_start]
    peers.sort(key=attrgetter("started", "id"))
    # The latest rerun supersedes all that the others would.
    for rerun, trainer, first_steps in reversed(list(_list_candidates(peers, min_start))):
        if _supersedes(db, run, rerun, trainer, first_steps):
            _store_rerun(db, run, rerun, is_latest=rerun is peers[-1])
            return True
    return False


def _list_candidates(
    peers: list[StoredJournal], min_start: float
) -> Iterator[tuple[StoredJournal, StoredJournal, dict[int, int]]]:
    """Each unresumed journal, the first earlier one that logged a curve, and the steps at which its series began."""
    trainer: StoredJournal | None = None
    first_steps: dict[int, int] = {}
    for journal in (peer for peer in peers if peer.digest.role != "evaluation"):
        own_steps = journal.digest.first_steps
        if trainer is not None and journal.started >= min_start and _is_unresumed(journal.digest):
            yield journal, trainer, {series: first_steps[series] for series in own_steps if series in first_steps}
        first_steps |= {series: min(step, first_steps.get(series, step)) for series, step in own_steps.items()}
        if trainer is None or _get_training_score(journal) > _get_training_score(trainer):
            trainer = journal


def _get_training_score(journal: StoredJournal) -> tuple[bool, int]:
    """Whether it is a training, and its highest point count. Release 0.1.0 stored no counts."""
    counts = journal.digest.point_counts
    if counts is None:
        return True, CURVE_POINT_COUNT
    return journal.digest.is_training, max(counts.values(), default=0)


def _is_unresumed(digest: JournalDigest) -> bool:
    """It is a declared new training, or has opened a step or logged and not as the continuation of another process."""
    if digest.role == "new_training":
        return True
    return _may_train(digest) and not digest.is_continuation and (digest.counts_steps or bool(digest.first_steps))


def _may_train(digest: JournalDigest) -> bool:
    """False for a trainer's evaluation, JSON, imports and release 0.1.0."""
    return digest.heartbeat is not None and digest.heartbeat.logs_own_steps is not None and digest.role != "evaluation"


def _logs_own_steps(digest: JournalDigest) -> bool:
    return bool(digest.heartbeat and digest.heartbeat.logs_own_steps)


def _supersedes(
    db: Transaction, run: StoredRun, rerun: StoredJournal, trainer: StoredJournal, first_steps: dict[int, int]
) -> bool:
    is_declared = rerun.digest.role == "new_training"
    if rerun.rank != run.digest.lowest_rank:
        # Other ranks often have no config and log no metric, so the lowest rank decides for its launch.
        return (trainer.started if is_declared else trainer.digest.last_time) <= run.digest.rerun_start
    if is_declared and _get_training_score(trainer)[0]:
        return True
    if not rerun.digest.can_repeat(trainer.digest) or not _repeats_training(db, run, rerun, trainer, first_steps):
        return False
    earlier, later = (configs.load_process_config(db, run, journal) for journal in (trainer, rerun))
    shared_keys = earlier.keys() & later.keys()
    if any(_encode_value(earlier[key]) != _encode_value(later[key]) for key in shared_keys):
        return True
    is_same_config = bool(shared_keys) or not earlier
    return is_same_config and rerun.digest.counts_steps and trainer.digest.last_time <= rerun.started


def _repeats_training(
    db: Transaction, run: StoredRun, rerun: StoredJournal, trainer: StoredJournal, first_steps: dict[int, int]
) -> bool:
    earlier, later = trainer.digest.point_counts, rerun.digest.point_counts or {}
    if earlier is None:
        # Release 0.1.0 stored no counts.
        objective = catalog.find_series(db, run.id, "metric", run.objective.metric, rerun.rank)
        earlier = {objective[0]: CURVE_POINT_COUNT} if objective else dict.fromkeys(later, CURVE_POINT_COUNT)
    required_count = max(earlier.values(), default=0)
    if not required_count:
        return _logs_own_steps(rerun.digest)
    repeated = (series for series, count in earlier.items() if count == required_count <= later.get(series, 0))
    # Loops count from 0 or 1, or log at an interval.
    return any(
        _logs_own_steps(rerun.digest) or rerun.digest.first_steps[series] <= max(1, first_steps.get(series, 0))
        for series in repeated
    )


def _encode_value(value: Any) -> bytes:
    """Unlike the values, their encodings are equal for NaN."""
    return msgspec.msgpack.encode(value, order="sorted")


def _store_rerun(db: Transaction, run: StoredRun, rerun: StoredJournal, *, is_latest: bool) -> None:
    digest, world_size = run.digest, rerun.digest.world_size
    resume = StoredResume(rerun.number, 0, rerun.rank, world_size, MIN_STEP, rerun.started, rerun.started)
    removed_ranks = journals.ranks_from(db, run.id, world_size) if rerun.rank == 0 else []
    apply_resumes(db, run, [resume], [rerun.rank, *removed_ranks])
    if rerun.rank != digest.lowest_rank:
        if rerun.digest.last_time >= digest.rerun_start:
            configs.restore_process_configs(db, run.id, [rerun], replace=False)
    else:
        digest.rerun_start = rerun.started
        rungs.forget_rungs_above(db, run.id, 0)
        # A journal that started later is retired only if its rank has still later ones.
        known = journals.current_journals(db, run.id) if is_latest else journals.journals_of(db, run.id)
        later = [journal for journal in known if journal.started >= rerun.started and journal.id != rerun.id]
        configs.restore_process_configs(db, run.id, [rerun, *later], replace=True)
