"""The typed way to read a server, or the data directory, from Python."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import msgspec

from observer import home, paging
from observer.backlog_retry import retry_during_backlog
from observer.best import Mode
from observer.commands import Capture, SetSampling
from observer.directory import DirectoryTransport
from observer.journal.courier import Piece, Receipt
from observer.journal.sender import post_piece
from observer.limits import check_id, check_integer
from observer.results.captures import Captures
from observer.results.compare import Comparison
from observer.results.distributions import DistributionHistory, Distributions
from observer.results.findings import Finding
from observer.results.gradients import Gradients
from observer.results.holdings import Holdings
from observer.results.ranks import RankInfo, SystemSeries
from observer.results.runs import Leader, Leaderboard, ProjectInfo, RunInfo, RunPage, Status
from observer.results.series import BestEvents, MetricSummary, Series
from observer.results.slices import Slices
from observer.results.timing import Net, Operators, RollUp, TimerInfo
from observer.results.trace import OperatorStep
from observer.results.wire import MSGPACK, Items, unpack
from observer.sampling import Sampling
from observer.transport import ObserverError, Transport

if TYPE_CHECKING:
    import pandas


_PAGE_SIZE = 1000
_TRACE_PAGE_SAMPLES = 100
_HANDOVER_S = 10.0
_POLL_S = 0.1


class StepFilter(TypedDict, total=False):
    """Both steps are included. `superseded` adds what a resume hid."""

    rank: int | None
    from_step: int | None
    to_step: int | None
    superseded: bool


class SampleFilter(StepFilter, total=False):
    marker: int | None


class Client:
    """Without a URL or a `dir` it uses `OBSERVER_URL`, else the data directory, whether or not a server runs there.

    Filters that are None are left out. A failed request raises `ObserverError`.
    """

    _timeout_s = 60.0

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        dir: home.PathArgument | None = None,
        timeout: float = 60.0,
    ) -> None:
        data_dir, self._timeout_s = home.data_dir(dir), timeout
        # A directory that is named must not give way to the environment, or `delete` would reach the wrong store.
        if url := home.resolve_url(url, use_environment=bool(token or not dir)):
            self._transport = Transport(url, token, data_dir, timeout)
        elif token:
            raise ValueError("a token needs a url or OBSERVER_URL; the data directory is read without one")
        else:
            self._transport = DirectoryTransport(data_dir, timeout, must_exist=bool(dir))

    def projects(self) -> list[ProjectInfo]:
        return self.get("/projects", Items[ProjectInfo]).items

    def runs(
        self,
        project: str | None = None,
        *,
        group: str | None = None,
        status: Status | None = None,
        sort: str | None = None,
        limit: int | None = None,
        search: str | None = None,
        config: bool = True,
    ) -> list[RunInfo]:
        """`config=False` leaves each run's config empty, which is quicker."""
        where = {"project": project, "group": group, "status": status, "search": search}
        return list(self._paged_runs(limit, sort=sort, config=config, **where))

    def runs_frame(self, project: str | None = None, **options: Any) -> "pandas.DataFrame":
        """What `runs` finds, indexed by id, with a column for each config key."""
        from observer.frames import runs_frame

        return runs_frame(self.runs(project, **options))

    def run(self, id: str) -> RunInfo:
        return self._get_of(id, "", RunInfo)

    def metrics(self, id: str, *, rank: int | None = None) -> list[MetricSummary]:
        return self._get_of(id, "/metrics", Items[MetricSummary], rank=rank).items

    def series_names(self, id: str, *, rank: int = 0) -> list[str]:
        """Every metric that the rank has logged, also if a resume hid all of its points."""
        return self._get_of(id, "/series/names", Items[str], rank=rank).items

    def series(
        self,
        id: str,
        name: str,
        *,
        rank: int | None = None,
        from_step: int | None = None,
        to_step: int | None = None,
        max_points: int | None = None,
        superseded: bool = False,
        x: str | None = None,
    ) -> Series:
        where = {"rank": rank, "from_step": from_step, "to_step": to_step}
        return self._get_of(
            id, "/series", Series, name=name, max_points=max_points, superseded=superseded, x=x, **where
        )

    def pages(
        self, id: str, names: str | Iterable[str] | None = None, **where: Unpack[StepFilter]
    ) -> Iterator[paging.Page]:
        """Every point of these metrics, or of all, on every rank, in pieces of bounded size."""
        _checked(where, StepFilter)
        wanted = None if names is None else [names] if isinstance(names, str) else list(names)
        window = where.get("from_step"), where.get("to_step"), where.get("superseded", False)
        found = paging.logged_series(self, id, wanted, where.get("rank"), where.get("superseded", False))
        return paging.series_pages(self, id, found, *window)

    def series_frame(
        self, id: str, names: str | Iterable[str] | None = None, **where: Unpack[StepFilter]
    ) -> "pandas.DataFrame":
        """What `pages` finds, a row for each point: name, rank, step, time and value."""
        from observer.frames import series_frame

        return series_frame(self.pages(id, names, **where))

    def net(
        self,
        id: str,
        *,
        rank: int | None = None,
        from_step: int | None = None,
        to_step: int | None = None,
        max_points: int | None = None,
        marker: int | None = None,
        superseded: bool = False,
    ) -> Net:
        where = {"rank": rank, "from_step": from_step, "to_step": to_step, "superseded": superseded}
        return self._get_of(id, "/net", Net, max_points=max_points, marker=marker, **where)

    def operators(
        self,
        id: str,
        *,
        rank: int | None = None,
        from_step: int | None = None,
        to_step: int | None = None,
        marker: int | None = None,
        by: RollUp = "operator",
        superseded: bool = False,
    ) -> Operators:
        where = {"rank": rank, "from_step": from_step, "to_step": to_step, "superseded": superseded}
        return self._get_of(id, "/operators", Operators, marker=marker, by=by, **where)

    def trace(self, id: str, **where: Unpack[SampleFilter]) -> Iterator[OperatorStep]:
        """Each operator step of each rank, fetched as it is needed."""
        query = _checked(where, SampleFilter)
        world_size = self.run(id).world_size
        limit = max(1, _TRACE_PAGE_SAMPLES // (max(1, world_size) if where.get("rank") is None else 1))

        def read(first: int | None, last: int | None) -> paging.PackedTrace:
            page = query | {"from_step": first, "to_step": last, "limit": limit}
            return self._get_of(id, "/trace", paging.PackedTrace, **page)

        steps = paging.trace_steps(read, where.get("from_step"), where.get("to_step"), limit)
        return (self._decode(step, OperatorStep) for step in steps)

    def captures(self, id: str, *, limit: int | None = None, **where: Unpack[SampleFilter]) -> Captures:
        return self._get_of(id, "/captures", Captures, limit=limit, **_checked(where, SampleFilter))

    def best(self, id: str, *, max_points: int | None = None) -> BestEvents:
        return self._get_of(id, "/best", BestEvents, max_points=max_points)

    def timers(self, id: str, *, rank: int | None = None) -> list[TimerInfo]:
        return self._get_of(id, "/timers", Items[TimerInfo], rank=rank).items

    def findings(self, id: str) -> list[Finding]:
        return self._get_of(id, "/findings", Items[Finding]).items

    def ranks(self, id: str, **where: Unpack[SampleFilter]) -> list[RankInfo]:
        return self._get_of(id, "/ranks", Items[RankInfo], **_checked(where, SampleFilter)).items

    def system(
        self, id: str, name: str | None = None, *, max_points: int | None = None, **where: Unpack[StepFilter]
    ) -> list[SystemSeries]:
        query = _checked(where, StepFilter)
        return self._get_of(id, "/system", Items[SystemSeries], name=name, max_points=max_points, **query).items

    def distributions(self, id: str, name: str | None = None, **where: Unpack[SampleFilter]) -> Distributions:
        return self._get_of(id, "/distributions", Distributions, name=name, **_checked(where, SampleFilter))

    def distribution_history(
        self,
        id: str,
        name: str,
        *,
        max_points: int | None = None,
        bins: int | None = None,
        **where: Unpack[SampleFilter],
    ) -> DistributionHistory:
        query = _checked(where, SampleFilter) | {"name": name, "max_points": max_points, "bins": bins}
        return self._get_of(id, "/distributions/history", DistributionHistory, **query)

    def gradients(self, id: str, *, max_points: int | None = None, **where: Unpack[SampleFilter]) -> Gradients:
        return self._get_of(id, "/gradients", Gradients, max_points=max_points, **_checked(where, SampleFilter))

    def slices(self, id: str, *, max_windows: int | None = None, **where: Unpack[SampleFilter]) -> Slices:
        return self._get_of(id, "/slices", Slices, max_windows=max_windows, **_checked(where, SampleFilter))

    def holdings(self, id: str) -> Holdings:
        return self._get_of(id, "/holdings", Holdings)

    def compare(
        self,
        a: str,
        b: str | None = None,
        *,
        a_marker: int | None = None,
        b_marker: int | None = None,
        by: RollUp = "operator",
    ) -> Comparison:
        """Run `b` against run `a`. Without `b`, two markers of `a`."""
        return self.get("/compare", Comparison, a=a, b=b, a_marker=a_marker, b_marker=b_marker, by=by)

    def leaderboard(
        self,
        project: str | None = None,
        *,
        group: str | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        k: int = 10,
    ) -> list[Leader]:
        return self.get("/leaderboard", Leaderboard, project=project, group=group, metric=metric, mode=mode, k=k).items

    def set_sampling(self, id: str, sampling: Sampling | None, *, step: int | None = None) -> SetSampling:
        """Tell a live run how to sample from `step` on, or from its next step. None means automatic."""
        return self._send(id, SetSampling(sampling=sampling), step)

    def capture(self, id: str, *, step: int | None = None) -> Capture:
        """Tell a live run to take one step under `torch.profiler`. The result comes to `captures`."""
        return self._send(id, Capture(), step)

    def delete(self, id: str) -> None:
        self._request("DELETE", f"/runs/{check_id(id)}")

    def ingest(self, piece: Piece) -> Receipt:
        """Send bytes of a journal, as docs/journal-format.md describes."""
        return post_piece(self._transport, piece)

    def get[T](self, path: str, result: type[T], /, **query: Any) -> T:
        """Any GET under /api/v1, decoded into a type from `observer.results`."""
        return self._decode(self._request("GET", path, query=_convert_steps(query), accept=MSGPACK), result)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, method: str, path: str, **options: Any) -> bytes:
        return retry_during_backlog(lambda: self._transport.request(method, path, **options), self._timeout_s)

    def _get_of[T](self, id: str, path: str, result: type[T], /, **query: Any) -> T:
        return self.get(f"/runs/{check_id(id)}{path}", result, **query)

    def _send[C: (SetSampling, Capture)](self, id: str, command: C, step: int | None) -> C:
        body = msgspec.structs.replace(command, step=None if step is None else check_integer(step, "step"))
        answer = self._request("POST", f"/runs/{check_id(id)}/commands", body=body, accept=MSGPACK)
        if isinstance(self._transport, DirectoryTransport):
            # A command rides on the answer to the run's next records, which our own server must stay to give.
            seen, deadline = self.run(id).last_seen, time.monotonic() + _HANDOVER_S
            while (run := self.run(id)).status == "running" and run.last_seen == seen and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        return self._decode(answer, type(command))

    def _decode[T](self, data: bytes | msgspec.Raw, result: type[T]) -> T:
        try:
            return unpack(data, result)
        except msgspec.DecodeError as error:
            raise ObserverError(f"{self._transport.url} did not answer like an Observer server: {error}") from error

    def _paged_runs(self, limit: int | None, **query: Any) -> Iterator[RunInfo]:
        cursor = None
        while limit is None or limit > 0:
            page = self.get("/runs", RunPage, limit=min(limit or _PAGE_SIZE, _PAGE_SIZE), cursor=cursor, **query)
            if cursor is None:
                for warning in page.warnings:
                    logging.getLogger("observer").warning("the list of runs is incomplete: %s", warning)
            yield from page.items
            if page.next is None:
                return
            cursor, limit = page.next, None if limit is None else limit - len(page.items)


def _convert_steps(query: dict[str, Any]) -> dict[str, Any]:
    """Return `query` with its step bounds as `int`: in a URL, a tensor or a fraction would be written as its repr."""
    bounds = {name: query.get(name) for name in ("from_step", "to_step")}
    return query | {
        name: check_integer(step, name) for name, step in bounds.items() if not isinstance(step, str | None)
    }


def _checked(given: StepFilter, allowed: type) -> dict[str, Any]:
    """The server ignores a parameter that it does not know, so a misspelt filter would quietly widen the answer."""
    if unknown := given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"there is no filter {min(unknown)!r}; there are {', '.join(allowed.__annotations__)}")
    return dict(given)
