"""Figures as the views print them. What was not measured stays None."""

import json
import math
import time
from typing import Any

import numpy as np

from observer.sampling import Sampling
from observer.summary import format_duration

STATUS_STYLES = {"running": "cyan", "finished": "green", "failed": "red", "lost": "red", "interrupted": "yellow"}
SEVERITY_STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}

_LEVELS = "▁▂▃▄▅▆▇█"
_EIGHTHS = " ▏▎▍▌▋▊▉"
_MAX_VALUE_CHARS = 200
_SPIKE_OVER_NOISE = 2


def number(value: float | None, digits: int = 5) -> str | None:
    if value is None:
        return None
    if not math.isfinite(value):
        return json.dumps(value)
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def duration(seconds: float | None) -> str | None:
    return format_duration(seconds) if seconds is not None and math.isfinite(seconds) else number(seconds)


def span(seconds: float) -> str:
    """Coarse, for ages and the lengths of runs."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(unix_s: float) -> str:
    return f"{span(time.time() - unix_s)} ago"


def fraction(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and math.isfinite(part / whole) else None


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def bar(share: float | None, width: int = 20) -> str:
    full, eighths = divmod(round(min(max(share or 0, 0), 1) * width * 8), 8)
    return ("█" * full + _EIGHTHS[eighths]).rstrip()


def sparkline(steps: np.ndarray, values: np.ndarray, width: int = 20, *, from_zero: bool = False) -> str:
    """Each character is the median of its stretch, or the spike in it. A ! marks a value that is not finite."""
    if len(values) < 2:
        return ""
    along = steps.astype(float) - float(steps[0])
    if len(values) <= width or not along[-1]:
        along = np.arange(len(values), dtype=float)
    width = min(width, len(values))
    places = np.minimum(along / along[-1] * width, width - 1).astype(int)
    # Scaled down, so that no difference overflows.
    stretches = {place: values[places == place] / 16 for place in np.unique(places).tolist()}
    finite = {place: stretch for place, stretch in stretches.items() if np.isfinite(stretch).all()}
    noise = np.median([np.ptp(stretch) for stretch in finite.values()] or [0])
    shown = {place: _typical_or_spike(stretch, float(noise)) for place, stretch in finite.items()}
    low, high = min([*shown.values(), *[0.0] * from_zero], default=0), max(shown.values(), default=0)
    marks = ""
    for place in range(width):
        if place in shown:
            marks += _LEVELS[round((shown[place] - low) / (high - low) * 7) if high > low else 0]
        else:
            marks += "!" if place in stretches else " " if marks[-1] == "!" else marks[-1]
    return marks


def _typical_or_spike(stretch: np.ndarray, noise: float) -> float:
    middle = np.median(stretch)
    farthest = stretch[np.abs(stretch - middle).argmax()]
    return float(farthest if abs(farthest - middle) > _SPIKE_OVER_NOISE * noise else middle)


def shapes(found: list[list[int]] | None) -> str:
    return ", ".join("×".join(map(str, shape)) for shape in found or () if shape)


def config_value(value: Any, *, quoted: bool = False) -> str:
    """`quoted` tells the text "1" from the number."""
    words = value if isinstance(value, str) and value and not quoted else json.dumps(value, ensure_ascii=False)
    return words if len(words) <= _MAX_VALUE_CHARS else words[: _MAX_VALUE_CHARS - 1] + "…"


def sampling_words(sampling: Sampling | None) -> str:
    if sampling is None:
        return "automatic"
    if not sampling.init_rate:
        return "off"
    words = _odds(sampling.init_rate, "step")
    if sampling.followup_count:
        words += f", then {sampling.followup_count:,} more at {_odds(sampling.followup_rate or 1, 'step')}"
    ratio = sampling.operator_ratio
    return f"{words}, with operators in {_odds(ratio, 'sample')}" if ratio else f"{words}, with no operators"


def _odds(rate: int, noun: str) -> str:
    return f"every {noun}" if rate == 1 else f"1 in {rate:,} {noun}s"
