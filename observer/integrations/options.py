"""The options that every integration takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypedDict

from observer.best import Objective
from observer.guard import warn
from observer.home import PathArgument
from observer.limits import check_name
from observer.options import check_option
from observer.pruning import Pruning
from observer.reporters import Reporter
from observer.sampling import Sampling


class RunOptions(TypedDict, total=False):
    """What an integration passes on to `Run`. None stands for the default."""

    name: str | None
    id: str | None
    group: str | None
    config: object
    marker: int | None
    sampling: Sampling | None
    objective: Objective | str | None
    pruning: Pruning | None
    reporters: Iterable[Reporter] | None
    url: str | None
    token: str | None
    dir: PathArgument | None
    quiet: bool | None


def check_options(project: str, options: RunOptions) -> None:
    """The run opens when training begins, which may be long after a mistake was typed."""
    check_name(project, "project")
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(RunOptions.__annotations__)}")
    for name, value in given_options(options).items():
        # Checking an iterator of reporters would exhaust it. `Run` checks it later.
        if not (name == "reporters" and isinstance(value, Iterator)):
            check_option(name, value)


def given_options(options: RunOptions) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def choose_objective(given: Objective | str | None, known: Sequence[Objective]) -> Objective | str | None:
    """`known` holds the trainer's metrics with their directions, the default first."""
    if given is None:
        return known[0] if known else None
    if isinstance(given, str):
        return next((each for each in known if each.metric == given), given)
    if given.mode == "min" and Objective(given.metric, "max") in known:
        warn(f"{given.metric!r} is better when higher, but the objective minimises it: give it mode='max'")
    return given
