"""A run's status equals the real outcome of its code, for each way of ending that code."""

import json
import signal
import textwrap

import pytest

from tests.support.jobs import run_job, stored_steps
from tests.support.servers import wait_for

START_METHODS = ("fork", "spawn", "forkserver")
PRELUDE = """
import asyncio, atexit, concurrent.futures, contextlib, json, multiprocessing, threading
from sys import exit as imported_exit

# A stalled machine must not close an unreferenced run between two lines.
observer.lifecycle._UNREFERENCED_GRACE_S = 600

def open_run(run_id):
    run = observer.Run(id=run_id, quiet=True)
    run.log({"x": 0.5}, 1)
    return run

def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)

class Unprintable(Exception):
    def __str__(self):
        raise TypeError
"""

# The statement, and the exit code, status and error that it must give.
ENDINGS = {
    "return": ("pass", 0, "finished", None),
    "exception": ("raise ValueError('bad batch')", 1, "failed", "ValueError: bad batch"),
    "unprintable": ("raise Unprintable", 1, "failed", "Unprintable"),
    "ctrl-c": ("press_ctrl_c()", -signal.SIGINT, "interrupted", None),
    "exit-0": ("sys.exit(0)", 0, "finished", None),
    "exit-2": ("sys.exit(2)", 2, "failed", "SystemExit: 2"),
    "exit-empty-text": ("sys.exit('')", 1, "failed", "SystemExit: "),
    "imported-exit": ("imported_exit(3)", 3, "failed", "SystemExit: 3"),
    "builtin-exit": ("exit(4)", 4, "failed", "SystemExit: 4"),
    "raise-system-exit": ("raise SystemExit(5)", 5, "failed", "SystemExit: 5"),
    "caught-exit": ("with contextlib.suppress(SystemExit): sys.exit(2)", 0, "finished", None),
    "caught-exception": ("with contextlib.suppress(KeyError): {}[0]", 0, "finished", None),
}
# How the code holds its run, as lines around {ending}.
STYLES = {
    "with": "with open_run(run_id):\n    {ending}",
    "finally": "run = open_run(run_id)\ntry:\n    {ending}\nfinally:\n    run.close()",
    "unclosed": "run = open_run(run_id)\n{ending}",
    "unreferenced": "open_run(run_id)\n{ending}",
    "cycle": "cycle = [open_run(run_id)]\ncycle.append(cycle)\n{ending}",
    "atexit": "atexit.register(open_run(run_id).close)\n{ending}",
}


def render_body(style, ending):
    return STYLES[style].replace("{ending}", ENDINGS[ending][0])


def render_function(name, style, ending, keyword="def"):
    return f"{keyword} {name}(run_id):\n{textwrap.indent(render_body(style, ending), '    ')}\n"


def assert_outcomes(server, expected):
    """`expected` maps each run id to its status and error."""
    wait_for(lambda: {run.id for run in server.client.runs()} == expected.keys())
    assert {run.id: (run.status, run.error) for run in server.client.runs()} == expected
    assert [stored_steps(server, run_id) for run_id in expected] == [[1]] * len(expected)


@pytest.mark.parametrize("style", STYLES)
def test_main_process_status_matches_exit_code(sqlite_server, tmp_path, style):
    # The scopes take turns, so that each meets each kind of ending without starting every combination.
    scopes = [
        lambda ending: f"run_id = sys.argv[1]\n{render_body(style, ending)}",
        lambda ending: render_function("main", style, ending) + "sys.exit(main(sys.argv[1]))",
        lambda ending: render_function("main", style, ending, "async def") + "asyncio.run(main(sys.argv[1]))",
    ]
    for index, (ending, (_, exit_code, *_)) in enumerate(ENDINGS.items(), list(STYLES).index(style)):
        process = run_job(tmp_path, PRELUDE + scopes[index % len(scopes)](ending), ending)
        assert process.returncode == exit_code, process.stderr
    assert_outcomes(sqlite_server, {ending: (status, error) for ending, (*_, status, error) in ENDINGS.items()})


