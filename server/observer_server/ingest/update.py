"""Stores what one piece of a journal holds, within one transaction on one locked run."""

from collections import Counter

import msgspec

from observer.journal.records import NET_COLUMNS, Header, Heartbeat
from observer.limits import MAX_RANK, MAX_STEP, printable
from observer_server.ingest import progress, pruning, reruns, timeline
from observer_server.ingest.keysets import KeySets
from observer_server.ingest.parse import Contents, Stretch
from observer_server.store import catalog, journals, judging, sealing, summary
from observer_server.store.configs import store_config
from observer_server.store.database import Transaction
from observer_server.store.journals import JournalDigest, StoredJournal, TimeConversion
from observer_server.store.points import Batch, highest
from observer_server.store.reader import RunReader
from observer_server.store.resumes import StoredResume
from observer_server.store.resuming import apply_resumes
from observer_server.store.runs import State, StoredRun, save_run
from observer_server.store.samples import add_samples
from observer_server.store.timers import save_timers
from observer_server.store.visibility import NO_CUTS, Cuts

_MAX_ERROR_CHARS = 2000
_MAX_OPEN_TIMERS = 16


class RunUpdate:
    """Takes records whose times are on the run's timeline. `skew_s` is the server's clock minus that."""

    def __init__(self, db: Transaction, run: StoredRun, now: float, skew_s: float = 0.0) -> None:
        self.db, self.run = db, run
        self.dropped: Counter[str] = Counter()
        self.seal_now = False
        self.now, self.skew_s = now, skew_s
        self._before = run.columns()
        self._objective = run.objective
        self._reader = RunReader(db, run)
        self._last_epoch = 0
        self._judge_afresh = False
        self._review_journals = False
        self._state_changed = False
        self._resumed = False

    def describe(self, header: Header) -> None:
        progress.describe(self.run, header, min(self.now, header.started + self.skew_s))
        if self.run.objective != self._objective and self.run.digest.series > 0:
            self._judge_afresh, self.run.digest.judgement, self.run.digest.settled = True, None, None

    def add_journal(
        self, header: Header, state: State | None, conversion: TimeConversion | None = None
    ) -> StoredJournal:
        run = self.run
        run.digest.journals += 1
        digest = JournalDigest(
            header.host,
            header.world_size,
            last_time=header.started,
            commands_before=run.digest.commands,
            point_counts={},
        )
        digest.conversion = conversion or digest.conversion
        journal = StoredJournal(run.digest.journals, header.journal, header.rank, header.started, 0.0, state, 0, digest)
        journals.add_journal(self.db, run.id, journal)
        run.digest.state_changes += 1
        self._review_journals = True
        return journal

    def set_state(self, journal: StoredJournal, state: State | None, error: str | None) -> None:
        error = error and printable(error, _MAX_ERROR_CHARS)
        if (state, error) != (journal.state, journal.digest.error):
            if state is None:
                self._recall_retired()
            journal.state, journal.digest.error = state, error
            self.run.digest.state_changes += 1
            self._state_changed = self._review_journals = True

    def steps_of_rank(self, journal: StoredJournal) -> int:
        """How far any process of the journal's rank has got."""
        of_rank = journals.journals_of(self.db, self.run.id, journal.rank)
        if len(of_rank) == 1 and not self.run.digest.resumes:
            return journal.digest.steps
        return progress.run_steps(of_rank, self._reader.visibility)[0]

    def apply(self, journal: StoredJournal, recent: bytes | None, key_sets: KeySets, contents: Contents) -> None:
        """Store the records, whose key sets `key_sets` already has, and save the journal and the run."""
        db, run, digest = self.db, self.run, journal.digest
        steps_before, epoch_before = digest.steps, digest.epoch
        evidence_before = reruns.get_evidence(digest)
        reruns.track_metrics(db, run, journal, key_sets, contents.keys.values())
        digest.last_time = max(digest.last_time, contents.last_time)
        # Resumes go first, so that the piece's own points are summed up and judged once, and only if they stay visible.
        if self._store_resumes(journal, contents):
            recent = None
        summaries: summary.Summaries = {}
        for stretch in contents.stretches:
            if stretch.resume is not None and stretch.resume.number > digest.epoch == epoch_before:
                # As if they had come in a piece of their own, before the resume.
                catalog.absorb(db, run.id, summaries)
                summaries = {}
            if added := self._store_stretch(journal, key_sets, stretch):
                summaries = summaries or ({} if recent is None else summary.decode_summaries(recent))
                summary.add_all(summaries, added)
        if summaries:
            recent = summary.encode(summaries)
        self._store_the_rest(journal, contents)
        journal.last_seen = max(journal.last_seen, min(self.now, digest.last_time + self.skew_s))
        run.last_seen = max(run.last_seen, journal.last_seen)
        # The times of JSON points are whatever the caller gave.
        run.digest.latest_time = max(
            run.digest.latest_time, digest.last_time if contents.knows_world else contents.last_time
        )
        self.seal_now = sealing.schedule(journal, self.now, just_ended=self._state_changed and journal.has_ended)
        # While one rank has failed, the others go on sending, and need not all be weighed again for each batch.
        unheard = journal.state not in (run.state, None) and digest.heard_at != run.digest.state_changes
        went_back = self._resumed or digest.steps < steps_before
        if (self._review_journals or went_back or unheard) and not self._changes_nothing(journal, went_back):
            self._review(journal)
        elif (steps := self._visible_steps(journal)) > run.steps:
            run.steps, run.digest.furthest_rank = steps, journal.rank
        journals.save_journal(db, run.id, journal, recent)
        is_changed = contents.config is not None or reruns.get_evidence(digest) != evidence_before
        if is_changed and reruns.apply_reruns(db, run, journal):
            self._reader = RunReader(db, run)
            if not self._changes_nothing(journal, went_back=True):
                self._review(journal)
        if self._judge_afresh:
            run.digest.judgement = judging.judge_afresh(RunReader(db, run))
        self.dropped.update(contents.dropped)
        progress.count_dropped(run, self.dropped)
        if run.digest.pruning is not None:
            pruning.review(db, run)
        save_run(db, run, self._before)

    def _store_stretch(self, journal: StoredJournal, key_sets: KeySets, stretch: Stretch) -> summary.Summaries:
        digest = journal.digest
        if (resume := stretch.resume) is not None and resume.number > digest.epoch:
            digest.is_continuation |= reruns.depends_on_earlier_attempt(digest, resume.step)
            digest.epoch, digest.steps = resume.number, resume.step
            digest.resumed = max(digest.resumed, resume.time)
        if stretch.samples:
            add_samples(self.db, self.run.id, journal, stretch.samples)
        if stretch.heartbeat is not None:
            self._store_heartbeat(journal, stretch.heartbeat)
        if not stretch.values.widths:
            return {}
        batch = key_sets.batch(stretch.values, self.dropped)
        if not len(batch.value):
            return {}
        if not digest.conversion.is_identity:
            batch = batch._replace(time_ms=timeline.convert_times_ms(digest.conversion, batch.time_ms))
        sealing.add_batch(self.db, self.run.id, journal, batch)
        reruns.count_points(digest, batch)
        digest.last_time = max(digest.last_time, highest(batch.time_ms) / 1000)
        if not digest.counts_steps:
            digest.steps = max(digest.steps, min(MAX_STEP, highest(batch.step) + 1))
        self._read_net(journal, key_sets, batch)
        # A journal that arrives late may bring points that a resume has already hidden.
        if self.run.digest.resumes:
            cuts = self._cuts(journal, int(batch.time_ms.min()))
            batch = batch.keep_rows(cuts.visible(batch.step, batch.time_ms))
        self._judge(journal, key_sets, batch)
        return summary.summarize_batch(batch, journal.number)

    def _read_net(self, journal: StoredJournal, key_sets: KeySets, batch: Batch) -> None:
        # The net columns are only ever declared together, so their series are numbered in a row.
        first = key_sets.number_of(self.db, self.run, journal.rank, "net", NET_COLUMNS[0])
        if first is None or (net := batch.columns(first, len(NET_COLUMNS))) is None:
            return
        steps, columns = net
        journal.digest.steps = max(journal.digest.steps, min(MAX_STEP, max(steps.tolist()) + 1))
        if journal.rank == self.run.digest.lowest_rank:
            progress.add_step_times(self.run, columns.tolist())

    def _judge(self, journal: StoredJournal, key_sets: KeySets, batch: Batch) -> None:
        digest, objective = self.run.digest, self.run.objective
        series = key_sets.number_of(self.db, self.run, journal.rank, "metric", objective.metric)
        if series is not None and not self._judge_afresh and (points := batch.points(series)).size:
            digest.judgement = judging.judge_more(self.run, points, journal.number, journal.rank)
            self._judge_afresh = digest.judgement is None

    def _store_resumes(self, journal: StoredJournal, contents: Contents) -> bool:
        """True if there are new ones, which have moved the journal's recent summaries to the series."""
        world_size = journal.digest.world_size if contents.knows_world else MAX_RANK + 1
        self._last_epoch, began, new = journal.digest.epoch, journal.digest.resumed, []
        for stretch in contents.stretches:
            # Every segment restates the journal's resumes.
            if (resume := stretch.resume) is not None and resume.number > self._last_epoch:
                self._last_epoch, began = resume.number, max(began, resume.time)
                whose = journal.number, resume.number, journal.rank, world_size
                new.append(StoredResume(*whose, resume.step, resume.time, began))
        if new:
            gone = journals.ranks_from(self.db, self.run.id, world_size) if journal.rank == 0 else []
            self._reader = apply_resumes(self.db, self.run, new, [journal.rank, *gone])
            self._resumed = True
        return bool(new)

    def _cuts(self, journal: StoredJournal, since_ms: float) -> Cuts:
        """What hides the records that the journal has made in its present epoch since then."""
        digest = journal.digest
        if digest.epoch >= self._last_epoch and max(since_ms, digest.resumed * 1000) >= self.run.digest.resumed * 1000:
            return NO_CUTS
        return self._reader.visibility.cuts(journal.number, journal.rank, digest.epoch)

    def _visible_steps(self, journal: StoredJournal) -> int:
        return progress.visible_steps(journal, self._cuts(journal, journal.digest.last_time * 1000))

    def _store_heartbeat(self, journal: StoredJournal, heartbeat: Heartbeat) -> None:
        digest, run_digest = journal.digest, self.run.digest
        counted = digest.heartbeat.dropped if digest.heartbeat else {}
        progress.count_dropped(
            self.run, {reason: total - counted.get(reason, 0) for reason, total in heartbeat.dropped.items()}
        )
        digest.heartbeat = heartbeat = msgspec.structs.replace(
            heartbeat,
            time=self._on_our_clock(heartbeat.time),
            advanced=None if heartbeat.advanced is None else self._on_our_clock(heartbeat.advanced),
            open_timers=heartbeat.open_timers[:_MAX_OPEN_TIMERS],
        )
        if heartbeat.next_step is not None:
            digest.steps = max(digest.steps, heartbeat.next_step) if digest.counts_steps else heartbeat.next_step
            digest.counts_steps = True
        if journal.rank == run_digest.lowest_rank and heartbeat.time >= (run_digest.heartbeat or heartbeat).time:
            run_digest.heartbeat = heartbeat
        is_evaluation = journal.rank == 0 and heartbeat.role == "evaluation"
        if is_evaluation != (journal.number in run_digest.evaluation_journals):
            run_digest.evaluation_journals ^= {journal.number}
            if any((digest.point_counts or {}).values()):
                self._judge_afresh, run_digest.judgement, run_digest.settled = True, None, None

    def _on_our_clock(self, time: float) -> float:
        return max(0.0, min(self.now, time + self.skew_s))

    def _store_the_rest(self, journal: StoredJournal, contents: Contents) -> None:
        if contents.config is not None:
            try:
                store_config(self.db, self.run, journal, contents.config)
            except ValueError:
                self.dropped["bad_config"] += 1
        if contents.timers is not None:
            save_timers(self.db, self.run.id, journal, contents.timers.totals)
        if contents.end is not None:
            self.set_state(journal, contents.end.status, contents.end.error)

    def _changes_nothing(self, journal: StoredJournal, went_back: bool) -> bool:
        """Whether other ranks hold up the run's status and steps, so that a thousand ranks need not each read all."""
        run, world_size = self.run, journal.digest.world_size
        return (
            journal.rank != 0
            and world_size == run.digest.world_size
            and not (went_back and journal.rank == run.digest.furthest_rank)
            and not progress.outranks(journal.state, run.state)
            and journal.rank != run.digest.deciding_rank
            # The first rank to fail tells the cause, and the others that they have lost it.
            and not (journal.state == run.state and journal.digest.last_time < run.digest.error_time)
        )

    def _review(self, journal: StoredJournal) -> None:
        db, run, visibility = self.db, self.run, self._reader.visibility
        others = [other for other in journals.current_journals(db, run.id) if other.number != journal.number]
        current = [*others, journal]
        run.steps, furthest = progress.run_steps(current, visibility)
        if run.steps < run.digest.retired_steps:
            self._recall_retired()
            self._review(journal)
            return
        run.digest.furthest_rank = furthest.rank if furthest else 0
        if progress.settle_status(run, current).get(journal.rank) is journal:
            journal.digest.heard_at = run.digest.state_changes
        leaving = [one for one in progress.outlived(current) if one is not furthest and one is not journal]
        run.digest.retired_steps = max(run.digest.retired_steps, progress.run_steps(leaving, visibility)[0])
        journals.retire(db, run.id, leaving)

    def _recall_retired(self) -> None:
        journals.recall_retired(self.db, self.run.id)
        self.run.digest.retired_steps = 0
