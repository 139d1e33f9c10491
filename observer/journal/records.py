"""The records of a journal. docs/journal-format.md describes the same bytes."""

import functools
import struct
from typing import Annotated, Any, Literal

import msgspec

from observer.best import BestState, Objective
from observer.journal.framing import frame
from observer.journal.redaction import redact_record
from observer.limits import MAX_CONFIG_BYTES, MAX_MARKER, MAX_RANK, MAX_SERIES, MAX_STEP, MIN_STEP, check_id, check_name
from observer.pruning import Pruning
from observer.redaction.names import NameTable
from observer.sampling import Sampling

MAGIC = b"OBSJ"
VERSION = 1
DEFAULT_PROJECT = "default"
"""Also stands for no project: such a journal may join a run of any project."""

Step = Annotated[int, msgspec.Meta(ge=MIN_STEP, le=MAX_STEP)]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)]
MAX_TIME = 1e12
Time = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME)]
TimeOffset = Annotated[float, msgspec.Meta(ge=-MAX_TIME, le=MAX_TIME)]
Marker = Annotated[int, msgspec.Meta(ge=-MAX_MARKER, le=MAX_MARKER)]
EndStatus = Literal["finished", "failed", "interrupted", "pruned"]
Namespace = Literal["metric", "net", "system"]
Role = Literal["new_training", "evaluation"]
"""A training from step 0, or values recorded outside any training."""

NET_COLUMNS = ("seconds", "odds", "marker", "host_seconds", "input_seconds", "items")
"""A net sample is one values record in the `net` namespace. NaN stands for what was not measured."""

VALUES_KIND = 0
VALUES_PREFIX_FIELDS = {"key_set": "I", "step": "q", "time": "d"}
"""The `struct` codes of a values payload's leading fields. One `VALUE` for each key follows."""
VALUES_PREFIX = struct.Struct("<" + "".join(VALUES_PREFIX_FIELDS.values()))
VALUE = struct.Struct("<d")


@functools.lru_cache(1024)
def get_values_struct(width: int) -> struct.Struct:
    """Return the format of a whole values payload with `width` keys."""
    return struct.Struct(f"{VALUES_PREFIX.format}{width}{VALUE.format[1:]}")


class NewerFormatError(ValueError):
    pass


class ClockReference(msgspec.Struct, frozen=True):
    """Lets another process work out what the writer's clock reads."""

    boot_time: TimeOffset
    """The writer's clock minus its host's uptime."""
    file_system_offset: TimeOffset = 0.0
    """The clock that sets file times in the data directory, minus the writer's."""
    directory_inode: Count | None = None
    """Of the directory of journals, which tells a journal that was copied elsewhere."""


class Predecessor(msgspec.Struct, frozen=True):
    """An earlier journal of the same run."""

    journal: str
    time: Time | None = None
    """It had reached this time, on its own clock. None if it had ended, and was delivered and deleted."""
    offset: TimeOffset = 0.0
    """What must be added to its times for it to follow its own predecessors."""
    is_presumed_ended: bool = False
    """It is known from a checkpoint alone, so it may have records after `time`."""
    duration: Time = 0.0
    """From its start to `time`, where that is known."""

    def __post_init__(self) -> None:
        check_id(self.journal, "journal id")


class Resume(msgspec.Struct, frozen=True):
    """Hides what was recorded earlier at `step` or above. Records after it belong to epoch `number`."""

    number: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    step: Step
    time: Time
    best: BestState | None = None
    predecessor: Predecessor | None = None


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """Opens every segment with all that is needed to read it alone."""

    run: str
    journal: str
    project: str
    name: str | None = None
    group: str | None = None
    rank: Annotated[int, msgspec.Meta(ge=0, le=MAX_RANK)] = 0
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK + 1)] = 1
    started: Time
    objective: Objective | None = None
    pruning: Pruning | None = None
    destination: str | None = None
    """The server's URL, or None for the server that follows this directory."""
    host: str = ""
    pid: Count = 0
    pid_space: str = ""
    """Names the boot and the PID namespace in which `pid` means something."""
    resumes: list[Resume] = []
    clock: ClockReference | None = None
    predecessors: Annotated[list[Predecessor], msgspec.Meta(max_length=64)] = []

    def __post_init__(self) -> None:
        check_id(self.run)
        check_id(self.journal, "journal id")
        for what in ("project", "name", "group", "host"):
            if getattr(self, what) is not None:
                check_name(getattr(self, what), what)


