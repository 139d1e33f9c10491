"""Takes journal bytes exactly once: a journal's offset is committed together with what the bytes held."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from cachetools import LRUCache

from observer.journal.clocks import OFFSET_TOLERANCE_S
from observer.journal.courier import Piece, Receipt
from observer.limits import MAX_STEP
from observer_server.errors import InvalidError
from observer_server.ingest import progress, timeline
from observer_server.ingest.keysets import KeySets
from observer_server.ingest.parse import Contents, parse
from observer_server.ingest.update import RunUpdate
from observer_server.store import journals, runs, sealing
from observer_server.store.commands import commands_after
from observer_server.store.database import Database, Transaction
from observer_server.store.journals import StoredJournal
from observer_server.store.runs import StoredRun

_CACHE_BYTES = 64 << 20
# A request's travel time looks like skew. Below this, it is ignored.
_SKEW_TOLERANCE_S = 2.0
_PROJECT_CONFLICT_REMEDY = "use another id, and store what was recorded with `observer sync --id NEW_ID JOURNAL`"


def _contradicts_assumed_offset(piece: Piece, now: float) -> bool:
    if not piece.check_clock or piece.clock is None:
        return False
    return abs(now - piece.clock - (piece.clock_offset or 0.0)) > OFFSET_TOLERANCE_S


class Ingestor:
    """It keeps no state that matters: the cache is checked against the database on every use."""

    def __init__(
        self, database: Database, on_seal_due: Callable[[], None], clock: Callable[[], float] = time.time
    ) -> None:
        self.bytes_committed = 0
        self._database, self._on_seal_due, self._clock = database, on_seal_due, clock
        self._cache: LRUCache[tuple[int, int], KeySets] = LRUCache(_CACHE_BYTES, lambda key_sets: key_sets.size)
        self._lock = threading.Lock()

    def ingest(self, piece: Piece) -> Receipt:
        return self.submit(piece).result()

    def submit(self, piece: Piece) -> Future[Receipt]:
        """Parse on this thread, and store on the database's."""
        now = self._clock()
        if piece.start + len(piece.data) > MAX_STEP:
            raise InvalidError("the journal's offset is out of range", "offset")
        contents = parse(piece.data, complete=piece.complete)
        header = contents.header
        if header is not None and (header.run, header.journal) != (piece.run, piece.journal):
            raise InvalidError(f"these bytes belong to journal {header.journal} of run {header.run}", "journal")
        after_commit: list[Callable[[], None]] = []
        future = self._database.submit(lambda db: self._store(db, piece, contents, now, after_commit))

        def finish(done: Future[Receipt]) -> None:
            if not done.cancelled() and done.exception() is None:
                for action in after_commit:
                    action()

        future.add_done_callback(finish)
        return future

    def _store(
        self, db: Transaction, piece: Piece, contents: Contents, now: float, after_commit: list[Callable[[], None]]
    ) -> Receipt:
        skew_s = piece.clock_offset or 0.0
        if piece.clock is not None and abs(now - piece.clock - skew_s) >= _SKEW_TOLERANCE_S:
            skew_s = now - piece.clock
        run = runs.find_run(db, piece.run, lock=True)
        found = None if run is None else journals.find_journal(db, run.id, piece.journal)
        header = contents.header
        if run is None or found is None:
            # Also the answer after a restore from an older backup: start again from what you still have.
            if piece.offset != 0 or _contradicts_assumed_offset(piece, now):
                return Receipt(offset=0)
            if header is None:
                raise InvalidError("a new journal must start with an intact header", "body")
            start_time = header.started + (skew_s if piece.clock_offset is None else piece.clock_offset)
            deleted = runs.find_deletion(db, piece.run)
            if deleted is not None and deleted.covers(header, start_time):
                return Receipt(offset=piece.start + len(piece.data), deleted=True)
            if run is None:
                run = runs.create_run(db, piece.run, header.project, now)
                found = journals.find_journal(db, run.id, piece.journal)
            progress.check_project(run, header.project, start_time, now, _PROJECT_CONFLICT_REMEDY)
        update = RunUpdate(db, run, now)
        journal, recent = found or (None, None)
        if journal is None or (piece.offset == journal.committed and (contents.consumed or not journal.committed)):
            journal, contents = self._convert_times(update, journal, piece, contents, skew_s)
            sealing.check_room(journal)
            key_sets = self._advance(update, journal, piece, contents)
            update.apply(journal, recent, key_sets, contents)
            key = (run.incarnation, journal.number)
            after_commit.append(lambda: self._committed(key, key_sets, contents))
            if update.seal_now:
                after_commit.append(self._on_seal_due)
        commands = commands_after(db, run, max(piece.last_command, journal.digest.commands_before))
        ended = journal.state != "running"
        return Receipt(offset=journal.committed, ended=ended, dropped=dict(update.dropped), commands=commands)

    def _convert_times(
        self, update: RunUpdate, journal: StoredJournal | None, piece: Piece, contents: Contents, skew_s: float
    ) -> tuple[StoredJournal, Contents]:
        """Return the contents on the run's timeline, and their journal, which is added if it is new."""
        if journal is None:
            assert contents.header is not None
            conversion = timeline.create_conversion(
                update.db, update.run, contents.header, contents, piece.clock_offset, update.now
            )
        else:
            timeline.update_conversion(update.db, update.run, journal, contents, piece.clock_offset)
            conversion = journal.digest.conversion
        contents, update.skew_s = timeline.convert_contents(conversion, contents), skew_s - conversion.offset
        if journal is None:
            assert contents.header is not None
            update.describe(contents.header)
            journal = update.add_journal(contents.header, "running", conversion)
        return journal, contents

    def _advance(self, update: RunUpdate, journal: StoredJournal, piece: Piece, contents: Contents) -> KeySets:
        """Move the journal past the piece, and return its key sets with the piece's added."""
        db, run = update.db, update.run
        key_sets = self._key_sets(db, run, journal)
        if piece.start > journal.committed:
            update.dropped["missing_bytes"] += piece.start - journal.committed
        if piece.segment != journal.digest.segment or contents.end is not None:
            journals.forget_declarations(db, run.id, journal.number)
        if piece.segment != journal.digest.segment:
            key_sets.declared.clear()
            journal.digest.segment = piece.segment
        if contents.keys:
            declared = key_sets.declare(db, run, journal.rank, contents.keys.values())
            if contents.end is None:
                journals.add_declarations(db, run.id, journal.number, piece.start, declared)
        key_sets.committed = journal.committed = piece.start + contents.consumed
        return key_sets

    def _key_sets(self, db: Transaction, run: StoredRun, journal: StoredJournal) -> KeySets:
        # Taken out, and put back only after the commit, so that a rollback leaves nothing untrue behind.
        with self._lock:
            cached = self._cache.pop((run.incarnation, journal.number), None)
        if cached is not None and cached.committed == journal.committed:
            return cached
        return KeySets(journals.load_declarations(db, run.id, journal.number) if journal.committed else {})

    def _committed(self, key: tuple[int, int], key_sets: KeySets, contents: Contents) -> None:
        with self._lock:
            self.bytes_committed += contents.consumed
            if contents.end is None and key_sets.size < _CACHE_BYTES:
                self._cache[key] = key_sets
