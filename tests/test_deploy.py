import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.databases import require
from tests.support.servers import server_process, wait_for

ROOT = Path(__file__).parent.parent
SECRETS = ["OBSERVER_TOKEN", "OBSERVER_WRITE_TOKEN", "OBSERVER_READ_TOKEN", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD"]


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "a checkout" / "deploy")
    shutil.copy(ROOT / "docker-compose.yml", tmp_path / "a checkout")
    return tmp_path / "a checkout"


@pytest.fixture
def compose(checkout):
    """Runs `config`, which needs no engine."""
    docker = shutil.which("docker")
    as_plugin = docker and not subprocess.run([docker, "compose", "version"], capture_output=True).returncode
    program = [docker, "compose"] if as_plugin else [require(shutil.which("docker-compose"), "Docker Compose")]
    command = [*program, "config", "--format", "json"]
    return lambda: subprocess.run(command, cwd=checkout, capture_output=True, text=True)


def make_secrets(checkout):
    subprocess.run([checkout / "deploy/up.sh", "--secrets-only"], check=True)
    return dict(re.findall(r"^(\w+_(?:TOKEN|PASSWORD))=(\w+)$", (checkout / ".env").read_text(), re.MULTILINE))


def test_secrets_are_random_private_and_made_once(checkout):
    secrets = make_secrets(checkout)
    assert list(secrets) == SECRETS
    assert len({value for value in secrets.values() if len(value) == 48}) == len(SECRETS)
    assert stat.S_IMODE((checkout / ".env").stat().st_mode) == 0o600
    assert make_secrets(checkout) == secrets


def test_an_env_file_as_people_save_it_keeps_its_values(checkout, compose):
    typed = '\ufeffPOSTGRES_PASSWORD=a/b@c\r\nexport OBSERVER_TOKEN="mine"\r\n# GRAFANA_PASSWORD=old\r\n'
    (checkout / ".env").write_text(typed + "OBSERVER_READ_TOKEN=\r\nGRAFANA_PORT=3001", newline="")
    made = make_secrets(checkout)
    services = json.loads(compose().stdout)["services"]
    environment = services["observer"]["environment"]
    assert (environment["PGPASSWORD"], environment["OBSERVER_TOKEN"]) == ("a/b@c", "mine")
    assert environment["OBSERVER_READ_TOKEN"] == made["OBSERVER_READ_TOKEN"]
    assert services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"] == made["GRAFANA_PASSWORD"]
    assert services["grafana"]["ports"][0]["published"] == "3001"


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(checkout, compose, missing):
    (checkout / ".env").write_text("".join(f"{name}=x{name}\n" for name in SECRETS if name != missing))
    result = compose()
    assert result.returncode
    assert missing in result.stderr
    assert "run deploy/up.sh" in result.stderr


def test_every_service_is_on_loopback_with_a_volume_and_a_health_check(checkout, compose):
    make_secrets(checkout)
    services = json.loads(compose().stdout)["services"]
    assert set(services) == {"observer", "postgres", "prometheus-auth", "prometheus", "grafana"}
    assert "ports" not in services["postgres"]
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert any(volume["type"] == "volume" for volume in service["volumes"])
        assert all(Path(v["source"]).exists() and v["read_only"] for v in service["volumes"] if v["type"] == "bind")
        assert name in ("observer", "prometheus-auth") or service["healthcheck"]["test"]


