"""The table of runs."""

from collections.abc import Sequence

from observer.results.flat_config import flat_config
from observer.results.runs import RunInfo
from observer_server.cli.views.screen import Cell, Column, Screen, Styled
from observer_server.cli.views.wording import STATUS_STYLES, ago, config_value, duration, number

_CONFIG_COLUMNS = 6
_CONFIG_TITLE_CHARS = 24


def runs_view(screen: Screen, runs: Sequence[RunInfo], sort: str, *, filtered: bool, more: bool) -> Screen:
    if not runs and filtered:
        screen.prose("No run matches.")
    elif not runs:
        screen.prose("No runs yet. Record one:")
        screen.blank()
        screen.prose('with observer.Run("my-project") as run:', lead="  ")
        screen.prose("for batch in run.steps(loader):", lead=" " * 6)
        screen.prose('run.log({"loss": train_on(batch)})', lead=" " * 10)
    else:
        columns = _columns(runs, sort)
        screen.table([column for column, _ in columns], zip(*(cells for _, cells in columns), strict=True), indent=0)
        if ":" in sort and all(run.sort_value is None for run in runs):
            screen.prose(Styled(f"None of these runs has a value of {sort.partition(':')[2]!r} to sort by.", "yellow"))
    if more:
        screen.prose(Styled(f"These are the first {len(runs):,}; --all lists every run.", "dim"))
    return screen


def _columns(runs: Sequence[RunInfo], sort: str) -> list[tuple[Column, Sequence[Cell]]]:
    objectives = {run.best.metric for run in runs if run.best}
    mixed = len(objectives) > 1
    best_title = f"best {min(objectives)}" if len(objectives) == 1 else "best"
    one_project = len({run.project for run in runs}) == 1
    return [
        (Column("id"), [Styled(run.id, "bold") for run in runs]),
        (Column("project", shrinks_to=16, spare=5 if one_project else 2), [run.project for run in runs]),
        (Column("name", shrinks_to=14), [run.name for run in runs]),
        (Column("group", shrinks_to=10, spare=6), [run.group for run in runs]),
        (Column("status"), [Styled(run.status, STATUS_STYLES.get(run.status, "")) for run in runs]),
        (Column("steps", right=True), [f"{run.steps:,}" for run in runs]),
        (Column(sort.removeprefix("-"), right=True, shrinks_to=14), [number(run.sort_value) for run in runs]),
        (Column(best_title, right=True, shrinks_to=14), [number(run.best.value) if run.best else None for run in runs]),
        (Column("of", shrinks_to=10, spare=1), [run.best.metric if run.best and mixed else "" for run in runs]),
        (Column("step time", right=True, spare=4), [duration(run.step_seconds) for run in runs]),
        (Column("started", right=True, spare=3), [ago(run.created) for run in runs]),
        *_config_columns(runs),
    ]


def _config_columns(runs: Sequence[RunInfo]) -> list[tuple[Column, Sequence[Cell]]]:
    """The settings that tell these runs apart: those with two values or more, the most widely set first."""
    configs = [dict(flat_config(run.config)) for run in runs]
    values: dict[str, list[object]] = {}
    for config in configs:
        for key, value in config.items():
            values.setdefault(key, []).append(value)
    varied = [key for key, found in values.items() if len(set(map(repr, found))) > 1]
    chosen = sorted(varied, key=lambda key: -len(values[key]))[:_CONFIG_COLUMNS]
    return [
        (
            Column(key, right=True, shrinks_to=min(max(len(key), 12), _CONFIG_TITLE_CHARS), spare=10 + place),
            [_setting(config[key]) if key in config else None for config in configs],
        )
        for place, key in enumerate(chosen)
    ]


def _setting(value: object) -> str | None:
    return number(value) if isinstance(value, float) else config_value(value)
