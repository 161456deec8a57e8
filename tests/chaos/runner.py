"""A chaos run: workers and clients on a scratch server, with faults injected in a seeded order."""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import towpath as tp
from tests.chaos import workload
from tests.chaos.proxy import COMMIT_LATE, COMMIT_LOST, REPLY_LOST, Proxy
from tests.support.flows import TIMEOUT_S, wait_until
from tests.support.processes import Processes
from tests.support.rows import Rows

WORKER_COUNT, CLIENT_COUNT = 3, 2


@dataclass
class ChaosOptions:
    order_count: int = 20_000
    duration_s: float = 100
    """The duration over which the orders are submitted, if the machine is fast enough."""
    lease_s: float = 2
    max_fault_interval_s: float = 1.5
    """The maximum delay between two faults."""


class ChaosRun:
    def __init__(self, server, log_directory, seed, options):
        self._server, self._log_directory, self._seed, self._options = server, log_directory, seed, options
        self._rng, self._processes = random.Random(seed), Processes()
        self._programs, self._running, self._resume_tasks = {}, {}, {}
        self.rows = Rows(server.url)
        self.client_logs = [log_directory / f"client-{number}.log" for number in range(CLIENT_COUNT)]
        self.faults = Counter()
        self.findings = []
        """Process exits that no injected fault explains."""

    async def run(self):
        async with tp.App(self._server.url, work=False) as app:
            for definition in workload.DEFINITIONS:
                await app.deploy(definition)
        async with Proxy(self._server.port, self.faults) as self._proxy:
            try:
                self._start_processes()
                await wait_until(lambda: self.rows.count("leases") == WORKER_COUNT and self.rows.count("instances"))
                await self._inject_faults()
                await self._wait_until_idle()
                await self._stop_workers()
            finally:
                for resume_task in self._resume_tasks.values():
                    resume_task.cancel()
                self._processes.kill_all()

    def _start_processes(self):
        options, url = self._options, self._proxy.url
        for number in range(WORKER_COUNT):
            self._start(f"worker {number}", workload.run_worker, url, self._log_directory, self._seed, options.lease_s)
        start_s, step_s = time.time(), options.duration_s / options.order_count
        for number, log in enumerate(self.client_logs):
            due_by_order = {
                f"order-{n}": start_s + n * step_s for n in range(number, options.order_count, CLIENT_COUNT)
            }
            self._start(f"client {number}", workload.run_client, url, log, self._seed, due_by_order)

    def _start(self, name, *program):
        self._programs[name], self._running[name] = program, self._processes.start(*program)

    def _list_running(self, role):
        return [name for name, process in self._running.items() if role in name and process.exitcode is None]

    async def _inject_faults(self):
        """Complete each cycle of faults, so that even the shortest run has all of them."""
        faults = [
            self._kill_worker,
            self._kill_client,
            self._suspend_worker,
            self._abort_connections,
            self._terminate_backends,
            self._crash_server,
        ]
        faults += [self._queue_commit_faults] * 2
        deadline_s = time.monotonic() + 5 * self._options.duration_s + TIMEOUT_S
        while not self.faults or (self._list_running("client") and time.monotonic() < deadline_s):
            for fault in self._rng.sample(faults, len(faults)):
                await asyncio.sleep(self._rng.uniform(0.3, 1) * self._options.max_fault_interval_s)
                await fault(random.Random(self._rng.random()))
        await asyncio.gather(*self._resume_tasks.values())
        await wait_until(lambda: not self._proxy.commit_faults)

    async def _kill(self, role, rng):
        if names := self._list_running(role):
            name = rng.choice(names)
            if resume_task := self._resume_tasks.pop(name, None):
                resume_task.cancel()
            self._running[name].kill()
            await self._processes.wait_for_exit_code(self._running[name])
            self._start(name, *self._programs[name])
            self.faults[f"{role} killed"] += 1

    def _send_signal(self, name, number):
        # A process that has exited unexpectedly becomes a finding at the end.
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._running[name].pid, number)

    async def _kill_worker(self, rng):
        await self._kill("worker", rng)

    async def _kill_client(self, rng):
        await self._kill("client", rng)

    async def _suspend_worker(self, rng):
        async def resume_later(name):
            await asyncio.sleep(rng.uniform(1.5, 3.5) * self._options.lease_s)
            self._send_signal(name, signal.SIGCONT)
            del self._resume_tasks[name]

        if names := [name for name in self._list_running("worker") if name not in self._resume_tasks]:
            name = rng.choice(names)
            self._send_signal(name, signal.SIGSTOP)
            self._resume_tasks[name] = asyncio.create_task(resume_later(name))
            self.faults["worker stopped past its lease"] += 1

    async def _abort_connections(self, _):
        self.faults["connection cut"] += self._proxy.abort_connections()

    async def _queue_commit_faults(self, rng):
        self._proxy.commit_faults += rng.sample([REPLY_LOST, REPLY_LOST, COMMIT_LOST, COMMIT_LATE] * 2, 8)

    async def _terminate_backends(self, _):
        sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'towpath'"
        self.faults["backend terminated"] += sum(
            is_terminated for (is_terminated,) in await asyncio.to_thread(self.rows, sql)
        )

    async def _crash_server(self, rng):
        await asyncio.to_thread(self._server.crash)
        await asyncio.sleep(rng.uniform(0, 1.5) * self._options.lease_s)
        await asyncio.to_thread(self._server.start)
        self.faults["server stopped in immediate mode"] += 1

    async def _wait_until_idle(self):
        """Return when no work remains, or after `TIMEOUT_S` without a step. The checker reports unfinished work."""
        step_count, last_progress_s = None, time.monotonic()
        while time.monotonic() < last_progress_s + TIMEOUT_S:
            busy = self._list_running("client") or await asyncio.to_thread(self._has_work)
            if not busy:
                return
            if (current_count := await asyncio.to_thread(self.rows.count, "history")) != step_count:
                step_count, last_progress_s = current_count, time.monotonic()
            await asyncio.sleep(self._options.max_fault_interval_s / 2)

    def _has_work(self):
        # Leases of dead workers count as work, because only a live worker can remove them.
        return self.rows.count_remaining_work() or self.rows.count("leases") > WORKER_COUNT

    async def _stop_workers(self):
        for name in self._list_running(""):
            self._running[name].terminate()
        for name, process in self._running.items():
            if code := await self._processes.wait_for_exit_code(process):
                self.findings.append(f"{name} ended with {code}")
