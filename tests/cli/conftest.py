import contextlib
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import threading
import time

import pytest

from tests.support.servers import wait_for

OBSERVER = [sys.executable, "-m", "observer_server"]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("COLUMNS", "LINES", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def out(command):
    """What a command that must succeed prints."""

    def run(*arguments):
        outcome = command(*arguments)
        assert (outcome.code, outcome.err) == (0, "")
        return outcome.out

    return run


@pytest.fixture
def as_json(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return lambda *arguments: json.loads(out(*arguments, "--json"), parse_constant=refuse)


@pytest.fixture
def refused(command):
    """The one line of a command that must fail. Wrong usage has `code` 2."""

    def run(*arguments, code=1):
        outcome = command(*arguments)
        assert (outcome.code, outcome.out, outcome.err.count("\n")) == (code, "", 1)
        return outcome.err

    return run


@pytest.fixture
def process():
    """Starts `observer` as a process of its own."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
            started = stack.enter_context(subprocess.Popen([*OBSERVER, *map(str, arguments)], **options))
            stack.callback(started.kill)
            return started

        yield start


class Terminal:
    def __init__(self, process, arguments):
        self.keyboard, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        self.settings = termios.tcgetattr(self.device)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = process(*arguments, env={**os.environ, "TERM": "xterm"}, **streams)
        self.seen = b""

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.seen += os.read(self.keyboard, 1 << 16)
        return self.seen

    def wait_for(self, words):
        wait_for(lambda: words.encode() in self.read())

    def finish(self):
        wait_for(lambda: self.read() and self.process.poll() is not None)
        return self.read()


@pytest.fixture
def terminal(process):
    """Starts `observer` on a pseudo-terminal."""
    opened = []

    def start(*arguments):
        opened.append(Terminal(process, arguments))
        return opened[-1]

    yield start
    for one in opened:
        os.close(one.keyboard)
        os.close(one.device)


@pytest.fixture
def training(recorded):
    """Opens a run that keeps stepping on a thread until the test ends."""
    stop, threads = threading.Event(), []

    def start(work=lambda: None, **options):
        run, _ = recorded(**options)

        def loop():
            while not stop.is_set():
                with run.step():
                    work()
                    run.log({"loss": 1.0})
                time.sleep(0.02)

        assert run.flush(60)
        threads.append(threading.Thread(target=loop))
        threads[-1].start()
        return run

    yield start
    stop.set()
    for thread in threads:
        thread.join()