@pytest.mark.parametrize("start_method", START_METHODS)
def test_child_process_status_matches_exit_code(sqlite_server, tmp_path, start_method):
    endings = ("return", "exception", "ctrl-c", "raise-system-exit", "caught-exit")
    cases = [(style, ending) for style in ("with", "finally", "unclosed") for ending in endings]
    source = PRELUDE + "".join(render_function(f"train_{index}", *case) for index, case in enumerate(cases))
    source += f"""
if __name__ == "__main__":
    parent = open_run("parent")
    for index in range({len(cases)}):
        context = multiprocessing.get_context({start_method!r})
        child = context.Process(target=globals()[f"train_{{index}}"], args=(str(index),))
        child.start()
        child.join()
        print(child.exitcode)
"""
    exit_codes = run_job(tmp_path, source).stdout.split()
    assert [code == "0" for code in exit_codes] == [ENDINGS[ending][2] == "finished" for _, ending in cases]
    expected = {str(index): ENDINGS[ending][2:] for index, (_, ending) in enumerate(cases)}
    assert_outcomes(sqlite_server, {**expected, "parent": ("finished", None)})


TRIAL_RUNNERS = {
    "loop": """
        for trial in trials:
            with contextlib.suppress(ValueError):
                run_trial(trial)
    """,
    "threads": """
        for trial in trials:
            threading.Thread(target=run_trial, args=(trial,)).start()
    """,
    "thread-pool": """
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(run_trial, trial) for trial in trials]
    """,
    "asyncio": """
        async def run_task(trial):
            await asyncio.sleep(0)
            run_trial(trial)
        async def run_tasks():
            await asyncio.gather(*map(run_task, trials), return_exceptions=True)
        asyncio.run(run_tasks())
    """,
    **{
        # Leaving the `with` block terminates the workers, so each run must have ended before its result is sent.
        f"pool-{start_method}": f"""
        with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
            for trial in trials:
                pool.apply_async(run_trial, (trial,)).wait()
        """
        for start_method in START_METHODS
    },
    "process-executor": """
        pool = concurrent.futures.ProcessPoolExecutor(1)
        concurrent.futures.wait([pool.submit(run_trial, trial) for trial in trials])
        pool.kill_workers()
    """,
    "joblib": """
        import joblib
        def run_task(trial):
            with contextlib.suppress(ValueError):
                run_trial(trial)
        joblib.Parallel(2)(map(joblib.delayed(run_task), trials))
    """,
}


@pytest.mark.parametrize("runner", TRIAL_RUNNERS)
def test_each_trial_has_its_own_outcome(sqlite_server, tmp_path, runner):
    endings = ("return", "exception", "caught-exception")
    # A run that nothing refers to is closed as soon as another thread opens one.
    styles = ("with", "finally", "unclosed", "cycle", *([] if "thread" in runner else ["unreferenced"]))
    cases = [(style, ending) for style in styles for ending in endings] + [("cycle", "exception")]
    source = PRELUDE + "".join(render_function(f"train_{index}", *case) for index, case in enumerate(cases))
    source += f"functions = [{', '.join(f'train_{index}' for index in range(len(cases)))}]\n"
    source += "def run_trial(index):\n    functions[index](str(index))\n"
    source += "if __name__ == '__main__':\n    trials = range(len(functions))\n"
    process = run_job(tmp_path, source + textwrap.indent(textwrap.dedent(TRIAL_RUNNERS[runner]), "    "))
    assert process.returncode == 0, process.stderr
    assert_outcomes(sqlite_server, {str(index): ENDINGS[ending][2:] for index, (_, ending) in enumerate(cases)})


