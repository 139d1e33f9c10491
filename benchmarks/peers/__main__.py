import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.peers import inputs
from benchmarks.peers.bench import ROOT, Bench, python_for, version_of
from benchmarks.peers.trackers.aim import Aim
from benchmarks.peers.trackers.mlflow import MLflow, MLflowBatched
from benchmarks.peers.trackers.observer import Observer
from benchmarks.peers.trackers.tensorboard import TensorBoard
from benchmarks.peers.trackers.trackio import TrackioLocal, TrackioServer
from benchmarks.peers.trackers.wandb import WeightsAndBiases

KINDS = [Observer, TrackioLocal, TrackioServer, WeightsAndBiases, TensorBoard, Aim, MLflow, MLflowBatched]
COLUMNS = {
    "log_s": ("`log`, µs", 1e6),
    "cpu_s": ("CPU a step, µs", 1e6),
    "points_per_s": ("Points/s", 1),
    "bytes_per_point": ("Bytes a point", 1),
    "start_up_s": ("Start-up, ms", 1e3),
    "chart_s": ("Chart, ms", 1e3),
    "spikes": (f"Spikes of {inputs.SPIKES}", 1),
    "whole_s": ("Whole series, ms", 1e3),
    "top_ten_s": ("Top 10, ms", 1e3),
}
DOCS = ROOT / "docs/benchmarks.md"
START, END = "<!-- peers -->\n", "<!-- /peers -->\n"


def table(results, work):
    def number(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def cell(kind, column):
        value = results[kind].get(column)
        fewer = (
            f" ({kind.sweep_runs:,} runs)" if column == "top_ten_s" and kind.sweep_runs < Observer.sweep_runs else ""
        )
        return "" if value is None else number(value * COLUMNS[column][1]) + fewer

    def lead(column):
        ours = results[Observer][column]
        peers = [figures[column] for kind, figures in results.items() if kind is not Observer and column in figures]
        if not peers or column == "spikes":
            return ""
        return f"**{ours / max(peers) if column == 'points_per_s' else min(peers) / ours:.1f}×**"

    rows = [["", *(title for title, _ in COLUMNS.values())], ["---", *["---:"] * len(COLUMNS)]]
    rows += [[f"{kind.label} ({version_of(kind, work)})", *(cell(kind, name) for name in COLUMNS)] for kind in results]
    rows.append(["**Observer against the best peer**", *map(lead, COLUMNS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def measure(benches, repeats):
    """The trackers take turns at writing, so that a bad minute on the machine costs each of them one round at most."""
    rounds = {kind: defaultdict(list) for kind in benches}
    for bench in benches.values():
        bench.warm_up()
    for _ in range(repeats):
        for kind, bench in benches.items():
            for name, value in bench.write_once():
                rounds[kind][name].append(value)
    results = {}
    for kind, bench in benches.items():
        print(kind.label, json.dumps(rounds[kind]), flush=True)
        results[kind] = {name: statistics.median(values) for name, values in rounds[kind].items()} | bench.reading()
    return results


def isolate():
    """Start again in a network namespace that has only loopback, where the system allows one."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if shutil.which("unshare") and subprocess.run([*unshare, "ip", "link", "set", "lo", "up"]).returncode == 0:
        again = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "benchmarks.peers"]
        os.execvp("unshare", [*unshare, *again, *sys.argv[1:], "--isolated"])


def main():
    parser = argparse.ArgumentParser(
        description="Run the same work on each tracker. A full run rewrites the docs' table."
    )
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(kind.__name__ for kind in KINDS)}")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build/peers", help="where environments and stores are kept"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--load-only", action="store_true", help="fill the stores that queries read, and stop")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    kinds = [kind for kind in KINDS if not options.only or kind.__name__ in options.only]
    for kind in kinds:
        python_for(kind, work)
    if not options.isolated:
        isolate()
    if not (work / "curves.f32").exists():
        inputs.train_curves(work / "curves.f32", Observer.steps)
    benches = {kind: Bench(kind, work) for kind in kinds}
    for kind, bench in benches.items():
        for loader in ("load_long", "load_sweep"):
            if hasattr(kind, loader):
                bench.loaded_store(loader)
    results = {} if options.load_only else measure(benches, options.repeats)
    if Observer in results:
        print(text := table(results, work))
        if not options.only:
            docs = DOCS.read_text(encoding="utf-8")
            DOCS.write_text(docs[: docs.index(START)] + START + text + docs[docs.index(END) :], encoding="utf-8")


main()
