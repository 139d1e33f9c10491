"""The project as a new user gets it: installed into a clean environment, and run from somewhere else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

SCRIPT = """
import subprocess, sys, urllib.request
from pathlib import Path
import observer

assert "site-packages" in observer.__file__
with observer.Run("installed") as run:
    for loss in run.steps([3, 1, 2]):
        run.log({"loss": loss})

command = Path(sys.executable).with_name("observer")
with subprocess.Popen([command, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
    try:
        url = server.stdout.readline().split()[-1]
        print(observer.Client().series(run.id, "loss").value.tolist())
        headers = {"Authorization": "Bearer " + subprocess.check_output([command, "token"], text=True).strip()}
        for path in ("/", "/metrics"):
            print(urllib.request.urlopen(urllib.request.Request(url + path, headers=headers)).status)
    finally:
        server.terminate()
"""


@pytest.fixture
def checkout(tmp_path):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path / "checkout"
    for name in ("observer", "server", "migrations"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], check=True)
    return copy


@pytest.mark.packaging
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_trains_and_serves(tmp_path, checkout, source):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        # The wheel is built from the source distribution, which tests that too.
        subprocess.run(
            [sys.executable, "-m", "build", "-o", tmp_path / "dist", checkout], check=True, capture_output=True
        )
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement]
    subprocess.run(install, check=True)
    shutil.rmtree(checkout)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    # Users' projects often have a module of this name.
    (elsewhere / "server.py").write_text("raise SystemExit('the wrong server was imported')")
    (elsewhere / "train.py").write_text(SCRIPT)
    output = subprocess.check_output([python, "train.py"], cwd=elsewhere, text=True)
    assert output.splitlines() == ["[3.0, 1.0, 2.0]", "200", "200"]


def test_the_demo_trains_and_reads_its_results_back():
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert "finished after" in output
    assert "(Conv2d)" in output
    assert f"observer_run_steps {output.split('finished after ')[1].split()[0]}\n" in output
    assert float(output.split("val_accuracy:")[1].split("last ")[1].split()[0]) > 0.9
