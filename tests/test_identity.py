import json
import logging
import os
import shutil
import subprocess
import sys

import pytest

import observer
from observer import attempts, identity
from observer.identity import resolve_identity
from observer.launch import launch_key
from tests.support.databases import require
from tests.support.jobs import run_job

UUID = "3f1c2a9e-5b7d-4c1a-9e2f-0a6b8c4d7e11"
TORCHRUN = {"TORCHELASTIC_RUN_ID": UUID, "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
FIXED_PORT = {**TORCHRUN, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_ERROR_FILE": "/t/none_a/attempt_0/0/error.json"}
SLURM = {"SLURM_CLUSTER_NAME": "alpha", "SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0"}
TWO_NODES = {**FIXED_PORT, "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "node-1"}
ELASTIC = {"TORCHELASTIC_MAX_RESTARTS": "3"}


@pytest.fixture
def new_process(monkeypatch):
    """Forgets the runs that were opened, and takes on exactly this launcher's environment."""
    given = set()

    def start(env=None, rank=None):
        monkeypatch.setattr(identity, "_process", identity._Process())
        env = {**(env or {}), **({} if rank is None else {"RANK": str(rank), "WORLD_SIZE": "2"})}
        for name in given:
            monkeypatch.delenv(name, raising=False)
        given.update(env)
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    start()
    return start


def open_id(project="p", name=None):
    return resolve_identity(None, project, name, None, None).id


def key(env, launcher="100@5.0"):
    return launch_key(env, 2, lambda: launcher)


def warnings_about(caplog, text):
    return [record for record in caplog.records if record.levelno == logging.WARNING and text in record.getMessage()]


@pytest.mark.parametrize("env", [TORCHRUN, FIXED_PORT, SLURM, TWO_NODES | SLURM, FIXED_PORT | SLURM])
def test_the_ranks_of_a_launch_agree_on_each_run_that_they_open(new_process, caplog, env):
    ids = []
    for rank in range(2):
        new_process(env, rank)
        if rank == 0:
            open_id(name="only on rank 0")
        ids.append([open_id(), open_id(), open_id(name="other"), open_id("other")])
    assert ids[0] == ids[1]
    assert len(set(ids[0])) == 4
    assert not caplog.records


@pytest.mark.parametrize(
    ("env", "change"),
    [
        (TORCHRUN | SLURM, {"TORCHELASTIC_RUN_ID": UUID[:-1] + "2"}),
        (SLURM, {"SLURM_CLUSTER_NAME": "beta"}),
        (SLURM, {"SLURM_JOB_ID": "72"}),
        (SLURM, {"SLURM_STEP_ID": "1"}),
        (TWO_NODES | SLURM, {"MASTER_ADDR": "node-3"}),
        (TWO_NODES | SLURM, {"MASTER_PORT": "29501"}),
        (TWO_NODES | SLURM | ELASTIC, {"TORCHELASTIC_RUN_ID": "second"}),
        (FIXED_PORT, {"TORCHELASTIC_ERROR_FILE": "/t/none_b/attempt_0/0/error.json"}),
    ],
)
def test_separate_launches_stay_apart(env, change):
    assert None is not key(env) != key(env | change)


@pytest.mark.parametrize(
    "env",
    [FIXED_PORT, FIXED_PORT | {"TORCHELASTIC_RUN_ID": "my-job"}, FIXED_PORT | SLURM],
    ids=["fixed port", "typed rendezvous id", "several in one Slurm step"],
)
def test_single_node_launches_are_told_apart_by_their_launcher(env):
    assert None is not key(env, "100@5.0") != key(env, "100@9.0")


@pytest.mark.parametrize("env", [TORCHRUN, FIXED_PORT, TWO_NODES | SLURM])
def test_an_elastic_restart_is_the_same_launch(env):
    restarted = {
        "TORCHELASTIC_RESTART_COUNT": "1",
        "MASTER_PORT": "41234",
        "TORCHELASTIC_ERROR_FILE": "/t/none_a/attempt_1/1/error.json",
    }
    assert None is not key(env | ELASTIC) == key(env | ELASTIC | restarted)


@pytest.mark.parametrize(
    "env",
    [
        {},
        TWO_NODES,
        TWO_NODES | {"TORCHELASTIC_RUN_ID": "123"},
        {"SLURM_JOB_ID": "71"},
        SLURM | {"SLURM_STEP_ID": "4294967290"},
        SLURM | {"SLURM_PTY_PORT": "40000"},
    ],
)
def test_ranks_of_an_unknown_launch_stay_apart_with_one_warning(new_process, caplog, env):
    new_process(env, 0)
    first = [open_id(), open_id()]
    assert len(warnings_about(caplog, "OBSERVER_RUN_ID")) == 1
    new_process(env, 1)
    assert open_id() not in first


def test_independent_srun_tasks_are_runs_of_their_own(new_process, caplog):
    seen = []
    for task in range(2):
        new_process(SLURM | {"SLURM_PROCID": str(task), "SLURM_NTASKS": "2"})
        seen.append(resolve_identity(None, "p", None, None, None))
    assert seen[0].id != seen[1].id
    assert {(each.rank, each.world_size) for each in seen} == {(0, 1)}
    assert not caplog.records


def test_a_rank_can_open_a_run_of_its_own(new_process):
    new_process(TORCHRUN, 1)
    assert resolve_identity(None, "p", None, None, 1)[1:] == (0, 1)


def test_the_id_in_the_environment_names_only_the_first_run(new_process):
    new_process(TORCHRUN | {"OBSERVER_RUN_ID": "chosen"}, 1)
    assert resolve_identity(None, "p", None, None, None) == ("chosen", 1, 2)
    assert open_id() != "chosen"


@pytest.mark.parametrize(
    ("env", "named"), [({"RANK": "one"}, "RANK"), ({"RANK": "2", "WORLD_SIZE": "2"}, "world_size")]
)
def test_a_wrong_rank_is_refused_by_name(new_process, env, named):
    new_process(env)
    with pytest.raises(ValueError, match=named):
        open_id()


LAUNCHER = """
import json, os, subprocess, sys
code = "import observer; print(observer.Run(quiet=True).id)"
commands = [[sys.executable, "-c", code], ["sh", "-c", '"$0" -c "$1"; true', sys.executable, code]]
size = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
ids = [subprocess.check_output(c, env=os.environ | size | {"RANK": str(r)}, text=True) for r, c in enumerate(commands)]
print(json.dumps(ids))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_real_ranks_find_their_launcher_through_a_wrapper_script():
    first, second = (json.loads(subprocess.check_output([sys.executable, "-c", LAUNCHER])) for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]


@pytest.mark.parametrize("first_call", ["step", "log"])
def test_an_id_used_again_without_a_resume_starts_at_0_and_warns_once(recorded, caplog, first_call):
    earlier, _ = recorded()
    earlier.close()
    run, memory = recorded(id=earlier.id)
    run.flush()
    assert not caplog.records
    if first_call == "step":
        with run.step():
            assert len(warnings_about(caplog, "resume")) == 1
    run.log({"loss": 1})
    run.close()
    assert len(warnings_about(caplog, "resume")) == 1
    assert [event.step for event in memory.of_type(observer.events.Metrics)] == [0]
    assert not memory.of_type(observer.events.Resumed)


def test_a_resume_or_another_rank_gets_no_warning(recorded, caplog):
    earlier, _ = recorded(id="run", rank=0, world_size=2)
    state = earlier.state_dict()
    runs = [recorded(id="run", rank=1)[0], recorded(state=state)[0], recorded(id="run")[0], recorded(id="run")[0]]
    runs[2].resume(0)
    runs[3].load_state_dict(state)
    for run in runs:
        with run.step():
            run.log({"loss": 1})
        run.close()
    assert not caplog.records


def test_a_directory_that_takes_no_mark_costs_only_the_warning(recorded, data_dir, caplog):
    data_dir.mkdir()
    (data_dir / attempts.USED_IDS_DIRECTORY).write_text("in the way")
    for _ in range(2):
        run, memory = recorded(id="run")
        run.log({"loss": 1})
        assert run.close()
        assert memory.of_type(observer.events.Metrics)
    assert not caplog.records


OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
SRUN_TASK = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "PMI_RANK": "3", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"WORLD_SIZE": "4", "NODE_RANK": "0", "LOCAL_RANK": "3"}, (3, 4)),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "3"}, (3, 4)),
        ({"WORLD_SIZE": "4", "NODE_RANK": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, (3, 4)),
        (OPEN_MPI, (3, 4)),
        (OPEN_MPI | {"WORLD_SIZE": "4"}, (3, 4)),
        (OPEN_MPI | {"WORLD_SIZE": "1"}, (0, 1)),
        (OPEN_MPI | {"RANK": "7", "WORLD_SIZE": "8"}, (7, 8)),
        ({"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4"}, (3, 4)),
        (SRUN_TASK, (0, 1)),
        (SRUN_TASK | {"WORLD_SIZE": "4"}, (3, 4)),
        ({"LOCAL_RANK": "3"}, (0, 1)),
    ],
)
def test_rank_is_derived_from_launcher_variables(new_process, env, expected):
    new_process(env)
    assert resolve_identity("run", "p", None, None, None) == ("run", *expected)


def test_unknown_rank_gets_its_own_run_and_a_warning(new_process, caplog):
    new_process({"WORLD_SIZE": "4", "NODE_RANK": "1", "LOCAL_RANK": "1", "OBSERVER_RUN_ID": "shared"})
    assert open_id() != "shared"
    assert len(warnings_about(caplog, "set RANK or LOCAL_WORLD_SIZE")) == 1


def test_deepspeed_local_size_names_a_single_node_launch():
    assert None is not key({"LOCAL_SIZE": "2"}, "100@5.0") != key({"LOCAL_SIZE": "2"}, "100@9.0")


def test_open_mpi_key_names_a_launch_across_nodes():
    env = {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_MCA_orte_precondition_transports": "01-02"}
    assert key(env, "100@5.0") == key(env, "200@9.0") != key(env | {"OMPI_MCA_orte_precondition_transports": "03-04"})


def get_ranks_by_run():
    with observer.Client() as client:
        return sorted((run.name, [item.rank for item in client.ranks(run.id)]) for run in client.runs())


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
        ["mpiexec.hydra", "-hosts", "localhost"],
    ],
    ids=["openmpi", "mpich"],
)
def test_real_mpi_launch_is_one_run(launcher):
    require(shutil.which(launcher[0]), launcher[0])
    code = "import observer; observer.Run(name='mpi', quiet=True).close()"
    for _ in range(2):
        subprocess.run([*launcher, "-n", "2", sys.executable, "-c", code], check=True, timeout=120)
    assert get_ranks_by_run() == [("mpi", [0, 1])] * 2


@pytest.mark.frameworks
def test_real_lightning_launch_is_one_run(tmp_path):
    pytest.importorskip("lightning")
    source = """
        import lightning
        before = observer.Run(name="before", quiet=True)
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        after = observer.Run(name="after", quiet=True)
        assert before.rank == after.rank == fabric.global_rank
        before.close(), after.close()
        fabric.barrier()
    """
    process = run_job(tmp_path, source)
    assert process.returncode == 0, process.stderr
    assert get_ranks_by_run() == [("after", [0, 1]), ("before", [0, 1])]


@pytest.mark.frameworks
def test_spawned_process_group_joins_named_run_as_its_ranks(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch.distributed, torch.multiprocessing
        def train(rank):
            torch.distributed.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
            os.environ["OBSERVER_RUN_ID"] = "from-environment"
            runs = [observer.Run(id=run_id, quiet=True) for run_id in (None, "given", None)]
            torch.distributed.barrier()
            for run in runs:
                print(f"{rank} {run.id in ('from-environment', 'given')} {run.rank}/{run.world_size},", end="")
        if __name__ == "__main__":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    process = run_job(tmp_path, source)
    assert process.returncode == 0, process.stderr
    assert sorted(process.stdout.rstrip(",").split(",")) == [
        *("0 False 0/1", "0 True 0/2", "0 True 0/2"),
        *("1 False 0/1", "1 True 1/2", "1 True 1/2"),
    ]
