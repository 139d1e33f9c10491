import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.jobs import job, journals_in, run_job, stored_steps
from tests.support.relay import relaying
from tests.support.servers import TOKEN, serving, wait_for


def test_dataloader_workers_neither_write_to_nor_close_nor_duplicate_the_run(sqlite_server, tmp_path, data_dir):
    pytest.importorskip("torch")
    source = """
        from torch.utils.data import DataLoader

        # At the top, where a spawned worker runs it again.
        run = observer.Run(url=sys.argv[1], token=sys.argv[2], quiet=True)

        class Meddling:
            def __init__(self):
                self.held = run

            def __len__(self):
                return 5

            def __getitem__(self, index):
                for each in (run, self.held):
                    each.log({"x": -1.0, "from_worker": 1.0})
                    each.close(status="failed")
                return index

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                for _ in run.steps(DataLoader(Meddling(), num_workers=1, multiprocessing_context=method)):
                    run.log({"x": (run.state_dict()["step"] - 1) / 2})
            assert run.close(60)
    """
    done = run_job(tmp_path, source, sqlite_server.url, TOKEN)
    assert done.returncode == 0, done.stderr
    (run,) = sqlite_server.client.runs()
    assert (run.status, run.steps, run.dropped) == ("finished", 10, {})
    assert [metric.name for metric in sqlite_server.client.metrics(run.id)] == ["x"]
    assert stored_steps(sqlite_server, run.id) == list(range(10))
    assert journals_in(data_dir) == []


def test_many_jobs_share_a_directory_with_no_lock_or_database(tmp_path, data_dir):
    source = """
        import fcntl
        fcntl.flock = fcntl.lockf = None
        print(flush=True), input()
        with observer.Run(quiet=True) as run:
            for step in range(500):
                run.log({"x": step / 2}, step)
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job(tmp_path, source)) for _ in range(8)]
        for process in jobs:
            process.stdout.readline()
        for process in jobs:
            print(file=process.stdin, flush=True)
        assert [process.communicate() for process in jobs] == [("", "")] * 8
    assert [len(list(journal.iterdir())) for journal in journals_in(data_dir)] == [1] * 8
    assert [path for path in data_dir.iterdir() if path.is_file()] == []
    with serving() as server:
        wait_for(lambda: len(server.client.runs(status="finished")) == 8)
        assert [stored_steps(server, run.id) for run in server.client.runs()] == [list(range(500))] * 8


def test_two_writers_in_different_key_order_meet_no_deadlock_on_postgresql(postgres_url):
    statuses = []

    def note_status(exchange):
        status, *rest = exchange.ask_upstream()
        statuses.append(status)
        exchange.answer(status, *rest)

    def write(order):
        with server.run(id="r", url=relay.url) as run:
            for step in range(25):
                # New names in every round, since creating series is where a store would lock them one by one.
                run.log({f"{name}{step // 5}": float(order) for name in "abcdefgh"[::order]}, step)
                assert run.flush(60)

    with serving(database_url=postgres_url) as server, relaying(server.url, note_status) as relay:
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, (1, -1)))
        assert [(item.count, item.min, item.max) for item in server.client.metrics("r")] == [(10, -1, 1)] * 40
    assert set(statuses) == {200}
