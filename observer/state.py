"""What a checkpoint keeps of a run."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from observer.best import BestState, Mode, Objective
from observer.journal.records import Predecessor, Step
from observer.limits import check_integer


class RunState(msgspec.Struct, frozen=True):
    id: str
    step: Step
    metric: str = "loss"
    mode: Mode = "min"
    objective: BestState = msgspec.field(default_factory=BestState)
    writer: Predecessor | None = None
    """The journal that saved it, and when."""

    def best_for(self, objective: Objective) -> BestState | None:
        """A best value says nothing about another objective."""
        return self.objective if (self.metric, self.mode) == (objective.metric, objective.mode) else None


def parse_state(state: Any) -> RunState:
    # A checkpoint library may restore the step as an array or a float.
    if isinstance(state, Mapping) and "step" in state:
        with contextlib.suppress(TypeError, ValueError):
            state = {**state, "step": check_integer(state["step"], "step")}
    try:
        return msgspec.convert(state, RunState)
    except msgspec.ValidationError as error:
        raise ValueError(f"state must come from Run.state_dict(): {error}") from None
