"""A fresh database for each test: SQLite, and a throwaway PostgreSQL, behind PgBouncer on request."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

# Discarding after every transaction makes any reliance on session state fail at once, and not only under load.
PGBOUNCER_CONFIG = """
[databases]
* = host={postgres_directory}
[pgbouncer]
unix_socket_dir = {directory}
listen_port = 5432
auth_type = trust
auth_file = {directory}/users
pool_mode = transaction
server_reset_query = DISCARD ALL
server_reset_query_always = 1
server_round_robin = 1
max_client_conn = 300
"""


def pytest_addoption(parser):
    parser.addoption("--pgbouncer", action="store_true", help="Run only the PostgreSQL tests, through PgBouncer.")


def pytest_collection_modifyitems(config, items):
    def uses_postgres(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "postgres_url" in item.fixturenames or parameters.get("database_url") == "postgresql"

    if config.getoption("--pgbouncer"):
        config.hook.pytest_deselected(items=[item for item in items if not uses_postgres(item)])
        items[:] = filter(uses_postgres, items)


def require(found, what):
    """Skip where a program is not installed, but never in CI."""
    if found:
        return found
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed, and CI must test with it")
    pytest.skip(f"{what} is not installed")


def postgres_program(name):
    found = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}")) or [shutil.which(name)]
    return found[-1]


@contextlib.contextmanager
def create_server_directory():
    """Yields a temporary directory, and the user to run a server as: neither program runs as root."""
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="observer-pg-") as directory:
        if user:
            shutil.chown(directory, user)
        yield directory, user


@contextlib.contextmanager
def throwaway_postgres(*options):
    """Yields the URL of a new server that listens only on a socket in its own directory."""
    with create_server_directory() as (directory, user):
        data = Path(directory, "data")

        def run(program, *arguments):
            command = [postgres_program(program), "-D", data, *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, capture_output=True)

        run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        settings = " ".join([f"-k {directory} -c listen_addresses='' -c max_connections=300", *options])
        run("pg_ctl", "-o", settings, "-l", f"{directory}/log", "-w", "start")
        try:
            yield f"postgresql://postgres@/postgres?host={directory}"
        finally:
            run("pg_ctl", "-m", "immediate", "-w", "stop")


@pytest.fixture(scope="session")
def postgres():
    require(postgres_program("initdb"), "PostgreSQL")
    with throwaway_postgres("-c fsync=off") as url:
        yield url


@pytest.fixture(scope="session")
def pgbouncer_directory(postgres):
    """The socket directory of a PgBouncer in transaction mode, in front of every database of `postgres`."""
    from tests.support.servers import wait_for

    program = require(shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"), "PgBouncer")
    with create_server_directory() as (directory, user):
        config = PGBOUNCER_CONFIG.format(directory=directory, postgres_directory=postgres.partition("host=")[2])
        Path(directory, "pgbouncer.ini").write_text(config)
        Path(directory, "users").write_text('"postgres" ""\n')
        with subprocess.Popen([program, "--quiet", "pgbouncer.ini"], user=user, cwd=directory) as process:
            try:
                wait_for(lambda: Path(directory, ".s.PGSQL.5432").exists() or process.poll() is not None)
                yield directory
            finally:
                process.kill()


@pytest.fixture
def postgres_url(request):
    """A new database; or, emptied first, the one that OBSERVER_TEST_DATABASE_URL names, such as a Citus cluster."""
    import psycopg
    from sqlalchemy import make_url

    if given := os.environ.get("OBSERVER_TEST_DATABASE_URL"):
        with psycopg.connect(given, autocommit=True) as admin:
            for table in ("runs", "deleted_runs"):
                if admin.execute("SELECT to_regclass(%s)", [table]).fetchone()[0]:
                    admin.execute(f"DELETE FROM {table}")
        yield given
        return
    name, postgres = f"observer_test_{uuid.uuid4().hex}", request.getfixturevalue("postgres")
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        url = make_url(postgres).set(database=name)
        if request.config.getoption("--pgbouncer"):
            url = url.update_query_dict({"host": request.getfixturevalue("pgbouncer_directory")})
        yield url.render_as_string(hide_password=False)
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """None stands for SQLite in the data directory."""
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
