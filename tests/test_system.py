import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from types import SimpleNamespace

import pynvml
import pytest

from observer import cgroups, gpus, system


def run_python(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def monitor():
    return system.SystemMonitor(None, None, None)


def test_cpu_is_the_share_of_a_core_since_the_last_reading(monitor):
    assert "host_cpu_percent" not in monitor.read()
    monitor.read()
    began, before = time.monotonic(), os.times()
    while sum(os.times()[:2]) < sum(before[:2]) + 0.3:
        pass
    expected = 100 * (sum(os.times()[:2]) - sum(before[:2])) / (time.monotonic() - began)
    values = monitor.read()
    assert values["cpu_percent"] == pytest.approx(expected, rel=0.3)
    assert 0 < values["host_cpu_percent"] <= 100


def test_memory_follows_an_allocation(monitor):
    before = monitor.read()["memory_bytes"]
    held = b"x" * (128 << 20)
    values = monitor.read()
    assert values["memory_bytes"] - before == pytest.approx(len(held), rel=0.2)
    assert 0 < values["host_memory_percent"] < 100


MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712


def write_cgroup(directory, version, limit_mib, used_mib):
    """Write the kernel's files for a cgroup that also holds 30 MiB of page cache."""
    directory.mkdir(parents=True, exist_ok=True)
    usage, cache = f"{(used_mib + 30) * MIB}\n", {"active_file": 10 * MIB, "inactive_file": 20 * MIB}
    if version == 1:
        statistics = {"active_file": 0, "inactive_file": 0} | {f"total_{name}": size for name, size in cache.items()}
        statistics["hierarchical_memory_limit"] = limit_mib * MIB if limit_mib else V1_UNLIMITED
        (directory / "memory.usage_in_bytes").write_text(usage)
    else:
        statistics = cache
        (directory / "memory.max").write_text(f"{limit_mib * MIB if limit_mib else 'max'}\n")
        (directory / "memory.current").write_text(usage)
    (directory / "memory.stat").write_text("".join(f"{name} {value}\n" for name, value in statistics.items()))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "mount_root", "limits_and_usage", "expected"),
    [
        pytest.param("/", "/", {"": (400, 100)}, (100, 400), id="container with a cgroup namespace"),
        pytest.param("/docker/a", "/docker/a", {"": (400, 100)}, (100, 400), id="container without one"),
        pytest.param("/job/task", "/", {"job": (400, 300), "job/task": (None, 100)}, (300, 400), id="parent's limit"),
        pytest.param("/job/task", "/", {"job": (400, 300), "job/task": (400, 100)}, (300, 400), id="equal limits"),
        pytest.param("/job/task", "/", {"job": (400, 300), "job/task": (200, 100)}, (100, 200), id="own limit"),
        pytest.param("/job", "/", {"job": (None, 100)}, None, id="no limit"),
        pytest.param("/job", "/", {"job": (1 << 30, 100)}, None, id="limit above the host's memory"),
        pytest.param("/../other", "/", {"": (400, 100)}, None, id="outside the namespace"),
    ],
)
def test_job_memory_is_read_at_the_lowest_cgroup_limit(
    monitor, tmp_path, monkeypatch, version, cgroup, mount_root, limits_and_usage, expected
):
    mount_point = tmp_path / "cgroup fs"
    for path, (limit_mib, used_mib) in limits_and_usage.items():
        write_cgroup(mount_point / path, version, limit_mib, used_mib)
    mount = f"40 36 0:36 {mount_root} " + str(mount_point).replace(" ", r"\040") + " rw shared:9"
    if version == 1:
        (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n4:memory:{cgroup}\n0::/\n")
        mounts = [f"{mount} - cgroup cgroup rw,memory", "41 36 0:37 / /cpu rw - cgroup cgroup rw,cpu,cpuacct"]
        mounts.append("46 36 0:42 / /unified rw - cgroup2 cgroup2 rw")
    else:
        (tmp_path / "cgroup").write_text(f"0::{cgroup}\n")
        mounts = [f"{mount} - cgroup2 cgroup2 rw,nsdelegate", "22 1 0:21 / /proc rw - proc proc rw"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    directories = cgroups.find_memory_cgroups(tmp_path)
    monkeypatch.setattr(cgroups, "find_memory_cgroups", lambda: directories)

    values = [value for name, value in sorted(monitor.read().items()) if name.startswith("job_memory_")]
    assert values == ([expected[0] * MIB, expected[1] * MIB, 100 * expected[0] / expected[1]] if expected else [])


@pytest.mark.parametrize("is_mig_slice", [False, True])
def test_a_mig_slice_reports_its_own_memory(monitor, monkeypatch, is_mig_slice):
    """The driver and NVML are fakes that behave as cuda.h and nvml.h document."""
    parent_uuid, slice_uuid = uuid.UUID(int=1), uuid.UUID(int=2)
    memory = {f"GPU-{parent_uuid}": (60, 80), f"MIG-{slice_uuid}": (5, 10)}

    def write_result(index, value):
        def call(*arguments):
            if isinstance(value, bytes):
                arguments[index].raw = value
            else:
                arguments[index]._obj.value = value
            return 0

        return call

    def get_handle(name):
        if name not in memory:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return SimpleNamespace(used=memory[name][0], total=memory[name][1])

    def refuse_reading(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = SimpleNamespace(
        cuDeviceGetCount=write_result(0, 1),
        cuDeviceGet=write_result(0, 0),
        cuDevicePrimaryCtxGetState=write_result(2, 1),
        cuDeviceGetUuid=write_result(0, parent_uuid.bytes),
        cuDeviceGetUuid_v2=write_result(0, (slice_uuid if is_mig_slice else parent_uuid).bytes),
    )
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda *_, **__: driver)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", get_handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", refuse_reading)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", refuse_reading)

    values = [value for name, value in sorted(monitor.read().items()) if name.startswith("gpu/0/")]
    assert values == ([5, 50] if is_mig_slice else [60, 75])


def test_nothing_is_loaded_on_the_training_thread_and_no_gpu_is_reported_unused():
    before, names, after = run_python("""
        import json, sys
        import observer
        from observer import system
        loaded = lambda: sorted({"psutil", "pynvml"} & set(sys.modules))
        system.FIRST_READING_S = 3600
        with observer.Run(quiet=True) as run:
            for _ in run.steps(range(50)):
                pass
            print(json.dumps([loaded(), list(run._session.system.read()), loaded()]))
    """)
    assert (before, after) == ([], ["psutil"])
    assert not [name for name in names if name.startswith("gpu/")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_the_first_reading_can_import_the_same_library():
    assert (
        run_python("""
        import os, signal, sys, threading, time
        import observer
        from observer import system

        parent, importing = os.getpid(), threading.Event()

        class SlowDisk:
            def find_spec(self, name, path, target):
                if name == "psutil._common" and os.getpid() == parent:
                    sys.settrace(self.hold)

            def hold(self, frame, event, argument):
                if frame.f_code.co_filename.endswith("_common.py") and not importing.is_set():
                    importing.set()
                    time.sleep(0.3)

        sys.meta_path.insert(0, SlowDisk())
        system.FIRST_READING_S, system._LONGEST_FORK_WAIT_S = 0, 100
        with observer.Run(quiet=True):
            importing.wait()
            if (child := os.fork()) == 0:
                signal.alarm(20)
                import psutil
                os._exit(0 if psutil.Process().pid == os.getpid() else 1)
            print(os.waitpid(child, 0)[1])
    """)
        == 0
    )


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_a_gpu_is_reported_once_it_is_used_and_reading_makes_no_context():
    seen = run_python("""
        import json, subprocess, sys, threading, time, torch
        from observer.system import SystemMonitor
        if not torch.cuda.is_available():
            sys.exit(print("null"))
        monitor = SystemMonitor(None, None, None)
        torch.cuda.init()
        unused, context = monitor.read(), torch._C._cuda_hasPrimaryContext(0)
        matrix = torch.randn(8192, 8192, device="cuda")
        idle = monitor.read()
        held = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
        until = time.monotonic() + 2
        while time.monotonic() < until:
            (matrix @ matrix).sum().item()
        busy = monitor.read()
        free, total = torch.cuda.mem_get_info()
        graph, reader = torch.cuda.CUDAGraph(), threading.Thread(target=monitor.read)
        with torch.cuda.graph(graph):
            held += 1
            reader.start()
            reader.join()
        graph.replay()
        print(json.dumps([unused, context, idle, busy, total - free, held[0].item()]))
    """)
    if seen is None:
        pytest.skip("this PyTorch has no CUDA")
    unused, context, idle, busy, used_bytes, replayed = seen
    assert not context
    assert not [name for name in unused if name.startswith("gpu/")]
    assert busy["gpu/0/utilization_percent"] > 50
    assert busy["gpu/0/power_watts"] > idle["gpu/0/power_watts"] > 0
    assert busy["gpu/0/memory_bytes"] - idle["gpu/0/memory_bytes"] >= 1 << 30
    assert busy["gpu/0/memory_bytes"] == pytest.approx(used_bytes, abs=1 << 30)
    assert replayed == 1
