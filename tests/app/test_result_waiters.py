"""Waiting for results that another process produces."""

import asyncio

import towpath as tp
from towpath.services import result_waiters

PING = {
    "id": "ping",
    "nodes": {"start": {"nodeType": "START"}, "end": {"nodeType": "END"}},
    "edges": [{"sourceNodeID": "start", "destinationNodeID": "end"}],
}


async def test_result_waiters_are_polled_in_batches_without_starvation(db_url, monkeypatch):
    monkeypatch.setattr(result_waiters, "_POLL_BATCH_SIZE", 3)
    async with tp.App(db_url) as app:
        await app.deploy(PING)
        waiters = result_waiters.ResultWaiters(app.session().database)
        absent = [waiters.add(f"absent-{number}") for number in range(3)]
        ended = [waiters.add(run.id) for run in await asyncio.gather(*(app.start("ping") for _ in range(4)))]

        done_counts = []
        for _ in range(3):
            await waiters.poll_once()
            done_counts.append(sum(waiter.done() for waiter in ended))
        assert done_counts == [0, 3, 4]
        assert not any(waiter.done() for waiter in absent)

        await app.start("ping", id="absent-1")
        await waiters.poll_once()
        assert [waiter.done() for waiter in absent] == [False, True, False]
