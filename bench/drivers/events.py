"""A backlog of outbox events, posted to a receiver on loopback in the same process."""

import asyncio
import contextlib
import time

import towpath as tp
from bench.drivers import databases
from bench.drivers.protocol import Load, Result, check, serve
from tests.support.webhook_sink import Request, Sink

_PING = {
    "id": "ping",
    "nodes": {"start": {"nodeType": "START"}, "end": {"nodeType": "END"}},
    "edges": [{"sourceNodeID": "start", "destinationNodeID": "end"}],
}


async def _measure_events_per_s(count: int) -> float:
    all_received, secret = asyncio.Event(), tp.OutboxSigner.new_secret()

    def handle_request(request: Request) -> int:
        if len(sink.requests) == count:
            all_received.set()
        return 200

    with databases.create_sqlite_file() as path, contextlib.closing(await Sink().listen()) as sink:
        sink.get_status = handle_request
        app = tp.App(path, work=False, outbox_signer=tp.OutboxSigner(secret))
        app.outbox.post_to("bench", sink.url)
        async with app:
            await app.deploy(_PING)
            runs = await asyncio.gather(*(app.start("ping") for _ in range(count)))
        app.work, started_s = True, time.perf_counter()
        async with app, asyncio.timeout(120):
            await all_received.wait()
        duration_s = time.perf_counter() - started_s
        async with tp.App(path, work=False) as reader:
            check("events left", (await reader.outbox.events()).items, [])
    received_ids = sorted(event["data"]["instanceID"] for event in sink.verify_accepted(secret))
    check("signed events", received_ids, sorted(run.id for run in runs))
    return count / duration_s


def run(load: Load) -> Result:
    return Result(max(asyncio.run(_measure_events_per_s(load.shape[1])) for _ in range(load.rounds)))


if __name__ == "__main__":
    serve("Towpath", run)
