"""CPU, memory and GPU readings, taken every few seconds on a thread of their own."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from observer.guard import Guard
from observer.journal.writer import JournalWriter

if TYPE_CHECKING:
    from pathlib import Path

    from observer.gpus import Gpus

FIRST_READING_S = 1.0
INTERVAL_S = 5.0
_LONGEST_FORK_WAIT_S = 2.0

# A child forked in the middle of an import inherits that module's lock, held by a thread that it does not have.
# So a fork waits for whatever a reading is loading.
loading = threading.RLock()


def _release_after_fork() -> None:
    with contextlib.suppress(RuntimeError):
        loading.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: loading.acquire(timeout=_LONGEST_FORK_WAIT_S),
        after_in_parent=_release_after_fork,
        after_in_child=loading._at_fork_reinit,  # type: ignore[attr-defined]
    )


class SystemMonitor:
    """Not on the pulse's thread: NVML can hang on a failing GPU, and the heartbeats must go on."""

    def __init__(self, journal: JournalWriter, current_step: Callable[[], int], guard: Guard) -> None:
        self._journal, self._current_step, self._guard = journal, current_step, guard
        self._stopped = threading.Event()
        self._gpus: Gpus | None = None
        self._cgroups: list[Path] = []
        self._wall_s, self._cpu_s = time.monotonic(), time.process_time()

    def start(self) -> None:
        threading.Thread(target=self._loop, name="observer-system", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def read(self) -> dict[str, float]:
        """Call it from one thread. Rates are since the last call, and what cannot be read is left out."""
        wall_s, cpu_s = time.monotonic(), time.process_time()
        values = {"cpu_percent": 100 * (cpu_s - self._cpu_s) / max(wall_s - self._wall_s, 1e-3)}
        self._wall_s, self._cpu_s = wall_s, cpu_s
        first = self._gpus is None
        with loading:
            import psutil

            from observer import cgroups
            from observer.gpus import Gpus
        self._gpus = self._gpus or Gpus(loading)
        with contextlib.suppress(psutil.Error, OSError):
            values["memory_bytes"] = psutil.Process().memory_info().rss
            host_memory = psutil.virtual_memory()
            values["host_memory_percent"] = host_memory.percent
            if first:
                self._cgroups = cgroups.find_memory_cgroups()
            if usage := cgroups.read_memory_usage(self._cgroups, host_memory.total):
                values["job_memory_bytes"], values["job_memory_limit_bytes"] = usage
                values["job_memory_percent"] = 100 * usage.used_bytes / usage.limit_bytes
            # psutil measures from this thread's last call, so its first answer means nothing.
            host_cpu_percent = psutil.cpu_percent()
            if not first:
                values["host_cpu_percent"] = host_cpu_percent
        return values | self._gpus.read()

    def _loop(self) -> None:
        wait_s = FIRST_READING_S
        while not self._stopped.wait(wait_s):
            wait_s = INTERVAL_S
            with self._guard:
                values = self.read()
                with self._journal.lock:
                    step, now = self._current_step(), self._journal.clock.read_time()
                    self._journal.append_values("system", tuple(values), step, now, list(values.values()))
