import pytest

from observer.summary import format_duration


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0, "0.0 µs"), (2.5e-5, "25.0 µs"), (0.25, "250 ms"), (-1.5, "-1.5 s"), (150, "2.5 min"), (9000, "2.5 h")],
)
def test_format_duration_chooses_unit_and_keeps_sign(seconds, expected):
    assert format_duration(seconds) == expected
