from functools import partial

import pytest

from observer_server.analysis.series import read_series
from observer_server.store.reader import Window
from tests.support.scripted import ScriptedJournal


@pytest.mark.parametrize("processes", [3, 35])
def test_a_series_is_read_from_all_of_its_ranks_processes_and_no_other(service, processes):
    ScriptedJournal("run", 1.0, rank=1, world_size=2).log(2, 1.0, {"loss": -1.0}).deliver(service)
    for step in range(processes):
        ScriptedJournal("run", 2.0 + step, world_size=2).log(step, 2.0 + step, {"loss": step, "x": 0}).deliver(service)
    service.sealer.seal_everything()
    with service.reading_run("run") as reader:
        for max_points in (None, 100):
            assert read_series(reader, "loss", 0, Window(1), max_points).value.tolist() == list(range(1, processes))


@pytest.mark.parametrize("processes", [1, 35])
def test_sqlite_does_no_more_work_for_one_series_of_a_wide_run(sqlite_server, processes):
    service, work = sqlite_server.service, {}
    for run, width in (("narrow", 1), ("wide", 1000)):
        for process in range(processes):
            values = dict.fromkeys(map(str, range(1 if process else width)), 1.0)
            ScriptedJournal(run, 1.0 + process).log(process, 1.0 + process, values).deliver(service)
        service.sealer.seal_everything()
        with service.reading_run(run) as reader:
            driver, instructions = reader.db.connection.driver_connection, []
            driver.set_progress_handler(partial(instructions.append, None), 1)
            for max_points in (None, 100):
                read_series(reader, "0", None, Window(), max_points)
            driver.set_progress_handler(None, 1)
        work[run] = len(instructions)
    assert 0 < work["wide"] < 1.5 * work["narrow"]
