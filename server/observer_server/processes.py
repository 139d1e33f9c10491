"""`observer serve` as processes: their signals, and several workers on one socket."""

import gc
import logging
import multiprocessing
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from observer_server.errors import StartupError

if TYPE_CHECKING:
    from observer_server.serving import Listening
    from observer_server.settings import Settings

log = logging.getLogger(__name__)

_RESTART_PAUSE_S = 1.0
_REUSED_BLOCK_BYTES = 16 << 20


def prepare_process() -> None:
    """Set up logging, and make every request to stop an exception, so that the store closes cleanly."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # uvicorn takes these over while it runs, and raises the signal again once it has drained.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, _exit_once)
    # A closed terminal should give the store up as cleanly, unless the user has said `nohup`.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def run_to_the_end(ready: "Listening") -> None:
    # With a thousand connections, collections are frequent, and the imported modules need not be walked in each.
    gc.freeze()
    gc.set_threshold(20_000)
    # Once glibc has freed a block this large, it reuses smaller ones, and stops mapping fresh pages for every array.
    bytes(_REUSED_BLOCK_BYTES)
    ready.run()


def _exit_once(number: int, _frame: object) -> None:
    # A second one ends the process at once, which the store survives, rather than breaking into its closing.
    signal.signal(number, signal.SIG_DFL)
    sys.exit(0)


def supervise(settings: "Settings", listener: socket.socket) -> None:
    """Keep `settings.workers` replicas serving on `listener`, until this process is told to stop."""
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = []
    try:
        while True:
            while len(workers) < settings.workers:
                workers.append(context.Process(target=_work, args=(settings, listener), name="observer-worker"))
                workers[-1].start()
            wait([worker.sentinel for worker in workers])
            time.sleep(_RESTART_PAUSE_S)
            for worker in [worker for worker in workers if not worker.is_alive()]:
                log.warning("worker %s ended with code %s; starting another", worker.pid, worker.exitcode)
                workers.remove(worker)
    finally:
        started = [worker for worker in workers if worker.pid is not None]
        for worker in started:
            worker.terminate()
        for worker in started:
            worker.join()


def _work(settings: "Settings", listener: socket.socket) -> None:
    from observer_server.serving import listening

    prepare_process()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        with listening(settings, listener=listener) as ready:
            run_to_the_end(ready)
    except StartupError as error:
        sys.exit(f"observer: {error}")


def _stop_with_parent() -> None:
    """A worker left behind by a killed supervisor would keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)
