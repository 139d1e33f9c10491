"""`make demo`: starts the service, trains on digits, and reads the results back through the API and a scrape."""

import os
import subprocess
import sys
import tempfile

import urllib3
from digits import train
from prometheus_client.parser import text_string_to_metric_families

import observer

COMMAND = [sys.executable, "-m", "observer_server"]


def report(client, run_id):
    run, net = client.run(run_id), client.net(run_id)
    print(f"\nFrom the API: run {run.id} {run.status} after {run.steps} steps")
    print(f"  best {run.best.metric} {run.best.value:.4f} at step {run.best.step}")
    print(f"  {len(client.best(run_id).step)} best-loss events")
    for metric in client.metrics(run_id):
        print(f"  {metric.name}: {metric.count} points, last {metric.last:.4f}")
    print(f"  step time: p50 {net.p50 * 1e3:.2f} ms, p99 {net.p99 * 1e3:.2f} ms, from {net.total} net samples")
    for operator in client.operators(run_id).items[:3]:
        print(f"  {operator.seconds * 1e3:.3f} ms a step in {operator.name} ({operator.type}), {operator.phase}")


def print_scrape(url, run_id):
    token = subprocess.check_output([*COMMAND, "token"], text=True).strip()
    response = urllib3.request("GET", f"{url}/metrics", headers={"Authorization": f"Bearer {token}"})
    families = text_string_to_metric_families(response.data.decode())
    samples = [sample for family in families for sample in family.samples if sample.labels.get("run") == run_id]
    print(f"\nFrom /metrics, as Prometheus scrapes it: {len(samples)} series of this run")
    for sample in samples:
        if sample.name in ("observer_run_steps", "observer_run_objective_best"):
            print(f"  {sample.name} {sample.value:g}")


def main():
    # The demo keeps to a directory of its own, whatever Observer settings the shell has.
    for name in [name for name in os.environ if name.startswith("OBSERVER_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="observer-demo-") as directory:
        os.environ["OBSERVER_DIR"] = directory
        with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                run_id = train(url=url)
                report(observer.Client(url), run_id)
                print_scrape(url, run_id)
                if sys.stdout.isatty():
                    link = subprocess.check_output([*COMMAND, "token", "--link"], text=True).strip()
                    print(f"\nOpen {link}\nStill serving. Ctrl-C stops it and deletes the demo's data.")
                    server.wait()
                else:
                    print(f"\nAt a terminal, the page stays up at {url}/runs/{run_id}")
            except KeyboardInterrupt:
                pass
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
