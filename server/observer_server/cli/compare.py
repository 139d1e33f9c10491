"""`observer compare`."""

from typing import Annotated

import typer

from observer_server.cli.options import Dir, Url
from observer_server.cli.reading import AsJson, By, Everything, RollUp, checked_id, print_json, reading
from observer_server.errors import InvalidError


def compare(
    a: Annotated[str, typer.Argument(metavar="A", callback=checked_id, help="The run to compare against.")],
    b: Annotated[
        str | None, typer.Argument(metavar="B", callback=checked_id, help="Default: A, to compare two of its markers.")
    ] = None,
    a_marker: Annotated[int | None, typer.Option(help="Only A's samples under this marker.")] = None,
    b_marker: Annotated[int | None, typer.Option(help="Only B's samples under this marker.")] = None,
    by: RollUp = By.operator,
    everything: Everything = False,
    as_json: AsJson = False,
    url: Url = None,
    dir: Dir = None,
) -> None:
    """Tell how two runs, or two markers of one, differ in config and time."""
    if b is None and None in (a_marker, b_marker):
        raise InvalidError("name a second run, or two markers with --a-marker and --b-marker")
    with reading(url, dir) as client:
        comparison = client.compare(a, b, a_marker=a_marker, b_marker=b_marker, by=by.value)
        if as_json:
            print_json(comparison)
            return
        from observer_server.cli.views.comparison import comparison_view
        from observer_server.cli.views.screen import Screen

        comparison_view(Screen(everything=everything), comparison).print()


def register(app: typer.Typer) -> None:
    app.command()(compare)
