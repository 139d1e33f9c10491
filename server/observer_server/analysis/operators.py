"""Operator steps, averaged and rolled up."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from observer.operators import SAMPLE_KIND, OperatorProfile
from observer.results.timing import Operator, Operators, RollUp
from observer_server.store.reader import RunReader, Window
from observer_server.store.samples import SampleInfo, list_samples_of_one_rank, load_samples

Key = tuple[str, str, str]

_MAX_TREE_DEPTH = 32
# How much is read. It keeps the answer quick for a month of samples, which are themselves a draw from the steps.
_OPERATOR_TIMINGS = 100_000
_LEAST_STEPS, _MOST_STEPS = 100, 5000
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def read_operators(
    reader: RunReader, rank: int | None, window: Window, marker: int | None, by: RollUp = "operator"
) -> Operators:
    infos = list_samples_of_one_rank(reader, SAMPLE_KIND, window, rank, marker)
    return average_operators(reader, infos, by)


def average_operators(reader: RunReader, infos: Sequence[SampleInfo], by: RollUp = "operator") -> Operators:
    """The mean step of these samples.

    Steps that were measured because of a slowdown (odds 0) would tilt it, so they count only where there is no other.
    """
    drawn = [info for info in infos if info.odds > 0] or infos
    weights = _chosen(reader, drawn)
    result = Operators(len(drawn) - len(weights), None, {}, [])
    totals: dict[Key, Operator] = {}
    notes: set[str] = set()
    if result.sampled_steps:
        notes.add(f"Estimated from {len(weights):,} of the {len(drawn):,} operator steps, spread over the range.")
    weight = seconds = 0.0
    for info, profile in load_samples(reader, SAMPLE_KIND, list(weights), OperatorProfile):
        odds = weights[info]
        weight += odds
        seconds += odds * profile.seconds
        result.sampled_steps += 1
        result.clock = profile.clock
        notes.update(profile.notes)
        for phase, phase_s in profile.phases.items():
            result.phases[phase] = result.phases.get(phase, 0.0) + odds * phase_s
        for one in profile.operators:
            total = _add(
                totals, (one.name, one.type, one.phase), one.calls, one.seconds, one.host_seconds, one.flops, odds
            )
            total.input_shapes = one.input_shapes or total.input_shapes
    if not weight:
        return Operators(0, None, {}, [])
    result.step_seconds = seconds / weight
    result.phases = {phase: phase_s / weight for phase, phase_s in result.phases.items()}
    result.notes = sorted(notes)
    result.items = sorted(_roll_up(totals.values(), by, 1 / weight), key=lambda item: (-item.seconds, item.name))
    return result


def _chosen(reader: RunReader, infos: Sequence[SampleInfo]) -> dict[SampleInfo, float]:
    """The samples to read, with their weights. Of too many, it is one from each equal share of their summed odds."""
    odds = {info: info.odds or 1.0 for info in infos}
    if len(infos) <= _LEAST_STEPS:
        return odds
    latest = load_samples(reader, SAMPLE_KIND, infos[-1:], OperatorProfile)
    operators = sum(len(profile.operators) for _, profile in latest)
    shares = min(max(_OPERATOR_TIMINGS // (operators or 1), _LEAST_STEPS), _MOST_STEPS)
    if len(infos) <= shares:
        return odds
    summed, share = np.cumsum(list(odds.values())), np.arange(shares)
    # The place within a share varies, so that work which comes every nth step is neither always met nor always missed.
    places = (share + share**2 * _GOLDEN_RATIO % 1) / shares * summed[-1]
    return {infos[index]: float(times) for index, times in Counter(summed.searchsorted(places).tolist()).items()}


def _add(
    totals: dict[Key, Operator],
    key: Key,
    calls: float,
    seconds: float,
    host_s: float | None,
    flops: float | None,
    scale: float,
) -> Operator:
    total = totals.get(key) or totals.setdefault(key, Operator(*key, 0.0, 0.0))
    total.calls += scale * calls
    total.seconds += scale * seconds
    if host_s is not None:
        total.host_seconds = (total.host_seconds or 0.0) + scale * host_s
    if flops is not None:
        total.flops = (total.flops or 0.0) + scale * flops
    return total


def _roll_up(operators: Iterable[Operator], by: RollUp, scale: float) -> Iterable[Operator]:
    """By type, an item is all operators of a class. By tree, it is a module together with all beneath it."""
    operators = list(operators)
    types = {operator.name: operator.type for operator in operators}
    rolled: dict[Key, Operator] = {}
    for one in operators:
        own = (one.type if by == "type" else one.name, one.type, one.phase)
        total = _add(rolled, own, one.calls, one.seconds, one.host_seconds, one.flops, scale)
        total.input_shapes = None if by == "type" else one.input_shapes
        for parent in _parents(one.name) if by == "tree" else ():
            _add(rolled, (parent, types.get(parent, ""), one.phase), 0, one.seconds, one.host_seconds, one.flops, scale)
    return rolled.values()


def _parents(name: str) -> Iterator[str]:
    parts = name.split(".", _MAX_TREE_DEPTH)
    return (".".join(parts[:depth]) for depth in range(1, len(parts)))
