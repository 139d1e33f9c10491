"""The few lines that `close` prints."""

from collections.abc import Iterator

from observer.best import BestTracker
from observer.redaction.text import redact_text
from observer.samples import SampleRecorder
from observer.timers import TimerNode

_OPERATORS_SHOWN = 5
_TIMERS_SHOWN = 20


def format_duration(seconds: float) -> str:
    if seconds < 0:
        return f"-{format_duration(-seconds)}"
    for unit, size, from_s in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= from_s:
            amount = seconds / size
            return f"{amount:.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def terminal_text(text: str) -> str:
    """Spell out control characters, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def summary_lines(
    headline: str,
    samples: SampleRecorder,
    tracker: BestTracker,
    timers: list[TimerNode],
    dropped: dict[str, int],
    where_next: str,
) -> Iterator[str]:
    yield f"observer: {redact_text(headline)}"
    if samples.net_weight:
        step_s, input_s = samples.net_weighted_s / samples.net_weight, samples.input_weighted_s / samples.net_weight
        waiting = f", plus {format_duration(input_s)} waiting for input" if input_s else ""
        yield f"  step time  {format_duration(step_s)} on average{waiting}"
    if best := tracker.best:
        yield f"  best       {redact_text(tracker.objective.metric)} {best.value:.6g} at step {best.step}"
    # As on the server, steps that were measured because of a slowdown count only where there is no other.
    totals = samples.drawn if samples.drawn.steps else samples.bursts
    if totals.operator_s and totals.step_s:
        yield f"  operators  self time a step, from {totals.steps} sampled"
        costliest = sorted(totals.operator_s.items(), key=lambda item: item[1], reverse=True)[:_OPERATORS_SHOWN]
        for key, total_s in costliest:
            name, kind, phase = map(redact_text, key)
            each, share = format_duration(total_s / totals.weight), total_s / totals.step_s
            yield f"    {each:>9} {share:4.0%}  {name} ({kind}) {phase}"
    if timers:
        yield "  timers     total, count x mean"
        for total, _ in timers[:_TIMERS_SHOWN]:
            name = "  " * (len(total.path) - 1) + redact_text(total.path[-1])
            mean = format_duration(total.total_s / total.count)
            yield f"    {format_duration(total.total_s):>9}  {name}  {total.count:,} x {mean}"
    if dropped:
        yield "  dropped    " + ", ".join(f"{count:,} {reason}" for reason, count in sorted(dropped.items()))
    yield f"  next       {redact_text(where_next)}"
