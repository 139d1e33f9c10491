"""Stores resumes, and takes what they hide out of the summaries and the best.

Each resume leaves a copy of both behind. The next one usually goes on from that copy, so a run that restarts hundreds
of times reads each time only what came since the restart before.
"""

import math
from collections.abc import Iterable, Sequence

from observer_server.store import catalog, journals, judging, summary
from observer_server.store.database import Transaction
from observer_server.store.reader import RunReader, Window
from observer_server.store.resumes import StoredResume, add_resumes
from observer_server.store.runs import StoredRun


def apply_resumes(db: Transaction, run: StoredRun, resumes: Sequence[StoredResume], ranks: Iterable[int]) -> RunReader:
    """Store one journal's next resumes, and return a reader that knows them. The caller locks and saves the run."""
    digest = run.digest
    add_resumes(db, run.id, resumes)
    digest.resumes += len(resumes)
    after = RunReader(db, run)
    before = after.seeing(after.visibility.before(resumes[0].journal, resumes[0].epoch))
    digest.resumed = max(digest.resumed, *(resume.time for resume in resumes))
    judged = None
    for rank in ranks:
        step = min((resume.step for resume in resumes if resume.covers(rank)), default=None)
        if step is None or not _renew_summaries(before, after, rank, step):
            continue
        _shorten_reaches(after, rank, step)
        if digest.judgement is not None and digest.judgement.rank == rank:
            judged = rank, step
        if digest.settled and digest.settled.judgement.rank == rank and step < digest.settled.below:
            digest.settled = None
    if judged is not None:
        judging.judge_after_resume(after, *judged)
    return after


def _shorten_reaches(reader: RunReader, rank: int, step: int) -> None:
    """So that a job which fails again and again from one checkpoint does not read all its attempts each time."""
    reaches: dict[int, int | None] = {}
    for journal in journals.journals_reaching(reader.db, reader.run.id, rank, step):
        digest = journal.digest
        if digest.sealed_steps and not journal.unsealed:
            limit = reader.visibility.cuts(journal.number, rank, digest.epoch).limit(math.ceil(digest.last_time * 1000))
            if limit <= digest.sealed_steps[1]:
                reaches[journal.number] = int(limit) - 1 if limit > digest.sealed_steps[0] else None
    journals.set_reaches(reader.db, reader.run.id, reaches)


def _renew_summaries(before: RunReader, after: RunReader, rank: int, step: int) -> bool:
    """False if the rank has no point at `step` or later."""
    stale = catalog.series_reaching(after.db, after.run.id, rank, step)
    if not stale:
        return False
    uncut: dict[int, dict[int, summary.Summary | None]] = {}
    for series, (_, settled) in stale.items():
        if settled is not None and settled.below <= step:
            uncut.setdefault(settled.below, {})[series] = settled.summary
    renewed: summary.Summaries = {}
    rest = set(stale)
    for below, earlier in uncut.items():
        since = before.exact_summaries(set(earlier), rank, Window(below))
        # The counts add up unless points have arrived among the settled ones.
        counts = {series: total.count for series, total in earlier.items() if total}
        intact = {
            series for series, part in since.items() if counts.get(series, 0) + part.count == stale[series][0].count
        }
        renewed |= {series: total for series in intact if (total := earlier[series])}
        summary.add_all(renewed, after.exact_summaries(intact, rank, Window(below)))
        rest -= intact
    if rest:
        renewed |= after.exact_summaries(rest, rank)
    catalog.store_settled(after.db, after.run.id, step, ((series, renewed.get(series)) for series in stale))
    return True
