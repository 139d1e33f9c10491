"""`Run`: what a training loop holds."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, get_args

import msgspec

from observer import attempts, home, lifecycle, workers
from observer.best import Best, Objective
from observer.config import RunConfig
from observer.identity import resolve_identity
from observer.journal.clocks import JournalClock
from observer.journal.liveness import pid_space
from observer.journal.records import DEFAULT_PROJECT, EndStatus, Header
from observer.journal.segments import journals_root, new_journal_id
from observer.limits import check_integer, check_name
from observer.options import check_option
from observer.pruning import Pruning
from observer.redaction.names import redact_name
from observer.sampling import Sampling
from observer.session import Session
from observer.spans import OperatorSpan, PauseSpan
from observer.state import RunState, parse_state
from observer.stepping import Step
from observer.steps import Steps
from observer.timeline import EXCLUDED, INPUT
from observer.timers import Timer

if TYPE_CHECKING:
    from observer.reporters import Reporter


class Run:
    """One training run, as seen from one process. docs/python-api.md is the reference.

    Set-up calls raise on wrong arguments. Recording calls never raise, and wait only for the journal's file.
    """

    def __init__(
        self,
        project: str = DEFAULT_PROJECT,
        *,
        name: str | None = None,
        id: str | None = None,
        group: str | None = None,
        config: object = None,
        marker: int = 0,
        sampling: Sampling | None = None,
        objective: Objective | str | None = None,
        pruning: Pruning | None = None,
        state: Mapping[str, Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        reporters: "Iterable[Reporter]" = (),
        url: str | None = None,
        token: str | None = None,
        dir: home.PathArgument | None = None,
        quiet: bool = False,
    ) -> None:
        # Everything is checked before anything is written, so a refused call leaves no run behind.
        # These two are redacted at once: they are compared with other journals' headers, and kept in the id's mark.
        project = redact_name(check_name(project, "project"))
        name = None if name is None else redact_name(check_option("name", name))
        group = check_option("group", group)
        checked_objective = check_option("objective", objective)
        check_option("sampling", sampling)
        check_option("pruning", pruning)
        check_option("token", token)
        check_option("config", config)
        marker = check_option("marker", marker)
        saved = None if state is None else parse_state(state)
        checked_reporters = check_option("reporters", reporters)
        data_dir = home.data_dir(dir)
        recording = not _disabled() and not workers.is_importing_parent_module()
        url = home.resolve_url(url)
        transport = None
        if url and recording:
            from observer.transport import Transport

            transport = Transport(url, token, data_dir)
        identity = resolve_identity(saved.id if saved and id is None else id, project, name, rank, world_size)
        if pruning is not None and (group is None or identity.world_size > 1):
            raise ValueError("pruning compares single-rank runs within a group: give `group`, and use one rank")

        clock = JournalClock()
        predecessors = attempts.find_predecessors(data_dir, identity.id, identity.rank) if recording else []
        header = Header(
            run=identity.id,
            journal=new_journal_id(),
            project=project,
            name=name,
            group=group,
            rank=identity.rank,
            world_size=identity.world_size,
            started=clock.read_time(),
            objective=checked_objective,
            pruning=pruning,
            destination=transport.url if transport else None,
            host=home.host_name(),
            pid=os.getpid(),
            pid_space=pid_space(),
            clock=attempts.create_clock_reference(data_dir, clock) if recording else None,
            predecessors=predecessors,
        )
        directory = os.path.join(journals_root(data_dir), header.journal) if recording else None
        self._bind(Session(header, directory, sampling, quiet=quiet))
        self.marker = marker
        self.config = config
        if saved is not None:
            self._load(saved)
        self._session.start(transport, checked_reporters)
        if recording:
            self._session.lifetime.start(self, sys._getframe(1))
        elif not _disabled():
            self._session.metrics.closed_because = "a run at the top level of a module belongs to the parent process"

    def _bind(self, session: Session) -> None:
        self._session = session
        self._stepper = session.stepper

    @property
    def id(self) -> str:
        return self._session.header.run

    @property
    def project(self) -> str:
        return self._session.header.project

    @property
    def rank(self) -> int:
        return self._session.header.rank

    @property
    def world_size(self) -> int:
        return self._session.header.world_size

    @property
    def objective(self) -> Objective:
        return self._session.metrics.tracker.objective

    def step(self, items: float | None = None) -> AbstractContextManager[Step, None]:
        """The context of one iteration, over so many examples or tokens."""
        if sys.exception() is not None:
            self._session.lifetime.ignore_handled_exception()
        stepper = self._stepper
        stepper.next_items = items
        return stepper

    def steps[T](self, iterable: Iterable[T], items: float | Callable[[T], float] | None = None) -> Steps[T]:
        """Open a step for each item, and time the wait for each apart from the step."""
        self._session.lifetime.ignore_handled_exception()
        return Steps(self, self._stepper, iterable, items)

    def expect_step(self) -> None:
        """For loops that call back: the wait for the next step's data starts now. Calling it again starts over."""
        self._stepper.start_input_wait()

    @property
    def open_step(self) -> Step | None:
        return self._stepper.current

    def input(self) -> AbstractContextManager[None]:
        """Mark the wait for data, in loops that fetch inside the step."""
        return PauseSpan(self._stepper, self._session.guard, INPUT)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers as they are now. Nested dicts flatten with `/`. Tensors need no `.item()`."""
        self._session.metrics.log(values, step)

    def log_distribution(self, name: str, values: Any, step: int | None = None) -> None:
        """Record the distribution of an array's or a tensor's values."""
        with self._session.guard:
            from observer.distributions import log_distribution

            log_distribution(self._session, name, values, step)

    def log_slices(self, features: Any, gradients: Any, hessians: Any = None, step: int | None = None) -> None:
        """Record named per-example features with each example's loss or residual, to find where the model errs."""
        with self._session.guard:
            from observer.slices import log_slices

            log_slices(self._session, features, gradients, hessians, step)

    def operator(self, name: str, type: str = "custom", phase: str | None = None) -> AbstractContextManager[None]:
        """Time one operator by hand. It does nothing outside operator steps."""
        return OperatorSpan(self._stepper, self._session.guard, name, type, phase)

    def timer(self, name: str, exclude: bool = False) -> AbstractContextManager[None]:
        """Always time this block. With `exclude`, it is kept out of the enclosing step's figures."""
        exclusion = PauseSpan(self._stepper, self._session.guard, EXCLUDED) if exclude else None
        return Timer(self._session.timers, name, exclusion)

    def watch(self, model: Any, optimizer: Any = None, *, name: str | None = None, scaler: Any = None) -> None:
        """Time a PyTorch model's modules and phases on operator steps. On other steps it is untouched."""
        from observer.pytorch import watch

        watch(self._session, model, optimizer, name=name, scaler=scaler)

    def capture(self) -> None:
        """Run the next step under `torch.profiler`, and record its ATen operators and kernels."""
        with self._session.guard:
            self._session.control.capture()

    @property
    def best(self) -> Best | None:
        return self._session.metrics.settled_tracker().best

    @property
    def improved(self) -> bool:
        """True from a new best until the next step opens or a worse value comes."""
        return self._session.metrics.improved

    @property
    def should_stop(self) -> bool:
        """True once patience has run out, or the server has pruned the run."""
        return self._session.metrics.settled_tracker().out_of_patience or self.pruned

    @property
    def pruned(self) -> bool:
        """True once the server has pruned the run. Unlike `should_stop`, it never waits for a device."""
        return self._session.control.pruned

    @property
    def sampling(self) -> Sampling | None:
        return self._stepper.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling | None) -> None:
        self._stepper.set_sampling(check_option("sampling", sampling))

    @property
    def marker(self) -> int:
        return self._session.samples.marker

    @marker.setter
    def marker(self, marker: int) -> None:
        self._session.samples.marker = check_option("marker", marker)

    @property
    def config(self) -> RunConfig:
        return self._session.config

    @config.setter
    def config(self, config: object) -> None:
        self._session.config.replace(config)

    def resume(self, step: int) -> None:
        """Make `step` the next step, and hide what this run recorded earlier at or after it."""
        step = check_integer(step, "step")
        self._session.resume(step, None)
        if step == 0:
            self._session.pulse.declare_role("new_training")

    def state_dict(self) -> dict[str, Any]:
        """The id, the next step, the best value, the patience used and when it was saved, as plain JSON types."""
        session, objective = self._session, self.objective
        best = session.metrics.settled_tracker().state()
        # A resume from this state would hide an open window whole, with the calls before the checkpoint.
        session.close_windows()
        writer = session.attempt.describe(session.journal.clock.read_time())
        state = RunState(self.id, session.metrics.next_step, objective.metric, objective.mode, best, writer)
        plain: dict[str, Any] = msgspec.to_builtins(state)
        return plain

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, under this run's id."""
        self._load(parse_state(state))

    def _load(self, state: RunState) -> None:
        self._session.resume(state.step, state.best_for(self.objective), state.writer if state.id == self.id else None)

    def flush(self, timeout: float = 30) -> bool:
        """Wait up to `timeout` seconds. True when all is delivered, or with no URL, journalled."""
        return self._session.flush(_check_timeout(timeout))

    def close(self, timeout: float = 5, *, status: EndStatus | None = None) -> bool:
        """End the run, and deliver for up to `timeout` seconds. What is left waits in the journal.

        Without `status`, an exception that is being raised or handled ends the run as it would end a `with` block.
        """
        if status is not None and status not in get_args(EndStatus):
            raise ValueError(f"status must be one of {', '.join(get_args(EndStatus))}; got {status!r}")
        outcome = self._session.lifetime.get_outcome_at_close() if status is None else (status, None)
        return self._session.close(_check_timeout(timeout), *outcome)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._session.guard:
            self._session.close(lifecycle.EXIT_TIMEOUT_S, *lifecycle.outcome(error))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[[bytes], "Run"], tuple[bytes]]:
        # Datasets and modules that hold a run get pickled into workers and checkpoints. The copy records nothing.
        return _inert_run, (msgspec.msgpack.encode(self._session.header),)

    def __repr__(self) -> str:
        return f"Run(project={self.project!r}, id={self.id!r})"


def _inert_run(header: bytes) -> Run:
    run = Run.__new__(Run)
    run._bind(Session(msgspec.msgpack.decode(header, type=Header), None, None, quiet=True))
    run._session.metrics.closed_because = f"this is a pickled copy of run {run.id}"
    return run


def _disabled() -> bool:
    return os.environ.get("OBSERVER_DISABLED", "").strip().lower() not in ("", "0", "false", "no", "off")


def _check_timeout(timeout: float) -> float:
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, got {timeout!r}")
    return timeout
