"""Large pieces take shorter ways into the store, which must end where the long way does."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from observer.journal import records
from observer.journal.framing import frame
from observer_server.ingest import bulk
from observer_server.ingest import parse as parsing
from observer_server.store.points import Batch

values_records = st.builds(
    lambda key_set, step, numbers: frame(
        records.VALUES_KIND, records.VALUES_PREFIX.pack(key_set, step, 1.0) + b"".join(numbers)
    ),
    st.integers(0, 3),
    st.integers(-300, 300),
    st.lists(st.binary(min_size=8, max_size=8), max_size=4),
)
other_records = st.sampled_from(
    [
        records.Header(run="r", journal="j", project="p", started=0.0, resumes=[records.Resume(1, 5, 2.0)]),
        records.Resume(2, 5, 2.0),
        records.Heartbeat(time=3.0),
        records.Keys(1, "metric", ["a"]),
    ]
).map(records.encode)
odd_records = st.builds(frame, st.sampled_from([0, 5, 200]), st.binary(max_size=30))
pieces = st.lists(values_records | other_records | odd_records, min_size=1, max_size=12)


def parsed(data, complete, bulk_from_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_BULK_FROM_BYTES", bulk_from_bytes)
        return parsing.parse(data, complete=complete)


@given(pieces, st.booleans(), st.data())
def test_a_piece_reads_the_same_in_bulk_as_record_by_record(piece, complete, data):
    whole = b"".join(piece)
    assert bulk.intact_bounds(whole).tolist() == np.cumsum([0, *map(len, piece)]).tolist()
    damaged = bytearray(whole)
    for bit in data.draw(st.lists(st.integers(0, 8 * len(whole) - 1), min_size=1, max_size=2)):
        damaged[bit // 8] ^= 1 << bit % 8
    for body in (whole, whole[: data.draw(st.integers(0, len(whole)))], bytes(damaged)):
        assert parsed(body, complete, 0) == parsed(body, complete, 1 << 30)


def test_the_same_flip_in_two_like_records_does_not_cancel_out():
    record = frame(records.VALUES_KIND, bytes(28))
    for bit in range(8 * len(record)):
        damaged = (int.from_bytes(record, "little") ^ 1 << bit).to_bytes(len(record), "little")
        bounds = bulk.intact_bounds(record + damaged * 2 + record)
        assert bounds is None or bounds.tolist() == [0, len(record)]


def batch_of(series, values, first_step=0):
    steps = np.arange(len(values)) + first_step
    return Batch.group(np.array(series, np.int32), np.arange(len(values), dtype=np.int32), values, steps, steps * 2)


SIGNALLING_NAN = struct.unpack("<d", struct.pack("<Q", 0x7FF4 << 48))[0]


@pytest.mark.parametrize("count", [2000, 2**16, 2**16 + 1])
@pytest.mark.parametrize("odd_one", [-0.0, np.nan, np.inf, 0.1, 1e300, 5e-324, SIGNALLING_NAN])
def test_a_stored_batch_keeps_every_bit_however_narrow_its_columns(count, odd_one):
    values = np.random.default_rng(0).random(count, np.float32).astype(np.float64)
    values[7] = odd_one
    points = Batch.decode(batch_of([3] * count, values).encode()).points(3)
    assert (points.value.tobytes(), points.step.tolist()) == (values.tobytes(), list(range(count)))


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=8), min_size=1, max_size=5), st.sampled_from([1, 130]))
def test_merged_batches_keep_each_series_in_arrival_order(parts, repeats):
    parts = [some * repeats for some in parts]
    arrivals = [(series, 10_000 * part + at) for part, some in enumerate(parts) for at, series in enumerate(some)]
    batches = [batch_of(some, np.arange(len(some)) + 1e4 * part, 10_000 * part) for part, some in enumerate(parts)]
    merged = Batch.merge([Batch.decode(batch.encode()) for batch in batches])
    assert {series: [column.tolist() for column in points] for series, points in merged.each_series()} == {
        series: [[factor * step for one, step in arrivals if one == series] for factor in (1, 2, 1)]
        for series in dict(arrivals)
    }
