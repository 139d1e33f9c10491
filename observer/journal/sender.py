"""A journal's way to a server over HTTP: how much to send at once, which answers to believe, and when to try again."""

import contextlib
import random
from collections.abc import Callable

import msgspec

from observer.journal import records
from observer.journal.clocks import ClockEstimator
from observer.journal.courier import PIECE_BYTES, Courier, Piece, Receipt
from observer.journal.framing import OVERHEAD, Scan
from observer.journal.segments import refused_path
from observer.transport import ObserverError, Transport

FIRST_RETRY_S = 0.25
TOKEN_REFUSED = (401, 403)
PROJECT_CONFLICT = 409
_LONGEST_RETRY_S = 30.0
_SMALLEST_PIECE_BYTES = 16 << 10
_MAX_RECEIPT_BYTES = 1 << 20
_REFUSALS_TO_SET_ASIDE = 3
_TOO_LARGE = 413


def post_piece(transport: Transport, piece: Piece) -> Receipt:
    query = msgspec.structs.asdict(piece)
    return transport.call("POST", "/ingest", Receipt, query=query, body=query.pop("data"), max_bytes=_MAX_RECEIPT_BYTES)


class Sender:
    """`end_offset` tells how far the journal reaches. `on_set_aside` is told why a record will never arrive."""

    def __init__(
        self,
        directory: str,
        header: records.Header,
        transport: Transport,
        on_set_aside: Callable[[str], None],
        end_offset: Callable[[], float],
    ) -> None:
        self.courier = Courier(directory, header.run, header.journal, self._post, ClockEstimator(directory, header))
        self.failures = 0
        """Since the server last had more of the journal than ever before."""
        self._transport, self._on_set_aside, self._end_offset = transport, on_set_aside, end_offset
        self._ceiling_bytes = PIECE_BYTES
        self._furthest = 0
        self._refused_at, self._refusals = -1, 0
        self._jitter = random.SystemRandom()

    def pause_s(self, error: Exception, *, hurried: bool = False) -> float:
        """Count a failure, and say how long to wait after it."""
        asked_s = (error.retry_after_s or 0) if isinstance(error, ObserverError) else 0
        # A smaller piece is another request, and no retry.
        shrunk = isinstance(error, ObserverError) and error.status == _TOO_LARGE and not self._refusals
        doublings = 0 if hurried or shrunk else min(self.failures, 16)
        self.failures += 1
        return asked_s + min(_LONGEST_RETRY_S, FIRST_RETRY_S * 2.0**doublings) * self._jitter.uniform(0.5, 1)

    def _post(self, piece: Piece) -> Receipt:
        courier, url = self.courier, self._transport.url
        try:
            receipt = post_piece(self._transport, piece)
        except ObserverError as error:
            if error.status == _TOO_LARGE:
                self._ceiling_bytes = max(_SMALLEST_PIECE_BYTES, min(self._ceiling_bytes, len(piece.data) // 2))
                self._consider_setting_aside(piece)
            # Some proxies just hang up on a large body, and retries during an outage should cost little.
            courier.piece_bytes = max(_SMALLEST_PIECE_BYTES, min(self._ceiling_bytes, courier.piece_bytes // 2))
            raise
        # Segments are deleted on the strength of this number.
        if not 0 <= receipt.offset <= self._end_offset():
            raise ObserverError(
                f"{url} did not answer like an Observer server: it claims bytes that were never written"
            )
        is_clock_correction = piece.check_clock and receipt.clock is not None
        if piece.data and receipt.offset <= piece.offset and not receipt.deleted and not is_clock_correction:
            # After a restore from a backup it has less than before, and the next piece starts from there.
            courier.offset = receipt.offset
            raise ObserverError(f"{url} answers, but does not keep what it is sent")
        if receipt.offset > self._furthest:
            self._furthest, self.failures = receipt.offset, 0
        courier.piece_bytes = min(self._ceiling_bytes, courier.piece_bytes * 2)
        self._refusals = 0
        return receipt

    def _consider_setting_aside(self, piece: Piece) -> None:
        first = next(iter(Scan(piece.data, complete=False)), None)
        alone = first is not None and len(first[1]) + OVERHEAD == len(piece.data)
        if not alone and len(piece.data) > _SMALLEST_PIECE_BYTES:
            self._refusals = 0
            return
        self._refusals = self._refusals + 1 if self._refused_at == piece.start else 1
        self._refused_at = piece.start
        if first is None or len(piece.data) <= _SMALLEST_PIECE_BYTES or self._refusals != _REFUSALS_TO_SET_ASIDE:
            return
        # Passing one of these would cost all the records that lean on it, so they wait for the limit to be raised.
        with contextlib.suppress(ValueError):
            if isinstance(records.decode(*first), records.Header | records.Keys):
                return
        path = refused_path(self.courier.directory, piece.start)
        with contextlib.suppress(OSError), open(path, "xb") as file:
            file.write(piece.data)
        self.courier.blanked = range(piece.start, piece.start + len(piece.data))
        self._on_set_aside(
            f"{self._transport.url} refuses a record of {len(piece.data):,} bytes as too large, so it is set aside "
            f"in {path}; let the proxy accept requests of 16 MiB"
        )
