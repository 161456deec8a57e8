"""Runs drivers, one at a time and each in its own process."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from bench.drivers.protocol import Load, Result
from tests.support.postgres import ScratchPostgres, find_binary_directory

_BENCH_DIRECTORY = Path(__file__).parent
_DRIVER_TIMEOUT_S = 900


class BenchmarkUnavailable(Exception):
    """This machine lacks something that the benchmark needs."""


class Bench:
    def __init__(self, directory: Path, round_s: float, rounds: int) -> None:
        self._directory = directory
        self._defaults = {"round_s": round_s, "rounds": rounds}
        self._results: dict[tuple[str, int | None, Load], Result] = {}
        self._postgres_url = os.environ.get("BENCH_PG_URL")
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def run(self, driver: str, *, flush_delay_us: int | None = None, **fields: Any) -> Result:
        """Run a module of bench.drivers on a `Load` of these fields. Any `flush_delay_us` preloads flushes.c."""
        load = Load(**self._defaults | fields)
        key = (driver, flush_delay_us, load)
        if key not in self._results:
            preload = {} if flush_delay_us is None else {"LD_PRELOAD": str(self._compile_flush_shim(flush_delay_us))}
            server = {"BENCH_PG_URL": self._postgres()} if load.store == "postgres" else {}
            output = subprocess.check_output(
                [sys.executable, "-m", f"bench.drivers.{driver}", msgspec.json.encode(load).decode()],
                cwd=_BENCH_DIRECTORY.parent,
                env=os.environ | preload | server,
                timeout=_DRIVER_TIMEOUT_S,
            )
            self._results[key] = msgspec.json.decode(output, type=Result)
        return self._results[key]

    def run_peers(self, **options: Any) -> list[Result]:
        return [self.run(driver, **options) for driver in ("spiff", "dbos")]

    def run_fastest_peer(self, **options: Any) -> Result:
        return max(self.run_peers(**options), key=lambda result: result.value)

    def create_large_database(self) -> str:
        """A SQLite file with a million instances that wait for a message, each started for real."""
        path = str(self._directory / "million.db")
        self.run("scale", workload="fill1000000", database=path)
        return path

    def _postgres(self) -> str:
        """One server for every engine."""
        if not self._postgres_url:
            if not find_binary_directory():
                raise BenchmarkUnavailable("needs PostgreSQL installed, or BENCH_PG_URL")
            self._postgres_url = self._cleanup.enter_context(ScratchPostgres(fsync="on")).url
        return self._postgres_url

    def _compile_flush_shim(self, delay_us: int) -> Path:
        if sys.platform != "linux" or not shutil.which("cc"):
            raise BenchmarkUnavailable("needs Linux and a C compiler")
        library = self._directory / f"flushes{delay_us}.so"
        if not library.exists():
            flags = ["-O2", "-shared", "-fPIC", f"-DDELAY_US={delay_us}"]
            subprocess.check_call(["cc", *flags, "-o", library, _BENCH_DIRECTORY / "flushes.c"])
        return library
