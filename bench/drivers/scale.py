"""Many instances at once.

`childrenN` is a parent of N children, `signalN` a signal to N instances, `waitsN` a send among N waits, and `timersN`
N timers due together. `fillN` leaves N instances waiting, and `memoryN` is a worker that wakes a tenth of those.
"""

import asyncio
import itertools
import resource
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import towpath as tp
from bench.drivers import databases, workloads
from bench.drivers.protocol import Load, Result, check, serve

_START_BATCH_SIZE = 2000
_SENDS_PER_ROUND = 300


def _build_single_node_definition(id: str, node: dict[str, Any]) -> dict[str, Any]:
    """A definition with one node between its start and its end."""
    one_task = workloads.build_definition("seq", 1)
    return one_task | {"id": id, "nodes": one_task["nodes"] | {"t0": node}}


async def _start_waiting(app: tp.App, count: int, event_type: str, name: str = "waiting", **config: str) -> None:
    await app.deploy(
        _build_single_node_definition(name, {"nodeType": "EVENT", "eventType": event_type, "config": config})
    )
    for first in range(0, count, _START_BATCH_SIZE):
        numbers = range(first, min(first + _START_BATCH_SIZE, count))
        await asyncio.gather(*(app.start(name, {"key": n}, id=f"{name}{n}") for n in numbers))


async def _wait_until_finished(app: tp.App, definition_id: str) -> None:
    while (await app.instances(state="WAITING", definition_id=definition_id, limit=1)).items:
        await asyncio.sleep(0.02)


async def _measure_ms(call: Awaitable[object]) -> float:
    started_s = time.perf_counter()
    await call
    return (time.perf_counter() - started_s) * 1000


async def _measure_children(app: tp.App, size: int, load: Load) -> Result:
    """Microseconds a child, from the parent's start to its result."""
    spec = {"definitionID": "p", "forEach": "items", "itemVariable": "i", "output": "i"}
    await app.deploy(
        _build_single_node_definition(
            "parent", {"nodeType": "SUBPROCESS", "config": {"children": [spec], "resultVariable": "r"}}
        )
    )

    async def run_parent() -> None:
        parent = await app.start("parent", {"items": list(range(size))})
        check("results", (await parent.result()).context["r"], list(range(1, size + 1)))

    async def run_round() -> float:
        durations_ms = [await _measure_ms(run_parent())]
        while sum(durations_ms) < load.round_s * 1000:
            durations_ms.append(await _measure_ms(run_parent()))
        return statistics.mean(durations_ms) * 1000 / size

    return Result(min([await run_round() for _ in range(load.rounds)]), f"among {size:,}")


async def _measure_signal(app: tp.App, size: int, load: Load) -> Result:
    """The longest that a one-task instance takes, in milliseconds, while the signal is sent and applied."""
    await _start_waiting(app, size, "SIGNAL", signalName="go")

    async def run_small_instance() -> None:
        check("result", (await (await app.start("p", {"i": 0})).result()).context, {"i": 1})

    async def broadcast() -> None:
        await app.signal("go")
        await _wait_until_finished(app, "waiting")

    broadcasting, durations_ms = asyncio.create_task(_measure_ms(broadcast())), []
    while not broadcasting.done():
        durations_ms.append(await _measure_ms(run_small_instance()))
    for number in range(0, size, max(1, size // 500)):
        check("state", (await app.run(f"waiting{number}").instance()).state, "SUCCEEDED")
    others = f"median {statistics.median(durations_ms):.0f} ms of {len(durations_ms)}"
    return Result(max(durations_ms), f"{others}; the signal took {broadcasting.result() / 1000:.1f} s")


async def _measure_send(app: tp.App, size: int, load: Load) -> Result:
    """The median send in microseconds. Each consumed subscription is replaced outside the timed section."""
    await _start_waiting(app, size, "MESSAGE", messageName="paid", correlationKey="key")
    keys = (number * 7919 % size for number in itertools.count())  # A prime stride spreads them over the table.

    async def send(key: int) -> None:
        check("outcome", (await app.send("paid", key=key)).outcome, "delivered")

    async def run_round() -> float:
        durations_ms = []
        for key in itertools.islice(keys, _SENDS_PER_ROUND):
            durations_ms.append(await _measure_ms(send(key)))
            await app.start("waiting", {"key": key})
        return statistics.median(durations_ms) * 1000

    return Result(min([await run_round() for _ in range(load.rounds)]), f"among {size:,}")


async def _measure_timers(app: tp.App, size: int, load: Load) -> Result:
    """Seconds from the opening of a worker, with nothing in its cache, until the last instance has ended."""
    await app.close()
    await app.open(work=False)
    await _start_waiting(app, size, "TIMER", "due", timerDate="2020-01-01T00:00:00Z")
    await app.close()
    started_cpu_s = time.perf_counter()
    await app.open(work=True)
    await _wait_until_finished(app, "due")
    duration_s = time.perf_counter() - started_cpu_s
    counts = next(each for each in await app.overview.definitions() if each.id == "due")
    check("instances that succeeded", counts.states["SUCCEEDED"], size)
    return Result(duration_s)


async def _fill(app: tp.App, size: int, load: Load) -> Result:
    return Result(
        await _measure_ms(_start_waiting(app, size, "MESSAGE", messageName="paid", correlationKey="key")) / 1000
    )


async def _measure_memory(app: tp.App, size: int, load: Load) -> Result:
    """The peak resident megabytes. Each instance that is woken is replaced, which fills the cache."""

    async def run_client(keys: range) -> None:
        for key in keys:
            check("outcome", (await app.send("paid", key=key)).outcome, "delivered")
            await app.start("waiting", {"key": key})

    await asyncio.gather(*(run_client(range(first * 10, size, load.in_flight * 10)) for first in range(load.in_flight)))
    return Result(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


_KINDS: dict[str, Callable[[tp.App, int, Load], Awaitable[Result]]] = {
    "children": _measure_children,
    "signal": _measure_signal,
    "waits": _measure_send,
    "timers": _measure_timers,
    "fill": _fill,
    "memory": _measure_memory,
}


async def _run(load: Load) -> Result:
    kind, size = load.shape
    with databases.create_sqlite_file(load.database) as url:
        app = tp.App(url)

        @app.task
        async def work(i: int) -> int:
            return i + 1

        async with app:
            await app.deploy(workloads.build_definition("seq", 1))
            return await _KINDS[kind](app, size, load)


if __name__ == "__main__":
    serve("Towpath", lambda load: asyncio.run(_run(load)))
