"""Reads a piece of a journal into what has to be stored. It needs no database, so it runs outside any lock."""

from collections import Counter
from dataclasses import dataclass, field

from observer.journal import records
from observer.journal.framing import Scan
from observer.journal.records import VALUES_KIND
from observer_server.errors import InvalidError
from observer_server.ingest import bulk
from observer_server.ingest.values import Values, holds_values

# Below this, NumPy's set-up costs more than it saves.
_BULK_FROM_BYTES = 8 << 10


@dataclass
class Stretch:
    """The records between two resumes."""

    resume: records.Resume | None = None
    values: Values = field(default_factory=Values)
    samples: list[records.Sample] = field(default_factory=list)
    heartbeat: records.Heartbeat | None = None


@dataclass
class Contents:
    consumed: int = 0
    header: records.Header | None = None
    keys: dict[int, records.Keys] = field(default_factory=dict)
    stretches: list[Stretch] = field(default_factory=lambda: [Stretch()])
    config: records.Config | None = None
    timers: records.Timers | None = None
    end: records.End | None = None
    last_time: float = 0.0
    """Of all but the values records."""
    dropped: Counter[str] = field(default_factory=Counter)
    knows_world: bool = True
    """False for plain JSON, whose rank 0 cannot tell which other ranks no longer exist."""


def parse(data: bytes, *, complete: bool) -> Contents:
    contents = Contents()
    if len(data) >= _BULK_FROM_BYTES and (bounds := bulk.intact_bounds(data)) is not None:
        contents.consumed = int(bounds[-1])
        for part in bulk.split(data, bounds):
            if isinstance(part, Values):
                contents.stretches[-1].values.extend(part)
            else:
                _take(contents, *part)
    scan = Scan(data[contents.consumed :], complete=complete)
    for kind, payload in scan:
        _take(contents, kind, payload)
    contents.consumed += scan.consumed
    if scan.damaged_bytes:
        contents.dropped["damaged_bytes"] = scan.damaged_bytes
    return contents


def _take(contents: Contents, kind: int, payload: bytes) -> None:
    if kind == VALUES_KIND and holds_values(len(payload)):
        contents.stretches[-1].values.add(payload)
        return
    try:
        _add(contents, records.decode(kind, payload))
    except records.NewerFormatError as error:
        raise InvalidError(str(error), "body") from error
    except ValueError:
        # Its checksum holds, so sending it again cannot help. It must not block what follows.
        contents.dropped["invalid_record"] += 1


def _add(contents: Contents, record: records.Record) -> None:
    match record:
        case records.Header():
            if contents.header is None:
                contents.header = record
                contents.stretches += map(Stretch, record.resumes)
            return
        case records.Keys():
            contents.keys[record.id] = record
            return
        case records.Resume():
            contents.stretches.append(Stretch(record))
        case records.Sample():
            contents.stretches[-1].samples.append(record)
        case records.Heartbeat():
            contents.stretches[-1].heartbeat = record
        case records.Config():
            contents.config = record
        case records.Timers():
            contents.timers = record
        case records.End():
            contents.end = record
    contents.last_time = max(contents.last_time, record.time)
