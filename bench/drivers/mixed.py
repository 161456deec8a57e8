"""The three examples mixed. The workload names the interface and the number of cases, as in http900."""

import asyncio
import contextlib
import json
import logging
import os
import re
import secrets
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import towpath as tp
from bench.drivers import databases
from bench.drivers.mixed_app import DEFINITIONS, EVENTS, build_case, create_app
from bench.drivers.mixed_clients import TOWPATH, Client, CommandLineClient, HttpClient, LibraryClient
from bench.drivers.mixed_load import EventCollector, LoadGenerator
from bench.drivers.protocol import Load, Result, check, serve
from tests.support.webhook_sink import Request, Sink

_SEQUENTIAL_CASE_COUNT = 12
_CONNECTIONS = 32
_TIMEOUT_S = 300


def run(load: Load) -> Result:
    logging.getLogger("towpath").setLevel(logging.ERROR)  # Every order's first charge fails.
    with databases.create_postgres_database() if load.store == "postgres" else databases.create_sqlite_file() as url:
        return asyncio.run(_measure(url, load))


async def _measure(url: str, load: Load) -> Result:
    interface, cases = load.shape
    async with asyncio.timeout(_TIMEOUT_S):
        async with tp.App(url, work=False) as app:
            for definition in DEFINITIONS:
                await app.deploy(definition)
        result = await {"library": _measure_library, "http": _measure_http, "cli": _measure_cli}[interface](
            url, cases, load.in_flight
        )
        await _check_stored(url, cases)
    return result


async def _measure_library(url: str, cases: int, in_flight: int) -> Result:
    app, events = create_app(url), EventCollector()

    @app.on(*EVENTS)
    async def record_event(event: tp.OutboxEvent) -> None:
        events.record_event(event.type, event.data)

    async with app:
        return await _run_sequential_then_concurrent(LibraryClient(app), events, cases, in_flight, time.process_time)


async def _measure_http(url: str, cases: int, in_flight: int) -> Result:
    events, token, secret = EventCollector(), secrets.token_hex(16), tp.OutboxSigner.new_secret()
    settings = {"TOWPATH_TOKEN": token, "TOWPATH_INBOUND_SECRET": secret}
    async with _run_command(["serve", "--port", "0", "--db", url], events, settings) as (pid, first_line):
        with ThreadPoolExecutor(_CONNECTIONS) as threads:
            client = HttpClient(re.search(r"http://([\d.:]+)", first_line)[1], token, tp.OutboxSigner(secret), threads)
            return await _run_sequential_then_concurrent(
                client, events, cases, in_flight, lambda: _read_cpu_time_s(pid)
            )


async def _measure_cli(url: str, cases: int, in_flight: int) -> Result:
    """A process for each call is too slow for many cases, so the library starts and finishes the background load."""
    events = EventCollector()
    async with _run_command(["worker", "--db", url], events, {}) as (pid, _), tp.App(url, work=False) as app:
        library, commands = LoadGenerator(LibraryClient(app), events), LoadGenerator(CommandLineClient(url), events)
        background_cases, started_cpu_s = [build_case(number) for number in range(3, cases)], _read_cpu_time_s(pid)
        await asyncio.gather(*map(library.start, background_cases))
        for number in range(3):
            await commands.run_sequentially(build_case(number, employee="sales-rep"))
        await library.run_concurrently(background_cases, in_flight)  # A repeated start is idempotent.
        cpu_time_ms = (_read_cpu_time_s(pid) - started_cpu_s) * 1000 / cases
    every_call_ms = [ms for calls in commands.latencies_ms.values() for ms in calls]
    return Result(
        statistics.median(every_call_ms), f"{commands.format_latencies()}; worker {cpu_time_ms:.2g} ms CPU a case"
    )


async def _run_sequential_then_concurrent(
    client: Client, events: EventCollector, cases: int, in_flight: int, read_cpu_time_s: Callable[[], float]
) -> Result:
    sequential, concurrent = LoadGenerator(client, events), LoadGenerator(client, events)
    await sequential.run_concurrently(map(build_case, range(_SEQUENTIAL_CASE_COUNT)), 1)
    started_s, started_cpu_s = time.perf_counter(), read_cpu_time_s()
    await concurrent.run_concurrently(map(build_case, range(_SEQUENTIAL_CASE_COUNT, cases)), in_flight)
    count = cases - _SEQUENTIAL_CASE_COUNT
    rate, cpu_time_ms = count / (time.perf_counter() - started_s), (read_cpu_time_s() - started_cpu_s) * 1000 / count
    notes = [
        f"{cpu_time_ms:.2g} ms CPU a case",
        f"{statistics.median(concurrent.overhead_ms):.0f} ms overhead",
        concurrent.format_latencies(),
        f"sequential: {statistics.median(sequential.overhead_ms):.0f} ms overhead",
        sequential.format_latencies(),
    ]
    return Result(rate, "; ".join(notes))


@contextlib.asynccontextmanager
async def _run_command(
    arguments: list[str], events: EventCollector, settings: dict[str, str]
) -> AsyncIterator[tuple[int, str]]:
    """Run the app under that command, with its outbox posting to `events`. Yields its process ID and its log."""

    def handle_request(request: Request) -> int:
        event = json.loads(request.body)
        events.record_event(event["type"], event["data"])
        return 204

    with contextlib.closing(await Sink().listen()) as sink, tempfile.NamedTemporaryFile() as log:
        sink.get_status = handle_request
        command = [*TOWPATH, *arguments, "bench.drivers.mixed_app:app"]
        with subprocess.Popen(
            command, env=os.environ | settings | {"BENCH_RECEIVER_URL": sink.url}, stderr=log
        ) as process:
            try:
                while "task types" not in (text := Path(log.name).read_text()):
                    check(f"the exit status after {text!r}", process.poll(), None)
                    await asyncio.sleep(0.02)
                yield process.pid, text
            finally:
                process.kill()  # Acknowledged calls must survive SIGKILL.


def _read_cpu_time_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def _check_stored(url: str, cases: int) -> None:
    case_counts = Counter(build_case(number).definition_id for number in range(cases))
    claims, hires = case_counts["expense"], case_counts["onboarding"]
    succeeded = {**case_counts, "director-vote": 2 * claims, "equipment": hires, "account": 2 * hires}
    expected = {(id, "SUCCEEDED"): count for id, count in succeeded.items()} | {("director-vote", "CANCELLED"): claims}
    actual, cursor = Counter(), None
    async with tp.App(url, work=False) as app:
        while not actual or cursor:
            page = await app.instances(cursor=cursor)
            actual.update((item.definition_id, item.state) for item in page.items)
            cursor = page.next_cursor
    check("stored instances", dict(actual), expected)


if __name__ == "__main__":
    serve("Towpath", run)
