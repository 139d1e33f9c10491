import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from observer.results.series import MetricSummary
from observer.results.strict_json import strict_json

floats = st.floats() | st.sampled_from([math.nan, -math.nan, math.inf, -math.inf])
leaves = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**63 - 1),
    st.text(max_size=3),
    floats,
    floats.map(np.float64),
    st.floats(width=32).map(np.float32),
    st.lists(floats, max_size=3).map(np.array),
)
results = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner))


@given(results)
def test_non_finite_numbers_are_spelled_out_wherever_they_lie(result):
    expected = json.loads(json.dumps(result, default=lambda value: value.tolist()), parse_constant=str)
    assert json.loads(strict_json(result)) == expected


@pytest.mark.parametrize("places", [[], [0], [63, 64], [199], range(200)])
def test_in_a_long_list_each_is_found_and_bytes_that_look_like_one_change_nothing(places):
    rows = [MetricSummary(str(index), 0, 1, 0.5, 0, None, None, None, None, 0) for index in range(200)]
    rows[100].count = 0xCB7FF0
    for place in places:
        rows[place].last = -math.inf
    found = json.loads(strict_json({"rows": rows, "column": np.array([1.0, math.nan])}))
    assert found["column"] == [1.0, "NaN"]
    assert [(row["name"], row["count"], row["min"]) for row in found["rows"]] == [(r.name, r.count, None) for r in rows]
    assert [row["last"] for row in found["rows"]] == ["-Infinity" if index in places else 0.5 for index in range(200)]