# A script, its exit code, and the status and error of each of its runs.
SCRIPTS = {
    "exit code returned by main": (
        """
        def main():
            first, second = open_run("a"), open_run("b")
            return 3
        sys.exit(main())
        """,
        3,
        {"a": ("failed", "SystemExit: 3"), "b": ("failed", "SystemExit: 3")},
    ),
    "exception replaced by an exit code": (
        """
        def main():
            run = open_run("a")
            raise ValueError("bad batch")
        try:
            main()
        except Exception:
            sys.exit(1)
        """,
        1,
        {"a": ("failed", "ValueError: bad batch")},
    ),
    "caught exit, then another kind of exit": (
        """
        run = open_run("a")
        with contextlib.suppress(SystemExit):
            sys.exit(2)
        raise SystemExit
        """,
        0,
        {"a": ("finished", None)},
    ),
    "crash after earlier trials": (
        """
        def train(run_id):
            cycle = [open_run(run_id)]
            cycle.append(cycle)
            return 1 / (run_id != "c")
        for run_id in "abc":
            train(run_id)
        """,
        1,
        {"a": ("finished", None), "b": ("finished", None), "c": ("failed", "ZeroDivisionError: division by zero")},
    ),
    "crash before the next trial opens its run": (
        """
        def train(run_id):
            batch_size = {"a": 1}[run_id]
            cycle = [open_run(run_id)]
            cycle.append(cycle)
        for run_id in "ab":
            train(run_id)
        """,
        1,
        {"a": ("finished", None)},
    ),
    "exception of an earlier trial raised by its future": (
        """
        def train(run_id):
            run = open_run(run_id)
            return {"b": 1}[run_id]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            futures = [pool.submit(train, run_id) for run_id in "ab"]
        futures[0].result()
        """,
        1,
        {"a": ("failed", "KeyError: 'a'"), "b": ("finished", None)},
    ),
    "kept run of an earlier trial": (
        """
        runs = []
        def train(run_id):
            runs.append(open_run(run_id))
            return {"a": 1}[run_id]
        for run_id in "ab":
            with contextlib.suppress(KeyError):
                train(run_id)
        """,
        0,
        {"a": ("finished", None), "b": ("failed", "KeyError: 'b'")},
    ),
    "training goes on after a failed set-up": (
        """
        def set_up():
            global run
            run = open_run("a")
            raise FileNotFoundError("checkpoint")
        with contextlib.suppress(FileNotFoundError):
            set_up()
        for _ in run.steps(range(5)):
            pass
        """,
        0,
        {"a": ("finished", None)},
    ),
    "retries inside an except block": (
        """
        first, second = open_run("a"), open_run("b")
        try:
            raise MemoryError
        except MemoryError:
            open_run("c").close()
            for _ in first.steps(range(2)):
                pass
            with second.step():
                pass
            first.close(), second.close()
        """,
        0,
        dict.fromkeys("abc", ("finished", None)),
    ),
    "close inside an except block": (
        """
        for run_id, error, status in ("a", KeyError(1), None), ("b", StopIteration, None), ("c", KeyError, "finished"):
            run = open_run(run_id)
            try:
                raise error
            except Exception:
                run.close(status=status)
        """,
        0,
        {"a": ("failed", "KeyError: 1"), "b": ("finished", None), "c": ("finished", None)},
    ),
    "cancelled task": (
        """
        async def train(run_id):
            run = open_run(run_id)
            with run if run_id == "a" else contextlib.nullcontext():
                await asyncio.Event().wait()
        async def main():
            tasks = [asyncio.create_task(train(run_id)) for run_id in "ab"]
            await asyncio.sleep(0)
        asyncio.run(main())
        """,
        0,
        dict.fromkeys("ab", ("interrupted", None)),
    ),
    "run opened by a thread": (
        """
        with concurrent.futures.ThreadPoolExecutor() as pool:
            run = pool.submit(open_run, "a").result()
        raise SystemExit(6)
        """,
        6,
        {"a": ("failed", "SystemExit: 6")},
    ),
    "exception in an unrelated thread": (
        """
        run = open_run("a")
        threading.Thread(target=lambda: 1 / 0).start()
        """,
        0,
        {"a": ("finished", None)},
    ),
    "typer exit": (
        """
        import typer
        def main():
            run = open_run("a")
            raise typer.Exit()
        typer.run(main)
        """,
        0,
        {"a": ("finished", None)},
    ),
    "notebook cells": (
        """
        from IPython import InteractiveShell
        shell = InteractiveShell.instance(ipython_dir=os.path.dirname(__file__), user_ns={"open_run": open_run})
        for cell in (
            "run = open_run('a')",
            "for step in run.steps(range(9)): 1 / (step - 5)",
            "run = open_run('b')",
            "unrelated_typo",
            "run = open_run('c'); typo",
            "for step in run.steps(range(9)): pass",
            "run = open_run('d'); raise KeyboardInterrupt",
        ):
            shell.run_cell(cell)
        """,
        0,
        {
            "a": ("failed", "ZeroDivisionError: division by zero"),
            "b": ("finished", None),
            "c": ("finished", None),
            "d": ("interrupted", None),
        },
    ),
    "run kept by a pool worker": (
        """
        runs = []
        def run_task(step):
            runs[:] = runs or [observer.Run(id="a", quiet=True)]
            runs[0].log({"x": step / 2} if step else {}[step], step)
        if __name__ == "__main__":
            pool = multiprocessing.Pool(1)
            for step in range(2):
                pool.apply_async(run_task, (step,)).wait()
            pool.close()
            pool.join()
        """,
        0,
        {"a": ("finished", None)},
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_runs_have_expected_outcomes(sqlite_server, tmp_path, name):
    source, exit_code, expected = SCRIPTS[name]
    process = run_job(tmp_path, PRELUDE + textwrap.dedent(source))
    assert process.returncode == exit_code, process.stderr
    assert_outcomes(sqlite_server, expected)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_process_is_lost_and_keeps_its_values(sqlite_server, tmp_path, signal_number):
    source = f"{PRELUDE}run = open_run('a')\nos.kill(os.getpid(), {signal_number})"
    assert run_job(tmp_path, source).returncode == -signal_number
    assert_outcomes(sqlite_server, {"a": ("running", None)})
    sqlite_server.clock.ahead_s += 61
    assert_outcomes(sqlite_server, {"a": ("lost", None)})


def test_unreferenced_runs_close_and_release_descriptors_and_threads(tmp_path):
    source = """
        import gc, json, threading, time, psutil
        def count_resources():
            return psutil.Process().num_fds(), threading.active_count()
        initial = count_resources()
        memory = observer.MemoryReporter()
        log, steps = observer.Run(id="log", quiet=True).log, observer.Run(id="steps", quiet=True).steps(range(2))
        for index in range(40):
            run = observer.Run(quiet=True, reporters=[memory])
            run.cycle = run if index % 2 else None
        del run
        gc.collect()
        deadline = time.monotonic() + 60
        while len(memory.of_type(observer.events.RunEnded)) < 40 and time.monotonic() < deadline:
            time.sleep(0.05)
        log({"x": 0.5}, 1)
        step_count = len(list(steps))
        del log, steps
        while count_resources() != initial and time.monotonic() < deadline:
            time.sleep(0.05)
        resources = [initial, count_resources()]
        with observer.Client() as client:
            statuses = [run.status for run in client.runs()]
            print(json.dumps([resources, statuses, client.series("log", "x").total, client.run("steps").steps]))
    """
    process = run_job(tmp_path, source)
    assert process.stderr == ""
    (initial, final), statuses, point_count, step_count = json.loads(process.stdout)
    assert (final, statuses, point_count, step_count) == (initial, ["finished"] * 42, 1, 2)


def test_fork_under_warnings_as_errors_warns_only_of_the_jobs_threads(tmp_path):
    source = """
        import threading, warnings
        def count_fork_warnings():
            with warnings.catch_warnings(record=True, action="always") as caught:
                if not (pid := os.fork()):
                    os._exit(0)
            os.waitpid(pid, 0)
            return len(caught)
        warnings.simplefilter("error")
        run = observer.Run(quiet=True, reporters=[observer.MemoryReporter()])
        if not (pid := os.fork()):
            os._exit(0)
        print(os.waitpid(pid, 0)[1], count_fork_warnings())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(count_fork_warnings())
    """
    process = run_job(tmp_path, source)
    assert (process.stdout, process.stderr) == ("0 0\n1\n", "")
