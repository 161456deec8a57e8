"""`make chaos`. Exits with 1 on a finding, and then keeps the logs and a dump of the database."""

import argparse
import asyncio
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.checker import check_run
from tests.chaos.runner import ChaosOptions, ChaosRun
from tests.support.postgres import ScratchPostgres, find_binary_directory

_MAX_PRINTED_FINDINGS = 30


def main():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--orders", type=int, default=ChaosOptions.order_count)
    parser.add_argument(
        "--seconds", type=float, default=ChaosOptions.duration_s, help="duration of the order submissions"
    )
    options = parser.parse_args()
    if options.orders < 1:
        parser.error("--orders must be at least 1")
    if not find_binary_directory():
        parser.error("PostgreSQL is not installed: there is no initdb")
    # So that the server and the workers do not outlive a run that receives SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_directory, start_s = Path(tempfile.mkdtemp(prefix="towpath-chaos-")), time.monotonic()
    print(f"Seed {options.seed}, {options.orders:,} orders, logs in {log_directory}", flush=True)
    with ScratchPostgres(fsync="on") as server:
        run = ChaosRun(server, log_directory, options.seed, ChaosOptions(options.orders, options.seconds))
        asyncio.run(run.run())
        report = check_run(run.rows, run.client_logs)
        if findings := run.findings + report.findings:
            subprocess.run(
                [find_binary_directory() / "pg_dump", "--file", log_directory / "dump.sql", server.url], check_run=True
            )
            shutil.copy(server.directory / "log", log_directory / "postgres.log")
        else:
            shutil.rmtree(log_directory)
    for title, counts in ("Faults", run.faults), ("Checked", report.checked):
        print(title, *(f"{count:9,}  {label}" for label, count in sorted(counts.items())), sep="\n")
    print(
        f"{len(findings):,} findings in {time.monotonic() - start_s:.0f} s", *findings[:_MAX_PRINTED_FINDINGS], sep="\n"
    )
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
