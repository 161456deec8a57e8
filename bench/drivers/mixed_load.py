"""Simulates the customers, the approvers and the signing service of the mixed workload, and times their calls."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any

from bench.drivers.mixed_app import Case
from bench.drivers.mixed_clients import Client, UserTask
from bench.drivers.protocol import check

_POLL_INTERVAL_S = 0.02
_GROUPS = {"technician": ["it-desk"]}
# The third director never acts, so the other two decide the vote and that child is cancelled.
_ACTORS = ("engineer-manager", "engineer", "finance", "technical", "technician")


class EventCollector:
    """Collects outbox events. An event may arrive before a caller waits for it."""

    def __init__(self) -> None:
        self._futures: dict[tuple[str, str], asyncio.Future[dict]] = defaultdict(asyncio.Future)

    def record_event(self, type: str, data: dict[str, Any]) -> None:
        if not (future := self._futures[type, data["instanceID"]]).done():
            future.set_result(data)

    async def token(self, case: Case) -> str:
        return (await self._futures["case.external.waiting", case.id])["token"]

    async def end(self, case: Case) -> None:
        check("state", (await self._futures["instance.completed", case.id])["state"], "SUCCEEDED")


class LoadGenerator:
    def __init__(self, client: Client, events: EventCollector) -> None:
        self._client, self._events = client, events
        self.latencies_ms: dict[str, list[float]] = defaultdict(list)
        self.overhead_ms: list[float] = []

    async def run_concurrently(self, cases: Iterable[Case], in_flight: int) -> None:
        """Keep `in_flight` cases running, while each actor polls the inbox."""

        async def run_client(cases: Iterator[Case]) -> None:
            for case in cases:
                started_s = time.perf_counter()
                await self.start(case)
                await self.sign(case)
                await self._events.end(case)
                self.overhead_ms.append((time.perf_counter() - started_s - case.sleep_s) * 1000)
                await self.check_variables(case)

        async def poll_inbox(actor: str) -> None:
            while not clients.done():
                await self.complete_user_tasks(actor)
                await asyncio.sleep(_POLL_INTERVAL_S)

        shared = iter(cases)
        clients = asyncio.gather(*(run_client(shared) for _ in range(in_flight)))
        await asyncio.gather(clients, *map(poll_inbox, _ACTORS))
        await self.list()

    async def run_sequentially(self, case: Case) -> None:
        """Make one call at a time, and read an inbox only when its user task is due."""
        await self.start(case)
        await self.sign(case)
        employee = case.context.get("employee")
        actors_by_definition = {
            "expense": [f"{employee}-manager", employee, f"{employee}-manager", "finance", "technical"],
            "onboarding": ["technician"],
        }
        for actor in actors_by_definition.get(case.definition_id, ()):
            while not await self.complete_user_tasks(actor):
                pass
        await self._events.end(case)
        await self.check_variables(case)
        await self.list()

    async def start(self, case: Case) -> None:
        await self._time_call("start", self._client.start(case))

    async def sign(self, case: Case) -> None:
        if case.definition_id == "onboarding":
            await self._time_call("resume", self._client.resume(await self._events.token(case)))

    async def complete_user_tasks(self, actor: str) -> bool:
        groups = _GROUPS.get(actor, [])
        tasks = await self._time_call("inbox", self._client.inbox(actor, groups))
        acts = (self._client.act(task, *_choose_action(actor, task), actor, groups) for task in tasks)
        await asyncio.gather(*(self._time_call("act", act) for act in acts))
        return bool(tasks)

    async def check_variables(self, case: Case) -> None:
        context = await self._time_call("show", self._client.show(case.id))
        check(
            f"the variables of {case.id}",
            {name: context.get(name) for name in case.expected_variables},
            case.expected_variables,
        )

    async def list(self) -> None:
        check("instances are listed", await self._time_call("list", self._client.list()) > 0, True)

    def format_latencies(self) -> str:
        return (
            ", ".join(f"{name} {statistics.median(ms):.3g}" for name, ms in sorted(self.latencies_ms.items())) + " ms"
        )

    async def _time_call[T](self, name: str, call: Awaitable[T]) -> T:
        started_s = time.perf_counter()
        result = await call
        self.latencies_ms[name].append((time.perf_counter() - started_s) * 1000)
        return result


def _choose_action(actor: str, task: UserTask) -> tuple[str, Any]:
    if actor == "technician":
        return "issue", "laptop"
    if actor == task.context["employee"]:
        return "resubmit", {"amount": 7500}
    return "return" if task.context["amount"] > 8000 else "approve", None
