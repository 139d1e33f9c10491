"""The journals that lie in a data directory."""

import contextlib
import os
from collections.abc import Iterator, Set
from typing import NamedTuple

from observer.journal.clocks import measure_file_age
from observer.journal.framing import Scan
from observer.journal.liveness import writer_is_dead, writer_is_here
from observer.journal.records import VALUES_KIND, End, Header, decode
from observer.journal.segments import journals_root, list_segments, read_header, read_segment, segment_path

# Far more than the time between heartbeats, since a network file system shows another host's writes late.
_SILENT_S = 600.0


class LocalJournal(NamedTuple):
    directory: str
    header: Header
    end: int
    """The offset after its last byte."""
    size_bytes: int
    modified: float


def local_journals(data_dir: str, skip: Set[str] = frozenset()) -> Iterator[LocalJournal]:
    """Those with an intact header, but for the ids in `skip`."""
    root = journals_root(data_dir)
    for name in sorted(set(os.listdir(root)) - skip) if os.path.isdir(root) else ():
        directory = os.path.join(root, name)
        # A shipper may delete it meanwhile, and a newer release may have written it.
        with contextlib.suppress(OSError, ValueError):
            files = {base: os.stat(segment_path(directory, base)) for base in list_segments(directory)}
            if files and (header := read_header(directory)):
                last = max(files)
                size_bytes = sum(file.st_size for file in files.values())
                yield LocalJournal(directory, header, last + files[last].st_size, size_bytes, files[last].st_mtime)


def is_being_written(journal: LocalJournal) -> bool:
    """A process on this host counts while it exists, even if suspended. One elsewhere counts until it falls silent."""
    header = journal.header
    if writer_is_dead(header):
        return False
    if not writer_is_here(header) and measure_file_age(journal.directory, journal.modified) > _SILENT_S:
        return False
    with contextlib.suppress(OSError, ValueError):
        base = max(list_segments(journal.directory))
        last = Scan(read_segment(journal.directory, base, base, journal.end - base), complete=True)
        return not any(kind != VALUES_KIND and isinstance(decode(kind, payload), End) for kind, payload in last)
    return True
