"""However a job ends, its run says so and keeps what was logged."""

import os
import shlex
import signal
import subprocess
import sys

from tests.support.jobs import job, run_job, stored_steps
from tests.support.relay import Exchange, relaying
from tests.support.servers import TOKEN, serving, wait_for


def test_a_job_with_no_network_exits_and_its_one_line_sends_the_data(tmp_path):
    source = """
        observer.lifecycle.EXIT_TIMEOUT_S = 0.3
        run = observer.Run(id="r", url=sys.argv[1], dir=sys.argv[2], quiet=True)
        for step in range(100):
            run.log({"x": step / 2}, step)
    """
    # The relay is silent until the job is gone, so a job that waited for it would never end.
    with serving() as server, relaying(server.url, Exchange.stay_silent) as relay:
        with job(tmp_path, source, relay.url, tmp_path / "a directory", start_new_session=True) as process:
            (line,) = process.communicate(timeout=50)[1].splitlines()
        assert process.returncode == 0
        assert not _group_exists(process.pid)
        relay.heal()
        program, *arguments = shlex.split(line.partition("send the rest with: ")[2])
        assert program == "observer"
        env = {**os.environ, "OBSERVER_TOKEN": TOKEN}
        subprocess.run([sys.executable, "-m", "observer_server", *arguments], env=env, check=True)
        assert stored_steps(server, "r") == list(range(100))
        assert server.client.run("r").status == "finished"


def _group_exists(group):
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_sigterm_handler_can_close_the_run_in_the_middle_of_log(sqlite_server, tmp_path):
    source = """
        reporters = [observer.MemoryReporter()]
        run = observer.Run(id="r", url=sys.argv[1], token=sys.argv[2], quiet=True, reporters=reporters)
        signal.signal(signal.SIGTERM, lambda *_: print(run.close(50, status="interrupted")))

        def signal_before_the_write(frame, event, function):
            if event == "c_call" and function is os.write:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        for step in range(100):
            run.log({"x": step / 2}, step)
        sys.setprofile(signal_before_the_write)
        run.log({"x": 50.0}, 100)
    """
    done = run_job(tmp_path, source, sqlite_server.url, TOKEN)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
    assert stored_steps(sqlite_server, "r") == list(range(100))
    assert sqlite_server.client.run("r").status == "interrupted"


def test_a_job_preempted_at_900_and_resumed_from_800_has_one_curve(server, tmp_path):
    source = """
        import json, pathlib
        checkpoint = pathlib.Path(sys.argv[1])
        state = json.loads(checkpoint.read_text()) if checkpoint.exists() else None
        with observer.Run(id="r", state=state, quiet=True) as run:
            for step in run.steps(range(state["step"] if state else 0, 1000)):
                run.log({"loss": -1.0 if step == 850 and not state else 1000.0 - step})
                if step == 799:
                    checkpoint.write_text(json.dumps(run.state_dict()))
                if step == 900 and not state:
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_job(tmp_path, source, tmp_path / "checkpoint").returncode == -signal.SIGKILL
    wait_for(lambda: server.client.run("r").best.value == -1)
    assert run_job(tmp_path, source, tmp_path / "checkpoint").stderr == ""
    wait_for(lambda: server.client.run("r").status == "finished")
    run, series = server.client.run("r"), server.client.series("r", "loss")
    assert series.step.tolist() == list(range(1000))
    assert series.value.tolist() == [1000.0 - step for step in range(1000)]
    assert (run.steps, run.best.value, run.best.step) == (1000, 1, 999)
    assert server.client.series("r", "loss", superseded=True).total == 1101
