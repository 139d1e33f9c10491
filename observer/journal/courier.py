"""Carries a journal's bytes to whoever keeps its committed offset: exactly once, whatever is retried."""

import bisect
import time
from collections.abc import Callable

import msgspec

from observer.commands import Command
from observer.journal.clocks import ClockEstimator
from observer.journal.framing import Scan
from observer.journal.records import HEADER_KIND
from observer.journal.segments import find_latest_time, list_segments, read_segment, segment_header
from observer.limits import MAX_REQUEST_BYTES

PIECE_BYTES = 4 << 20


class Piece(msgspec.Struct, frozen=True, kw_only=True):
    """Bytes of one segment."""

    run: str
    journal: str
    segment: int
    """The offset at which the segment starts."""
    offset: int
    """What the sender believes is committed. The bytes start here, or at `segment` if those between are gone."""
    data: bytes
    complete: bool = False
    """The bytes do not stop inside a record, so whatever fails its checksum is damage."""
    clock: float | None = None
    """What the writer's clock reads now, which tells fresh records from old ones even when clocks disagree."""
    last_command: int = 0
    clock_offset: float | None = None
    """The server's clock minus the writer's, if it was measured. The server adds it to the records' times."""
    check_clock: bool = False
    """`clock_offset` is only assumed. If `clock` contradicts it, the server stores nothing, and gives its time."""

    @property
    def start(self) -> int:
        return max(self.offset, self.segment)


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    offset: int
    """The journal is committed up to here."""
    ended: bool = False
    """The journal's last record is committed."""
    deleted: bool = False
    """The run was deleted, and nothing more of this journal is wanted."""
    dropped: dict[str, int] = {}
    """What of this piece could not be used, by reason."""
    commands: list[Command] = []
    pause_s: float = 0.0
    """How long a live run should wait before it sends again, unless it has a backlog or is being flushed."""
    clock: float | None = None
    """The server's Unix time when it answered."""


class Courier:
    """One reader's position in one journal. The shipper, the follower and `observer sync` each drive one."""

    def __init__(
        self,
        directory: str,
        run: str,
        journal: str,
        send: Callable[[Piece], Receipt],
        clock: ClockEstimator | None = None,
    ) -> None:
        self.directory = directory
        self.offset = 0
        self.last_command = 0
        self.piece_bytes = PIECE_BYTES
        self.blanked = range(0)
        """Offsets that are sent as zeros, which the receiver passes and counts as damage."""
        self.stuck = False
        """There are bytes ahead that do not make a record: one still being written, or damage."""
        self._run, self._journal, self._send = run, journal, send
        self._bases: list[int] = []
        self._clock = clock
        self._has_reached_end = False

    def ask(self) -> Receipt:
        """Learn the committed offset, without sending anything."""
        # Offset 0 would open the journal, which takes a header. No record ends at 1.
        return self._deliver(0, max(1, self.offset), b"", complete=False)

    def advance(self, *, settled: bool, in_order: bool = False, end: int | None = None) -> Receipt | None:
        """Send the next piece, up to offset `end`. Returns None when nothing more can be sent for now.

        `settled` says that the bytes will not change, so that damage and gaps are passed instead of waited for.
        `in_order` says so only of bytes that have a record or a segment after them.
        """
        self.stuck = False
        in_order |= settled
        found = self._read(self.piece_bytes, in_order, end)
        if found is None:
            self._has_reached_end = True
            return None
        base, data = found
        if self.offset in self.blanked:
            zeros = bytes(min(self.blanked.stop - self.offset, self.piece_bytes))
            return self._deliver(base, self.offset, zeros, complete=True)
        settled |= in_order and base != self._bases[-1]
        cut_short = len(data) == self.piece_bytes
        if next(iter(Scan(data, complete=False)), None) and not self._lacks_header(data):
            return self._deliver(base, self.offset, data, complete=settled and not cut_short)
        if in_order or cut_short:
            base, data = self._read(MAX_REQUEST_BYTES, in_order, end) or found
            if data := self._up_to_first_record(data, settled, in_order):
                return self._deliver(base, self.offset, data, complete=in_order)
        self.stuck = True
        return None

    def _lacks_header(self, data: bytes) -> bool:
        return not self.offset and next(iter(Scan(data, complete=False)))[0] != HEADER_KIND

    def _up_to_first_record(self, data: bytes, settled: bool, in_order: bool) -> bytes:
        """For a first record that is larger than a piece, or lies behind damage. A journal's first is its header."""
        scan = Scan(data, complete=in_order)
        found = any(self.offset or kind == HEADER_KIND for kind, _ in scan)
        if not found and not (settled and self.offset):
            return b""
        return data[: self.piece_bytes if self.offset and scan.damaged_bytes > self.piece_bytes else scan.consumed]

    def _deliver(self, base: int, offset: int, data: bytes, *, complete: bool) -> Receipt:
        clock = self._clock
        is_assumed = clock is not None and clock.needs_round_trip and not offset
        piece = Piece(
            run=self._run,
            journal=self._journal,
            segment=base,
            offset=offset,
            data=data,
            complete=complete,
            clock=self._estimate_writer_time(data),
            last_command=self.last_command,
            # Without the writer's own clock, a later estimate is no better than the one that opened the journal.
            clock_offset=clock.get_offset() if clock and (clock.is_exact or not offset) else None,
        )
        receipt = self._send_timed(
            msgspec.structs.replace(piece, clock_offset=0.0, check_clock=True) if is_assumed else piece
        )
        if is_assumed and not receipt.offset:
            return self._deliver(base, offset, data, complete=complete)
        self.offset = receipt.offset
        self.last_command = max([self.last_command, *(command.number for command in receipt.commands)])
        return receipt

    def _send_timed(self, piece: Piece) -> Receipt:
        if self._clock is None:
            return self._send(piece)
        sent_time = self._clock.read_time()
        receipt = self._send(piece)
        self._clock.record_round_trip(sent_time, receipt.clock)
        return receipt

    def _estimate_writer_time(self, data: bytes) -> float:
        if self._clock is None:
            return time.time()
        is_fresh, self._has_reached_end = self._has_reached_end, False
        if is_fresh and not self._clock.is_exact:
            # These bytes were appended since the previous read, whatever any clock says.
            return find_latest_time(data) or self._clock.read_time()
        return self._clock.read_time()

    def _read(self, max_bytes: int, pass_gaps: bool, end: int | None) -> tuple[int, bytes] | None:
        """The segment that holds the first byte at or after the offset, and its bytes from there."""
        # A listing is reused while the offset is well inside it, so a long backlog is not listed once a piece.
        if not self._bases or not self._bases[0] <= self.offset < self._bases[-1]:
            self._bases = list_segments(self.directory)
        bases = self._bases
        for index in range(max(0, bisect.bisect_right(bases, self.offset) - 1), len(bases)):
            start = max(self.offset, bases[index])
            if start > self.offset > 0 and not pass_gaps:
                self.stuck = True
                return None
            # The receiver opens a journal only with a header, so segments that have lost theirs become a gap.
            if not self.offset and pass_gaps and segment_header(self.directory, bases[index]) is None:
                continue
            stops = [start + max_bytes, *bases[index + 1 : index + 2], *([] if end is None else [end])]
            try:
                data = read_segment(self.directory, bases[index], start, min(stops) - start)
            except FileNotFoundError:
                continue
            if data:
                return bases[index], data
        return None
