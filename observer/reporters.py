"""In-process consumers of a run's events."""

import logging
from collections.abc import Sequence
from typing import Protocol

from observer.events import BestLoss, Event, Metrics, NetSample, OperatorSample


class Reporter(Protocol):
    def report(self, events: Sequence[Event]) -> None:
        """Called off the training thread, with events in the order in which they were recorded."""


class MemoryReporter:
    """Keeps every event, for tests and notebooks. They are all here once `flush` or `close` has returned true."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def report(self, events: Sequence[Event]) -> None:
        self.events.extend(events)

    def of_type[E: Event](self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, event_type)]


class LogReporter:
    """Writes a line for each event to a `logging` logger, or to stderr where logging has not been set up."""

    def __init__(self, logger: logging.Logger | None = None, level: int = logging.INFO) -> None:
        if logger is None:
            logger = logging.getLogger("observer.events")
            logger.setLevel(level)
            if not logger.hasHandlers():
                logger = logging.Logger(logger.name, level)
                logger.addHandler(logging.StreamHandler())
        self._logger, self._level = logger, level

    def report(self, events: Sequence[Event]) -> None:
        for event in events:
            self._logger.log(self._level, "%s", _describe(event))


def _describe(event: Event) -> str:
    match event:
        case Metrics():
            return f"step {event.step}: " + ", ".join(f"{name!r} {value:.6g}" for name, value in event.values.items())
        case NetSample():
            return f"step {event.step}: took {event.seconds * 1e3:.3f} ms"
        case OperatorSample():
            costliest = sorted(event.profile.operators, key=lambda operator: -operator.seconds)[:3]
            parts = (f"{operator.name!r} {operator.phase} {operator.seconds * 1e3:.3f} ms" for operator in costliest)
            return f"step {event.step}: costliest operators: {', '.join(parts)}"
        case BestLoss():
            return f"step {event.step}: new best {event.metric!r} {event.value:.6g}"
        case _:
            return repr(event)
