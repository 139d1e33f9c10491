"""`observer sampling` and `observer capture`, which act on a live run."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from observer.sampling import Sampling
from observer_server.cli.options import Dir, Url
from observer_server.cli.reading import AsJson, Everything, RunId, print_json, reading
from observer_server.errors import InvalidError, NotFoundError, ServiceError

if TYPE_CHECKING:
    from observer import Client
    from observer.results.captures import CapturedStep

_POLL_S = 0.2

AtStep = Annotated[int | None, typer.Option("--step", min=-(2**63), max=2**63 - 1, help="Default: the next step.")]
Wait = Annotated[float, typer.Option("--wait", min=0, help="Seconds to wait for the run. 0 only sends the command.")]


def sampling(
    id: RunId,
    rate: Annotated[
        str | None,
        typer.Argument(metavar="RATE", help="N for odds of 1 in N, auto, or off. Without it, nothing changes."),
    ] = None,
    operator_ratio: Annotated[
        int | None, typer.Option(min=0, help="Time operators in 1 in so many samples. Default: never.")
    ] = None,
    followup_rate: Annotated[int | None, typer.Option(min=0, help="The odds of follow-ups. Default: RATE.")] = None,
    followup_count: Annotated[int | None, typer.Option(min=0, help="Follow-ups after each sample. Default: 0.")] = None,
    step: AtStep = None,
    wait: Wait = 15.0,
    as_json: AsJson = False,
    url: Url = None,
    dir: Dir = None,
) -> None:
    """Print or change how a live run samples its steps."""
    from observer_server.cli.views.wording import sampling_words

    options = {"operator_ratio": operator_ratio, "followup_rate": followup_rate, "followup_count": followup_count}
    wanted = _parse_sampling(rate, {name: value for name, value in options.items() if value is not None})
    with reading(url, dir) as client:
        if rate is None:
            wanted, applied = client.run(id).sampling, True
        else:
            _check_alive(client, id)
            client.set_sampling(id, wanted, step=step)
            applied = _wait_until(lambda: client.run(id).sampling == wanted, client, id, wait)
        if as_json:
            print_json({"sampling": wanted, "applied": applied})
        elif applied:
            typer.echo(f"Sampling of {id}: {sampling_words(wanted)}")
        else:
            typer.echo(f"Sent to {id}, which has not applied it yet: {sampling_words(wanted)}")


def capture(
    id: RunId,
    latest: Annotated[bool, typer.Option("--latest", help="Print the latest capture, and take no new one.")] = False,
    step: AtStep = None,
    wait: Wait = 60.0,
    everything: Everything = False,
    as_json: AsJson = False,
    url: Url = None,
    dir: Dir = None,
) -> None:
    """Run one step of a live run under torch.profiler, and print its kernels."""
    with reading(url, dir) as client:
        if not latest:
            captured = _take_capture(client, id, step, wait)
        elif not (captured := next(iter(client.captures(id, limit=1).items), None)):
            raise NotFoundError(f"run {id!r} has no capture")
        if as_json:
            print_json(captured)
        elif captured is None:
            typer.echo(f"Sent to {id}. Read the result with: observer capture {id} --latest")
        else:
            from observer_server.cli.views.capture import capture_view
            from observer_server.cli.views.screen import Screen

            capture_view(Screen(everything=everything), captured).print()


def _parse_sampling(rate: str | None, options: dict[str, Any]) -> Sampling | None:
    word = None if rate is None else rate.strip().lower()
    if word in (None, "auto", "off"):
        if options:
            raise InvalidError(f"--{min(options).replace('_', '-')} needs a number as RATE")
        return Sampling(0) if word == "off" else None
    if not word or not word.isdecimal():
        raise InvalidError(f"RATE must be a whole number, auto or off, got {rate!r}")
    try:
        return Sampling(int(word), **options)
    except ValueError as error:
        raise InvalidError(str(error).replace("init_rate", "RATE").replace("followup_", "--followup-")) from None


def _take_capture(client: "Client", id: str, step: int | None, wait_s: float) -> "CapturedStep | None":
    _check_alive(client, id)
    before = client.captures(id, limit=1, from_step=step).total
    client.capture(id, step=step)
    if not wait_s:
        return None
    if not _wait_until(lambda: client.captures(id, limit=1, from_step=step).total > before, client, id, wait_s):
        raise NotFoundError(
            f"no capture came from run {id!r} in {wait_s:g} s. It needs PyTorch and a new step; "
            f"look again with: observer capture {id} --latest"
        )
    return client.captures(id, limit=1, from_step=step).items[0]


def _check_alive(client: "Client", id: str) -> None:
    if client.run(id).status == "lost":
        raise ServiceError(f"run {id!r} is lost, so nothing would receive a command")


def _wait_until(done: Callable[[], bool], client: "Client", id: str, wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    while True:
        # Read first, so that a run that obeys and then ends is not taken for one that did not.
        status = client.run(id).status
        if done():
            return True
        if status != "running":
            raise ServiceError(f"run {id!r} ended ({status}) before it applied the command")
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)


def register(app: typer.Typer) -> None:
    app.command()(sampling)
    app.command()(capture)
