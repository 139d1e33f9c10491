"""A process's attempt at a run, and the evidence that orders it after earlier attempts when clocks disagree.

The data directory has a mark for each run id and rank, which lists the latest journals that used them.
"""

import contextlib
import os
from collections.abc import Iterable
from hashlib import blake2b

import msgspec

from observer.journal.clocks import JournalClock
from observer.journal.records import DEFAULT_PROJECT, MAX_TIME, ClockReference, Header, Predecessor
from observer.journal.segments import journals_root, read_latest_time
from observer.journal.writer import make_private_dirs

USED_IDS_DIRECTORY = "used-ids"
# More than one, since an evaluation script may have joined while the trainer went on.
_JOURNALS_PER_MARK = 4


class Mark(msgspec.Struct):
    journals: list[Predecessor] = []
    """The oldest first, each with the time of its start."""
    local_project: str | None = None
    """The first project that a run with no URL named under this id."""


class Attempt:
    """With no `data_dir` it leaves no mark."""

    def __init__(self, header: Header, data_dir: str | None) -> None:
        self._header, self._data_dir = header, data_dir
        self._offset_s = 0.0
        self._mark: Mark | None = None
        for predecessor in header.predecessors:
            self._delay_after(predecessor, header.started)

    def claim_id(self) -> Mark | None:
        """Add this journal to the mark, and return the earlier mark if there is one."""
        if self._data_dir is None:
            return None
        header = self._header
        earlier = _read_mark(_get_mark_path(self._data_dir, header.run, header.rank))
        if earlier is None or self.find_other_project(earlier) is None:
            self._mark = earlier or Mark()
            self._write_mark()
        return earlier

    def find_other_project(self, mark: Mark) -> str | None:
        """The project for which the local server will refuse this journal."""
        return None if self._get_local_project() in (None, mark.local_project) else mark.local_project

    def describe(self, now: float) -> Predecessor | None:
        """For a checkpoint that is saved at `now`."""
        return None if self._data_dir is None else Predecessor(self._header.journal, now, self._offset_s)

    def follow_checkpoint(self, writer: Predecessor | None, clock: JournalClock) -> Predecessor | None:
        """Return what is known of the journal that saved a checkpoint, for the resume from it."""
        if writer is None or self._data_dir is None or writer.journal == self._header.journal:
            return None
        latest_time = read_latest_time(os.path.join(journals_root(self._data_dir), writer.journal))
        time = max(writer.time or 0.0, latest_time or 0.0)
        predecessor = Predecessor(writer.journal, time, writer.offset, is_presumed_ended=latest_time is None)
        self._delay_after(predecessor, clock.read_time())
        self._write_mark()
        return predecessor

    def _delay_after(self, predecessor: Predecessor, now: float) -> None:
        if predecessor.time is not None:
            self._offset_s = min(MAX_TIME, max(self._offset_s, predecessor.time + predecessor.offset - now))

    def _get_local_project(self) -> str | None:
        header = self._header
        return header.project if header.destination is None and header.project != DEFAULT_PROJECT else None

    def _write_mark(self) -> None:
        if self._mark is None or self._data_dir is None:
            return
        header = self._header
        journals = [*self._mark.journals, Predecessor(header.journal, header.started, self._offset_s)][
            -_JOURNALS_PER_MARK:
        ]
        data = msgspec.json.encode(Mark(journals, self._mark.local_project or self._get_local_project()))
        path = _get_mark_path(self._data_dir, header.run, header.rank)
        temporary_path = f"{path}.{header.journal}"
        try:
            make_private_dirs(os.path.dirname(path))
            with open(temporary_path, "wb") as file:
                file.write(data)
            os.replace(temporary_path, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)


def create_clock_reference(data_dir: str, clock: JournalClock) -> ClockReference:
    with contextlib.suppress(OSError):
        make_private_dirs(journals_root(data_dir))
    return clock.create_reference(journals_root(data_dir))


def find_predecessors(data_dir: str, run_id: str, rank: int) -> list[Predecessor]:
    """The latest journals of this id and rank in the data directory, each with the time of its last record."""
    mark = _read_mark(_get_mark_path(data_dir, run_id, rank)) or Mark()
    predecessors = []
    for entry in mark.journals[-_JOURNALS_PER_MARK:]:
        time = read_latest_time(os.path.join(journals_root(data_dir), entry.journal))
        duration = 0.0 if time is None or entry.time is None else max(0.0, time - entry.time)
        predecessors.append(msgspec.structs.replace(entry, time=time, duration=duration))
    return predecessors


def release_ids(data_dir: str, run_ids: Iterable[str]) -> None:
    """Remove the marks of deleted runs, so that using one of these ids anew brings no warning."""
    directory, stems = os.path.join(data_dir, USED_IDS_DIRECTORY), set(map(_hash_id, run_ids))
    with contextlib.suppress(OSError):
        for name in os.listdir(directory):
            if name.partition(".")[0] in stems:
                os.unlink(os.path.join(directory, name))


def remove_marks(data_dir: str, run_id: str, ranks: Iterable[int]) -> None:
    """Like `release_ids` for one run whose ranks are known, without listing the marks of all others."""
    for rank in ranks:
        with contextlib.suppress(OSError):
            os.unlink(_get_mark_path(data_dir, run_id, rank))


def _read_mark(path: str) -> Mark | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=Mark)
    except OSError:
        return None
    except ValueError:
        # Release 0.1.0 left empty files.
        return Mark()


def _get_mark_path(data_dir: str, run_id: str, rank: int) -> str:
    return os.path.join(data_dir, USED_IDS_DIRECTORY, f"{_hash_id(run_id)}.{rank}")


def _hash_id(run_id: str) -> str:
    return blake2b(ascii(run_id).encode(), digest_size=16).hexdigest()