class Keys(msgspec.Struct, frozen=True, array_like=True):
    """Declares a key set for the rest of the segment."""

    id: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    namespace: Namespace
    names: Annotated[list[str], msgspec.Meta(max_length=MAX_SERIES)]


class Config(msgspec.Struct, frozen=True):
    time: Time
    values: dict[str, Any]
    removed: list[str] = []


class Sample(msgspec.Struct, frozen=True):
    """A detailed measurement of one step. The server stores `body` as it is, and `kind` says how to read it."""

    kind: str
    step: Step
    time: Time
    body: msgspec.Raw
    name: str = ""
    marker: Marker = 0
    odds: Annotated[float, msgspec.Meta(ge=0, le=float(MAX_STEP))] = 1.0

    def __post_init__(self) -> None:
        check_id(self.kind, "sample kind")
        check_name(self.name)


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    time: Time
    next_step: Step | None = None
    """None until a step has been opened or a resume has named one."""
    iterations: Count = 0
    """Steps opened by this process."""
    advanced: Time | None = None
    """When the step number last moved."""
    open_timers: list[str] = []
    sampling: Sampling | None = None
    overhead: float | None = None
    """The share of wall time that measuring has cost."""
    dropped: dict[str, Count] = {}
    """Totals for this journal, by reason."""
    logs_own_steps: bool | None = None
    """It opens steps and logs at no later step. None from a writer that is never taken for a rerun."""
    role: Role | None = None
    """What the writer declares that it does. Without one, the server infers that from the records."""


class TimerTotal(msgspec.Struct, array_like=True):
    path: tuple[str, ...]
    count: Count
    total_s: float
    min_s: float
    max_s: float


class Timers(msgspec.Struct, frozen=True):
    """Totals for this journal so far."""

    time: Time
    totals: list[TimerTotal]


class End(msgspec.Struct, frozen=True):
    time: Time
    status: EndStatus
    error: str | None = None


Record = Header | Keys | Config | Sample | Heartbeat | Timers | Resume | End

HEADER_KIND, RESUME_KIND = 1, 7
_KINDS: dict[type[Record], int] = {
    Header: HEADER_KIND,
    Keys: 2,
    Config: 3,
    Sample: 4,
    Heartbeat: 5,
    Timers: 6,
    Resume: RESUME_KIND,
    End: 8,
}
_DECODERS = {kind: msgspec.msgpack.Decoder(record_type) for record_type, kind in _KINDS.items()}
_HEADER_PREFIX = MAGIC + bytes([VERSION])


def encode(record: Record, names: NameTable | None = None) -> bytes:
    """Redact and frame `record`. Pass the same `names` for a whole journal, to keep its redacted names distinct."""
    payload = msgspec.msgpack.encode(redact_record(record, names or NameTable()))
    return frame(_KINDS[type(record)], _HEADER_PREFIX + payload if isinstance(record, Header) else payload)


def decode(kind: int, payload: bytes) -> Record:
    """Read any record but a values record. Raises `ValueError` if it is not one that this format allows."""
    if kind == HEADER_KIND:
        if payload.startswith(MAGIC) and payload[: len(_HEADER_PREFIX)] > _HEADER_PREFIX:
            raise NewerFormatError(
                f"the journal has format {payload[len(MAGIC)]} and this Observer reads up to {VERSION}: upgrade it"
            )
        if not payload.startswith(_HEADER_PREFIX):
            raise ValueError("not a journal header")
        payload = payload[len(_HEADER_PREFIX) :]
    # MessagePack may take three times the bytes of JSON. More cannot be within the limit, and is costly to decode.
    if kind == _KINDS[Config] and len(payload) > 3 * MAX_CONFIG_BYTES:
        raise ValueError("the config is over its limit")
    if kind not in _DECODERS:
        raise ValueError(f"unknown record kind {kind}")
    try:
        record: Record = _DECODERS[kind].decode(payload)
    except RecursionError as error:
        raise ValueError(f"a record of kind {kind} is nested too deeply") from error
    except (msgspec.DecodeError, OverflowError) as error:
        raise ValueError(str(error)) from error
    return record
