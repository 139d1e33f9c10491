"""Moves a journal to another run id, for one that a server refused."""

import os
import shutil

import msgspec

from observer.journal import records, segments
from observer.journal.framing import Scan, frame
from observer.journal.liveness import writer_is_dead
from observer.journal.records import HEADER_KIND, Header


def reassign_journal(directory: str, header: Header, run_id: str) -> str:
    """Replace the journal with a copy that belongs to `run_id`, and return the copy's directory.

    Raises `ValueError`, and changes nothing, if it may still grow or is not whole.
    """
    extent = segments.read_extent(directory)
    if not extent.closed and not writer_is_dead(header) and not segments.is_quiet(directory, extent):
        raise ValueError("its process may still be running")
    if extent.start:
        raise ValueError(f"its first {extent.start:,} bytes were already delivered to run {header.run!r}")
    journal_id = f"{header.journal.partition('-')[0]}-{os.urandom(8).hex()}"
    root = os.path.dirname(directory)
    # Nested, so that no reader of the journals directory takes the unfinished copy for a journal.
    draft = os.path.join(directory, "reassigned")
    shutil.rmtree(draft, ignore_errors=True)
    os.mkdir(draft, 0o700)
    offset = 0
    for base in segments.list_segments(directory):
        data = _rewrite_headers(segments.read_segment(directory, base, base, extent.end - base), run_id, journal_id)
        with open(segments.segment_path(draft, offset), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        offset += len(data)
    os.rename(draft, target := os.path.join(root, journal_id))
    segments.delete_journal(directory)
    return target


def _rewrite_headers(data: bytes, run_id: str, journal_id: str) -> bytes:
    """Damaged bytes are copied too, so that the server counts them."""
    parts, position, scan = [], 0, Scan(data, complete=True)
    for kind, payload in scan:
        if kind == HEADER_KIND and isinstance(header := records.decode(kind, payload), Header):
            parts.append(data[position : scan.consumed - len(frame(kind, payload))])
            parts.append(
                records.encode(msgspec.structs.replace(header, run=run_id, journal=journal_id, predecessors=[]))
            )
            position = scan.consumed
    return b"".join([*parts, data[position:]])
