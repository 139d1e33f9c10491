import os

import pytest
from hypothesis import HealthCheck, settings

import observer
from observer.guard import Guard

pytest_plugins = [
    "tests.support.command_line",
    "tests.support.databases",
    "tests.support.scripted",
    "tests.support.servers",
    "tests.support.statements",
]

os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """Every test has a data directory of its own, and none of the caller's Observer or launcher settings."""
    for name in list(os.environ):
        inherited = name.startswith(("OBSERVER_", "SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_"))
        if (inherited and not name.startswith("OBSERVER_TEST_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OBSERVER_DIR", str(tmp_path / "observer"))
    return tmp_path / "observer"


@pytest.fixture(autouse=True)
def absorbed(monkeypatch):
    """Fails the test on anything that the guard hid. A test that expects a fault clears this list."""
    errors = []
    absorb = Guard.absorb

    def remember(guard, error):
        errors.append(error)
        absorb(guard, error)

    monkeypatch.setattr(Guard, "absorb", remember)
    yield errors
    if errors:
        raise errors[0]


@pytest.fixture
def recorded():
    """Opens runs with a `MemoryReporter`: `run, memory = recorded(...)`. They are closed after the test."""
    runs = []

    def open_run(*args, **kwargs):
        memory = observer.MemoryReporter()
        runs.append(observer.Run(*args, **{"reporters": [memory], "quiet": True, **kwargs}))
        return runs[-1], memory

    yield open_run
    for run in runs:
        run.close()
