"""Reads this process's rank from its launcher, and names the launch alike on all ranks with no communication."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from observer import home
from observer.journal.records import Header
from observer.journal.segments import read_header

if TYPE_CHECKING:
    import psutil


class _LauncherVariables(NamedTuple):
    rank: str
    world_size: str
    required: str | None = None

    def applies(self, env: Mapping[str, str]) -> bool:
        """WORLD_SIZE wins: under `mpirun`, another value says that the MPI tasks are not the job's ranks."""
        world_size = _read_integer(env, "WORLD_SIZE")
        agrees = world_size is None or world_size == _read_integer(env, self.world_size)
        return agrees and (self.required is None or self.required in env)


_LAUNCHERS = (
    _LauncherVariables("RANK", "WORLD_SIZE"),
    _LauncherVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _LauncherVariables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    # MPICH and Intel MPI. `srun` sets PMI_RANK too, for tasks that need not be one job.
    _LauncherVariables("PMI_RANK", "PMI_SIZE", required="MPI_LOCALNRANKS"),
)
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_UUID = r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
# From here up, Slurm's step ids stand for the batch script, an interactive shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_RANK_VARIABLES = (*(variables.rank for variables in _LAUNCHERS), "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def read_rank(env: Mapping[str, str]) -> int | None:
    """This process's rank as its launcher gives it. None if it is one of several ranks, and nothing tells which."""
    for variables in _LAUNCHERS:
        if (rank := _read_integer(env, variables.rank)) is not None and variables.applies(env):
            return rank
    if _read_integer(env, "WORLD_SIZE") in (None, 1):
        return 0
    if process_group := read_process_group():
        return process_group[0]
    node_rank, local_rank = (_read_integer(env, name) for name in ("NODE_RANK", "LOCAL_RANK"))
    # The tasks of an `srun` need not be one job, unless WORLD_SIZE says that they are.
    if node_rank is None and env.get("SLURM_STEP_NUM_TASKS") == env["WORLD_SIZE"].strip():
        return _read_integer(env, "SLURM_PROCID")
    if not node_rank:
        return local_rank or 0
    local_size = _read_local_size(env)
    return None if local_size is None else node_rank * local_size + (local_rank or 0)


def read_process_group() -> tuple[int, int] | None:
    """This process's rank and the world size in `torch.distributed`, if that is initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return int(distributed.get_rank()), int(distributed.get_world_size())


def read_world_size(env: Mapping[str, str]) -> int | None:
    sizes = (_read_integer(env, variables.world_size) for variables in _LAUNCHERS if variables.applies(env))
    return next((size for size in sizes if size is not None), None)


def is_self_launched(env: Mapping[str, str]) -> bool:
    """Whether rank 0 starts the other ranks of its node as its own children, as Lightning's launcher does."""
    has_rank = any(variables.rank in env and variables.applies(env) for variables in _LAUNCHERS)
    return not has_rank and env.get("NODE_RANK") == "0" and "LOCAL_RANK" in env


def launch_key(env: Mapping[str, str], world_size: int, launcher: Callable[[], str | None]) -> list[str] | None:
    """None where this launch cannot be told from another. `launcher` names the process that started the ranks."""
    rendezvous = env.get("TORCHELASTIC_RUN_ID", "")
    # Any other rendezvous id is "none" or typed by hand, and the next launch may well have it too.
    if re.fullmatch(_UUID, rendezvous):
        return ["torchrun", rendezvous]
    one_node = _read_local_size(env) == world_size
    # A random key for each mpirun, which may itself start many single-node launchers.
    if (mpi_key := env.get("OMPI_MCA_orte_precondition_transports")) and not one_node:
        return ["mpirun", mpi_key, rendezvous, *_meeting_point(env)]
    step = _slurm_step(env)
    # One Slurm step may hold many single-node torchruns, side by side or in turn.
    if step and not (one_node and rendezvous) and not is_self_launched(env):
        return ["slurm", *step, rendezvous, *_meeting_point(env)]
    if (one_node or is_self_launched(env)) and (process := launcher()):
        # A notebook launches many times, and torchrun's log directory is new each time but outlasts a restart.
        log_directory = env.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
        return ["launcher", home.host_name(), process, *step, log_directory, *_meeting_point(env)]
    return None


def launcher_process() -> str | None:
    """The pid and start time of the process that started the ranks."""
    with _suppress_process_errors():
        if process := _find_launcher():
            return f"{process.pid}@{process.create_time()}"
    return None


def find_launcher_runs() -> list[Header]:
    """The runs that a self-launching rank 0 opened before it knew of other ranks and still has open, oldest first."""
    with _suppress_process_errors():
        if (process := _find_launcher()) and process.pid != os.getpid():
            directories = {os.path.dirname(file.path) for file in process.open_files() if file.path.endswith(".seg")}
            headers = (header for header in map(read_header, directories) if header and header.pid == process.pid)
            return sorted((header for header in headers if header.world_size == 1), key=lambda header: header.started)
    return []


def _find_launcher() -> "psutil.Process | None":
    """The nearest ancestor that is not itself this rank, as a wrapper script is."""
    import psutil

    own_values = [os.environ.get(name) for name in _RANK_VARIABLES]
    # psutil reads the environment that a process started with, so a self-launching rank 0 finds itself.
    is_own_launcher = is_self_launched(os.environ) and os.environ["LOCAL_RANK"] == "0"
    process = psutil.Process() if is_own_launcher else psutil.Process().parent()
    while process is not None and [process.environ().get(name) for name in _RANK_VARIABLES] == own_values:
        process = process.parent()
    return process


def _suppress_process_errors() -> AbstractContextManager[None]:
    import psutil

    return contextlib.suppress(psutil.Error, OSError, ValueError)


def _read_local_size(env: Mapping[str, str]) -> int | None:
    sizes = (_read_integer(env, name) for name in _LOCAL_SIZE_VARIABLES)
    return next((size for size in sizes if size is not None), None)


def _read_integer(env: Mapping[str, str], variable: str) -> int | None:
    text = env.get(variable, "").strip()
    try:
        # Some launchers say -1 for "not distributed".
        return None if text in ("", "-1") else int(text)
    except ValueError:
        raise ValueError(f"{variable} must be an integer, got {text!r}") from None


def _slurm_step(env: Mapping[str, str]) -> list[str]:
    job, step = env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID", "")
    # Under `srun --pty` the step is a shell, from which anything may be launched.
    if not job or not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in env:
        return []
    return [env.get("SLURM_CLUSTER_NAME", ""), job, step]


def _meeting_point(env: Mapping[str, str]) -> list[str]:
    """Tells apart jobs that share a step or a parent. An elastic job may meet elsewhere after each restart."""
    if env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        return []
    address = env.get("MASTER_ADDR", "")
    return [home.host_name() if address in ("localhost", "127.0.0.1", "::1") else address, env.get("MASTER_PORT", "")]
