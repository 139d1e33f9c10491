import argparse
import contextlib
import importlib

from benchmarks.loads.rig import scratch_directory
from tests.support.databases import throwaway_postgres

parser = argparse.ArgumentParser(description="Put a load on a server that this command starts on loopback.")
parser.add_argument("load", choices=["fleet", "wide", "long", "shapes", "reads"])
parser.add_argument("--postgres", action="store_true", help="use a throwaway PostgreSQL in place of SQLite")
parser.add_argument("--workers", type=int, help="server processes; needs --postgres")
parser.add_argument("--writers", type=int, default=1000, help="for fleet")
parser.add_argument("--seconds", type=int, default=330, help="for fleet; the default is long enough to include sealing")
parser.add_argument("--unpaced", action="store_true", help="for fleet: ignore the pause that the server asks for")
options = parser.parse_args()
options.serve = ["--workers", options.workers] if options.workers else []

with scratch_directory() as directory, throwaway_postgres() if options.postgres else contextlib.nullcontext() as url:
    options.database_url = url
    importlib.import_module(f"benchmarks.loads.{options.load}").measure(directory, options)
