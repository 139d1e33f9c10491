"""Reading a device later, shown on a device that moves only when the test says so."""

import itertools
import threading
import time
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from observer import Best, Sampling, deferred, stepping, timers
from observer.deferred import Deferred, Pending
from observer.events import NetSample, OperatorSample
from observer.guard import Guard
from observer.values import DeviceRead
from tests.support.servers import wait_for


class Device:
    """A clock whose marks are moments in queued work."""

    name = "pretend"

    def __init__(self):
        self.queued_s, self.done_s, self.waits, self.capturing = 1.0, 0.0, 0, False

    def launch(self, seconds):
        self.queued_s += seconds

    def catch_up(self):
        self.done_s = self.queued_s

    def mark(self):
        return None if self.capturing else self.queued_s

    def ready(self, mark):
        return mark is None or mark <= self.done_s

    def wait(self, mark):
        self.waits += 1
        self.done_s = max(self.done_s, mark)

    def gaps_s(self, marks):
        assert all(map(self.ready, marks))
        return None if None in marks else [end - start for start, end in itertools.pairwise(marks)]


@pytest.fixture
def device(monkeypatch):
    pretend = Device()
    for module in (stepping, timers):
        monkeypatch.setattr(module, "current_clock", lambda: pretend)
    return pretend


def test_steps_report_the_devices_time_later_and_never_wait(recorded, device):
    run, memory = recorded(sampling=Sampling(1))
    for seconds in (100, 300, 200):
        with run.step():
            with run.input():
                device.launch(7)
            device.launch(seconds)
    assert not run.flush(0.01)
    assert not memory.of_type(NetSample)
    device.catch_up()
    assert run.flush()
    samples = memory.of_type(NetSample)
    assert [(each.step, each.seconds, each.input_seconds) for each in samples] == [
        (0, 100, 7),
        (1, 300, 7),
        (2, 200, 7),
    ]
    assert all(0 < each.host_seconds < 100 for each in samples)
    assert device.waits == 0


def test_operators_and_timers_have_the_devices_time(recorded, device):
    run, memory = recorded(sampling=Sampling(1, operator_ratio=1))
    with run.step(), run.timer("all"), run.operator("outer"):
        device.launch(100)
        with run.operator("inner"):
            device.launch(300)
        with run.timer("checkpoint", exclude=True):
            device.launch(900)
    device.catch_up()
    assert run.flush()
    profile = memory.of_type(OperatorSample)[0].profile
    assert (profile.clock, profile.seconds) == ("pretend", 400)
    assert {each.name: each.seconds for each in profile.operators} == {"outer": 100, "inner": 300}
    assert all(0 < each.host_seconds < 100 for each in profile.operators)
    assert {each.path[-1]: each.total_s for each in run._session.timers.totals()} == {"all": 1300, "checkpoint": 900}


def test_a_step_that_the_clock_could_not_mark_reports_nothing(recorded, device):
    run, memory = recorded(sampling=Sampling(1))
    for device.capturing in (True, False):
        with run.step():
            device.launch(1)
    device.catch_up()
    assert run.flush()
    assert [each.step for each in memory.of_type(NetSample)] == [1]


def test_the_last_sample_arrives_while_training_pauses(recorded, device):
    run, _ = recorded(sampling=Sampling(1))
    with run.step():
        device.launch(5)
    device.catch_up()
    wait_for(lambda: run._session.samples.net_weighted_s == 5 and not run._session.deferred.queue)


def test_close_gives_up_on_a_hung_device_and_counts_the_loss(recorded, device):
    run, _ = recorded(sampling=Sampling(1))
    with run.step():
        device.launch(5)
    run.close(0.05)
    assert (run._session.guard.dropped, device.waits) == ({"device_timeout": 1}, 0)


def test_a_device_far_behind_costs_bounded_memory_and_the_loss_is_counted(recorded, device, monkeypatch):
    monkeypatch.setattr(deferred, "MAX_PENDING", 10)
    run, _ = recorded()
    for _ in range(25):
        with run.timer("work"):
            device.launch(1)
    assert len(run._session.deferred.queue) == 10
    device.catch_up()
    assert run.flush()
    assert (run._session.timers.totals()[0].count, run._session.guard.dropped) == (10, {"device_backlog": 15})


@pytest.mark.parametrize("handler", ["state_dict", "close"])
def test_a_signal_handler_inside_log_gets_the_value_that_the_pulse_is_about_to_write(recorded, handler):
    run, _ = recorded()
    session, asked, results = run._session, threading.Event(), []
    read = DeviceRead(lambda: asked.set() or True, lambda: None, lambda: [0.5])

    def interrupted_log():
        with session.journal.lock:
            session.metrics._defer(("loss",), read, 0, time.time(), None)
            threading.Thread(target=session.deferred.poll, daemon=True).start()
            asked.wait(0.1)
            run.state_dict() if handler == "state_dict" else run.close(0.5)
            results.append((session.metrics.tracker.best, session.guard.dropped))

    thread = threading.Thread(target=interrupted_log, daemon=True)
    thread.start()
    thread.join(60)
    assert results == [(Best(0.5, 0), {})]


@given(st.permutations(range(8)))
def test_work_finishes_in_the_order_queued_whatever_the_order_it_gets_ready(order):
    queue, ready, finished = Deferred(Guard()), set(), []
    for number in range(8):
        queue.add(Pending(lambda n=number: n in ready, pytest.fail, lambda n=number: finished.append(n)))
    for number in order:
        ready.add(number)
        queue.poll()
        assert finished == list(itertools.takewhile(ready.__contains__, range(8)))


def test_threads_that_poll_together_finish_each_item_once():
    queue, finished = Deferred(Guard()), []

    def add(first):
        for number in range(first, 4000, 4):
            queue.add(Pending(lambda: True, pytest.fail, lambda n=number: finished.append(n)))

    threads = [threading.Thread(target=add, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert queue.drain(time.monotonic() + 60)
    assert sorted(finished) == list(range(4000))


def test_a_failed_read_costs_only_itself(absorbed):
    queue, finished = Deferred(Guard()), []
    queue.add(Pending(lambda: True, pytest.fail, lambda: 1 / 0))
    queue.add(Pending(lambda: True, pytest.fail, lambda: finished.append(1)))
    assert (finished, type(absorbed.pop())) == ([1], ZeroDivisionError)


def test_a_forked_child_neither_finishes_nor_frees_its_parents_pending_work(monkeypatch):
    monkeypatch.setattr(deferred, "_abandoned", [])
    queue, device = Deferred(Guard()), Device()
    reference = weakref.ref(device)
    queue.queue.append(Pending(lambda: True, pytest.fail, device.catch_up))
    del device
    queue.abandon()
    queue.poll()
    assert reference().done_s == 0