def test_the_service_starts_in_its_container_environment_and_passes_the_image_health_check(
    checkout, compose, postgres_url
):
    secrets = make_secrets(checkout)
    environment = json.loads(compose().stdout)["services"]["observer"]["environment"]
    del environment["PGPASSWORD"]
    health_check = json.loads(re.search(r"^ +CMD (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])

    def health(port):
        env = {**os.environ, "OBSERVER_PORT": str(port)}
        return subprocess.run([sys.executable, *health_check[1:]], env=env, capture_output=True).returncode

    with server_process(env=environment | {"OBSERVER_DATABASE_URL": postgres_url}) as server:
        assert health(server.port) == 0
        as_prometheus = {"Authorization": f"Bearer {secrets['OBSERVER_READ_TOKEN']}"}
        assert server.http.get(f"{server.url}/metrics", headers=as_prometheus).status_code == 200


@pytest.mark.parametrize("token", ["a:b/c@d" * 3, "x" * 100])
def test_prometheus_requires_the_read_token(checkout, compose, tmp_path, token):
    """Runs the commands of both services outside their containers, with their paths moved into `tmp_path`."""
    (checkout / ".env").write_text(f"OBSERVER_READ_TOKEN={token}")
    make_secrets(checkout)
    services = json.loads(compose().stdout)["services"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def relocate_paths(arguments):
        moved = (argument.replace("/etc/prometheus-web", str(tmp_path)) for argument in arguments)
        return [argument.replace("/etc/prometheus", str(checkout / "deploy/prometheus")) for argument in moved]

    setup = services["prometheus-auth"]
    subprocess.run(
        [sys.executable, *relocate_paths(setup["entrypoint"][1:])], env=os.environ | setup["environment"], check=True
    )
    # The shipped configuration would look up the host `observer`.
    (tmp_path / "empty.yml").touch()
    options = [option for option in services["prometheus"]["command"] if option.startswith("--web.")]
    command = [require(shutil.which("prometheus"), "Prometheus"), "--config.file=empty.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", *relocate_paths(options)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:

        def get_status(auth):
            assert process.poll() is None, "Prometheus exited"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{address}/api/v1/query?query=up", auth=auth, trust_env=False).status_code

        try:
            grafana_password = services["grafana"]["environment"]["OBSERVER_READ_TOKEN"]
            wait_for(lambda: get_status(("observer", grafana_password)) == 200)
            assert (get_status(None), get_status(("observer", "wrong"))) == (401, 401)
        finally:
            process.kill()


def test_the_image_is_not_root_and_copies_only_what_the_context_lets_through():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert int(re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE)[-1]) > 0
    copied = {path for line in re.findall(r"^COPY (?!--)(.*)", dockerfile, re.M) for path in shlex.split(line)[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)


def run_up(checkout, compose_version, **variables):
    """Run up.sh against a fake `docker`, which appends its arguments to the file `calls`."""
    docker = checkout / "bin" / "docker"
    docker.parent.mkdir()
    docker.write_text(
        '#!/bin/sh\necho "$* token=${OBSERVER_TOKEN-unset}" >>calls\n'
        f'if [ "$2" = version ]; then echo {compose_version}; else echo "127.0.0.1:$4"; fi\n'
    )
    docker.chmod(0o755)
    env = {**os.environ, "PATH": f"{docker.parent}:{os.environ['PATH']}", **variables}
    return subprocess.run([checkout / "deploy/up.sh"], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("compose_version", ["2.7.0", "v2.40.3-desktop.1", "5.5.1", "dev"])
def test_up_starts_the_stack_without_the_shells_own_token(checkout, compose_version):
    result = run_up(checkout, compose_version, OBSERVER_TOKEN="another server's")
    assert result.returncode == 0, result.stderr
    assert "compose up --build --detach --wait token=unset" in (checkout / "calls").read_text().splitlines()
    assert "http://127.0.0.1:8470" in result.stdout
    assert not any(secret in result.stdout for secret in make_secrets(checkout).values())


@pytest.mark.parametrize("compose_version", ["1.29.2", "v2.6.1"])
def test_up_refuses_an_old_compose(checkout, compose_version):
    result = run_up(checkout, compose_version)
    assert result.returncode == 1
    assert f"2.7 or later is required, but `docker compose` is {compose_version}" in result.stderr
    assert "compose up" not in (checkout / "calls").read_text()


@pytest.mark.parametrize(
    ("settings", "expected_image"),
    [
        pytest.param("GRAFANA_PORT=3001", "postgres:18", id="new installation"),
        pytest.param("".join(f"{name}=x\n" for name in SECRETS), "postgres:17", id="installation of 0.1.0"),
        pytest.param("POSTGRES_MAJOR=18\n", "postgres:18", id="chosen version"),
    ],
)
def test_postgres_keeps_the_major_version_of_its_volume(checkout, compose, settings, expected_image):
    (checkout / ".env").write_text(settings)
    for _ in range(2):
        make_secrets(checkout)
        postgres = json.loads(compose().stdout)["services"]["postgres"]
        (volume,) = postgres["volumes"]
        assert postgres["image"] == expected_image
        assert (volume["source"], volume["target"]) == ("postgres", "/var/lib/postgresql/data")
        assert postgres["environment"]["PGDATA"] == volume["target"]


def test_the_alert_rules_pass_their_promtool_tests():
    promtool, rules = require(shutil.which("promtool"), "promtool"), ROOT / "deploy/prometheus"
    result = subprocess.run([promtool, "test", "rules", rules / "alerts.test.yml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    defined = set(re.findall(r"alert: (\w+)", (rules / "alerts.yml").read_text()))
    assert defined == set(re.findall(r"alertname: (\w+)$", (rules / "alerts.test.yml").read_text(), re.MULTILINE))
