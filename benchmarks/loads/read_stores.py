"""Fills a store for `reads`. Each axis has a run of its own, named for it, which is large along that axis alone."""

import contextlib
import random
import sqlite3
import time

import msgspec
import numpy as np
from sqlalchemy import event
from sqlalchemy.pool import Pool

from observer import distributions, gradients, operators, slices
from observer.gradients import SKETCH_FRACTIONS, GradientReading, LayerReading, LayerSketch
from observer.journal.records import Config, Sample, Timers, TimerTotal
from observer.operators import OperatorProfile, OperatorTime
from observer.stats import QuantileSummary, SliceFinder
from observer_server.service import open_service
from observer_server.settings import Settings
from tests.support.scripted import ScriptedJournal

LARGE = {
    "runs": 10_000,
    "live": 500,
    "series": 10_000,
    "steps": 1_000_000,
    "resumes": 500,
    "net": 500_000,
    "operators": 5_000,
    "ranks": 500,
    "distributions": 10_000,
    "slices": 2_000,
    "gradients": 2_000,
    "timers": 1_000,
}
SMALL = {axis: size // 10 for axis, size in LARGE.items()}
OPERATORS, LAYERS, DISTRIBUTIONS, FEATURES = 300, 200, 10, 10
_NAMES = ["loss", *(f"metric/{index}" for index in range(9))]
_RECORDS_A_PIECE = 50_000
_DAY_AGO = time.time() - 86_400
_rng = np.random.default_rng(0)


def fill(directory, database_url, sizes):
    """Everything is sealed, as it is in a run that has ended. The live runs are sent just before they are read."""
    with _without_syncing(), open_service(Settings(dir=directory, database_url=database_url)) as service:
        for axis, journals in _AXES.items():
            for journal in journals(sizes[axis]):
                journal.end(time.time())
                while journal.pending:
                    journal.deliver(service, _RECORDS_A_PIECE)
            service.sealer.seal_everything()


@contextlib.contextmanager
def _without_syncing():
    """Twenty thousand commits would otherwise take longer than the reads."""

    def relax(connection, *_):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA synchronous=OFF")

    event.listen(Pool, "checkout", relax)
    try:
        yield
    finally:
        event.remove(Pool, "checkout", relax)


def _at(step):
    return _DAY_AGO + step / 100


def _curve(step):
    return (1 + random.random() / 10) / (1 + step) ** 0.3


def _journal(run, steps=100, **header):
    journal = ScriptedJournal(run, _DAY_AGO, project="axes", **header)
    for step in range(steps):
        journal.log(step, _at(step), {name: _curve(step) for name in _NAMES})
    return journal


def _add_samples(journal, kind, bodies, steps, name=""):
    """A few bodies take turns, since making each anew would take longer than all the reads."""
    encoded = [msgspec.Raw(msgspec.msgpack.encode(body)) for body in bodies]
    for index, step in enumerate(steps):
        journal.add(Sample(kind, step, _at(step), encoded[index % len(encoded)], name))
    return journal


def _add_net(journal, steps):
    for step in steps:
        journal.net(step, _at(step), 0.01 + random.random() / 1000, odds=4, input_seconds=0.001, items=32)
    return journal


def _profile(count):
    timed = [
        OperatorTime(
            f"blocks.{index // 20}.part{index // 2 % 10}",
            f"Kind{index // 2 % 10}",
            ("forward", "backward")[index % 2],
            1,
            random.random() / 10_000,
            start_s=index / 10_000,
            input_shapes=[[32, 128, 512]],
        )
        for index in range(count)
    ]
    seconds = sum(one.seconds for one in timed)
    phases = {"forward": seconds * 0.3, "backward": seconds * 0.6, "wait": seconds * 0.1}
    return OperatorProfile("host", seconds, None, phases, timed)


def _runs(count):
    for number in range(count):
        started = _DAY_AGO + 1 + number
        journal = ScriptedJournal(f"run-{number}", started, project="sweep", name=f"trial {random.random():.6f}")
        journal.add(Config(started, {f"option{index}": random.random() for index in range(10)}))
        yield journal.log(0, started, {"loss": random.random(), "accuracy": random.random()})


def _series(count):
    journal, names = _journal("series"), [f"layer/{number}" for number in range(count)]
    for step in range(100):
        journal.log(step, _at(step), dict(zip(names, _rng.random(count).tolist(), strict=True)))
    yield journal


def _steps(count):
    journal = _journal("steps", 0)
    for step in range(count):
        journal.log(step, _at(step), {"loss": _curve(step)})
    yield journal


def _resumes(count):
    journal = _journal("resumes", 0)
    for tick in range(100 * count):
        step = tick - tick // 100 * 10
        if tick and tick % 100 == 0:
            journal.resume(step, _at(tick))
        journal.log(step, _at(tick), {name: _curve(step) for name in _NAMES[:2]})
    yield journal


def _net(count):
    yield _add_net(_journal("net"), range(0, 4 * count, 4))


def _operators(count):
    journal = _add_net(_journal("operators"), range(1, 1000, 10))
    profiles = [_profile(OPERATORS) for _ in range(20)]
    yield _add_samples(journal, operators.SAMPLE_KIND, profiles, range(0, 10 * count, 10))


def _ranks(count):
    profiles = [_profile(20) for _ in range(5)]
    for rank in range(count):
        journal = _add_net(_journal("ranks", rank=rank, world_size=count), range(100))
        # In a real run, ranks hold the same step at different positions of their journals.
        _add_samples(journal, "padding", [None], range(rank % 64))
        yield _add_samples(journal, operators.SAMPLE_KIND, profiles, range(0, 100, 5))


def _distributions(count):
    def window():
        summary = QuantileSummary()
        summary.add(_rng.normal(size=10_000))
        summary.compact()
        return distributions.DistributionWindow(0, 0, summary.to_data())

    journal, windows = _journal("distributions"), [window() for _ in range(20)]
    for number in range(DISTRIBUTIONS):
        _add_samples(journal, distributions.SAMPLE_KIND, windows, range(count // DISTRIBUTIONS), f"values/{number}")
    yield journal


def _slices(count):
    features = {f"feature{number}": _rng.normal(size=2000) for number in range(FEATURES)}
    errors = _rng.normal(size=2000) + (features["feature0"] > 1)
    (window,) = SliceFinder(2000).add(features, errors)
    # Windows with the same fingerprint count once.
    windows = [msgspec.structs.replace(window, fingerprint=random.randbytes(8)) for _ in range(count)]
    yield _add_samples(_journal("slices"), slices.SAMPLE_KIND, windows, range(count))


def _gradients(count):
    names, steps = [f"blocks.{number}.weight" for number in range(LAYERS)], range(0, 10 * count, 10)

    def reading():
        layers = [LayerReading(name, 0, 1, 1 << 20, *_rng.random(3).tolist(), 0, 0, 0) for name in names]
        return GradientReading(random.random(), False, layers)

    def sketches():
        quantiles = np.sort(_rng.normal(size=(LAYERS, len(SKETCH_FRACTIONS)))).astype("<f4")
        rows = zip(names, quantiles, strict=True)
        return [LayerSketch(f"gradients/{name}", 0, 1 << 20, 0, row.tobytes()) for name, row in rows]

    journal = _add_samples(_journal("gradients"), gradients.SAMPLE_KIND, [reading() for _ in range(20)], steps)
    yield _add_samples(journal, gradients.SKETCH_KIND, [sketches() for _ in range(20)], steps)


def _timers(count):
    paths = [(f"stage{number // 10}", f"part{number}")[: 1 + bool(number % 10)] for number in range(count)]
    yield _journal("timers").add(Timers(_at(100), [TimerTotal(path, 10, 10 / len(path) ** 4, 0, 1) for path in paths]))


_AXES = {
    make.__name__[1:]: make
    for make in (
        _runs,
        _series,
        _steps,
        _resumes,
        _net,
        _operators,
        _ranks,
        _distributions,
        _slices,
        _gradients,
        _timers,
    )
}
