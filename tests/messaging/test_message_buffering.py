"""How long a buffered message stays available, and buffered messages that start instances."""

import asyncio

import pytest

import towpath as tp
from tests.support.flows import build_event, build_sequence, deploy_and_start, wait_for_context, wait_until
from tests.support.messaging import (
    HOUR_MS,
    FakeClock,
    build_message_event,
    build_throw_event,
    get_context,
    run_due_work,
    set_start_trigger,
)

DAY_MS = 24 * HOUR_MS
LATE_WAIT = build_sequence(delay=build_event("TIMER", timerDuration="P3D"), paid=build_message_event(key="order"))
IMMEDIATE_WAIT = build_sequence("immediate", paid=build_message_event(key="order"))


def build_order_flow(id="flow", **nodes):
    return set_start_trigger(
        build_sequence(id, **nodes or {"finish": build_message_event("finish")}), "MESSAGE", messageName="order"
    )


async def list_payloads(app, expired=False):
    return [item.payload for item in (await app.kept_messages(expired=expired)).items]


async def list_live_runs(app, definition_id="flow"):
    await run_due_work(app)
    return [app.run(item.id) for item in (await app.instances(definition_id=definition_id, state="WAITING")).items]


async def cancel_each_live_run(app, definition_id="flow"):
    """Returns the start payloads in order, and checks that only one instance is live at a time."""
    payloads = []
    while runs := await list_live_runs(app, definition_id):
        [run] = runs
        payloads.append((await get_context(run))["cause"])
        await run.cancel()
    return payloads


@pytest.mark.parametrize(("ttl", "expected"), [(None, "early"), ("P1D", None)])
async def test_only_message_without_ttl_is_retained_past_expiry_for_earlier_instance(app, ttl, expected):
    clock = FakeClock(app)
    async with app:
        await app.send("paid", key=1, payload="early", ttl=ttl)
        clock.now_ms += DAY_MS - 1
        earlier = await deploy_and_start(app, LATE_WAIT, {"order": 1})
        clock.now_ms += 1
        later = await deploy_and_start(app, IMMEDIATE_WAIT, {"order": 1})
        clock.now_ms += 400 * DAY_MS
        await run_due_work(app)
        assert [(await get_context(run)).get("got") for run in (earlier, later)] == [expected, None]


async def test_message_is_listed_as_expired_only_once_nothing_can_receive_it(app):
    clock = FakeClock(app)
    async with app:
        await app.deploy(build_order_flow())
        earlier = app.run((await app.send("order", key=1)).instance_ids[0])
        for payload in ("second start", "third start"):
            await app.send("order", key=1, payload=payload)
        await app.send("paid", key=1, payload="retained")
        await app.send("paid", key=1, payload="strict", ttl="P1D")
        clock.now_ms += 2 * DAY_MS
        assert await list_payloads(app) == ["retained", "third start", "second start"]
        assert await list_payloads(app, expired=True) == ["strict"]
        await earlier.cancel()
        await run_due_work(app)
        assert await list_payloads(app) == ["third start"]
        assert await list_payloads(app, expired=True) == ["strict", "retained"]


async def test_message_without_key_expires_after_a_day(app):
    clock = FakeClock(app)
    async with app:
        run = await deploy_and_start(
            app, build_sequence(delay=build_event("TIMER", timerDuration="P3D"), paid=build_message_event())
        )
        await app.send("paid", payload="early")
        clock.now_ms += 3 * DAY_MS
        await run_due_work(app)
        assert (await get_context(run), await list_payloads(app, expired=True)) == ({}, ["early"])


async def test_pruning_keeps_thrown_message_for_late_child_of_earlier_instance(app, rows):
    clock = FakeClock(app)
    child = {"definitionID": "flow", "inherit": True}
    spawn = {"nodeType": "SUBPROCESS", "config": {"children": [child], "join": "none"}}
    async with app:
        await app.deploy(LATE_WAIT)
        parent = await deploy_and_start(
            app, build_sequence("parent", delay=build_event("TIMER", timerDuration="P3D"), spawn=spawn), {"order": 1}
        )
        await deploy_and_start(
            app,
            build_sequence("payer", pay=build_throw_event(build_message_event(key="order"), "sum")),
            {"order": 1, "sum": 5},
        )
        await app.send("paid", key=2, id="unclaimed")
        await app.send("paid", key=3, ttl="P1D")
        await run_due_work(app)
        pruned_counts = []
        for _ in range(2):
            clock.now_ms += 3 * DAY_MS
            pruned_counts.append((await app.prune(0, refuse_ids_for=0)).expired_messages)
            with pytest.raises(tp.DuplicateMessage):
                await app.send("paid", key=2, id="unclaimed")
            await run_due_work(app)
        [summary] = (await parent.children()).items
        assert (await wait_for_context(app.run(summary.id)))["got"] == {"sum": 5}
        await deploy_and_start(app, IMMEDIATE_WAIT, {"order": 9})
        pruned_counts.append((await app.prune(0, refuse_ids_for=0)).expired_messages)
    assert (pruned_counts, rows.count("messages"), rows.count("message_ids")) == ([1, 0, 1], 0, 0)


async def test_message_routed_after_expiry_skips_later_instance(app):
    clock = FakeClock(app)
    async with app:
        earlier = await deploy_and_start(app, LATE_WAIT, {"order": 1})
        await deploy_and_start(
            app, build_sequence("payer", pay=build_throw_event(build_message_event(key="order"))), {"order": 1}
        )
        clock.now_ms += 2 * DAY_MS
        later = await deploy_and_start(app, IMMEDIATE_WAIT, {"order": 1})
        await run_due_work(app)
        clock.now_ms += DAY_MS
        await run_due_work(app)
        assert [(await run.instance()).state for run in (earlier, later)] == ["SUCCEEDED", "WAITING"]


async def test_buffered_start_messages_start_in_order_however_instances_end(app, rows):
    clock = FakeClock(app)
    async with app:
        await app.deploy(build_order_flow())
        sends = [await app.send("order", key=1, payload=number) for number in (1, 2, 3)]
        assert [sent.outcome for sent in sends] == ["started", "kept", "kept"]
        await app.send("order", key=1, payload="strict", ttl="PT1H")
        with pytest.raises(tp.Undeliverable):
            await app.send("order", key=1, ttl=0)
        clock.now_ms += 30 * DAY_MS
        assert (await app.prune(0)).expired_messages == 1
        await app.send("finish")
    async with app:  # Nothing has routed the release of the key, as after a crash.
        assert (await app.send("order", key=1, payload=4)).outcome == "kept"
        assert await cancel_each_live_run(app) == [2, 3, 4]
    assert (rows.count_remaining_work(), rows.count("messages")) == ({}, 0)


async def test_failed_instance_releases_start_key_and_expired_message_starts_nothing(app, rows):
    clock = FakeClock(app)
    flow = build_order_flow()
    flow["nodes"]["end"] = {"nodeType": "END", "config": {"errorCode": "REJECTED"}}
    async with app:
        await app.deploy(flow)
        for payload, ttl in [(1, None), (2, "PT1H"), (3, "PT3H"), (4, "PT1H")]:
            await app.send("order", key=1, payload=payload, ttl=ttl)
        clock.now_ms += 2 * HOUR_MS
        await app.send("finish")
        assert await cancel_each_live_run(app) == [3]
        assert await list_payloads(app, expired=True) == [4, 2]
    assert rows.count_remaining_work() == {}


async def test_buffered_start_message_that_a_subscription_consumes_starts_nothing(app, rows):
    FakeClock(app)
    async with app:
        await app.deploy(
            build_order_flow(finish=build_message_event("finish"), more=build_message_event("order", key="cause"))
        )
        first, *_ = [await app.send("order", key=1, payload=number) for number in (1, 2, 3)]
        await app.send("finish")
        assert await wait_for_context(app.run(first.instance_ids[0])) == {"cause": 1, "got": 2}
        assert await cancel_each_live_run(app) == [3]
    assert rows.count_remaining_work() == {}


async def test_message_that_starts_one_definition_is_buffered_for_another(app, rows):
    FakeClock(app)
    async with app:
        for id in ("slow", "fast"):
            await app.deploy(build_order_flow(id))
        for number in (1, 2, 3):
            await app.send("order", key=1, payload=number)
            assert await cancel_each_live_run(app, "fast") == [number]
        assert await cancel_each_live_run(app, "slow") == [1, 2, 3]
    assert (rows.count_remaining_work(), rows.count("messages"), rows.count("message_receipts")) == ({}, 0, 0)


async def test_buffered_start_message_stays_listed_if_the_start_was_removed(app, rows):
    FakeClock(app)
    async with app:
        await app.deploy(build_order_flow())
        for number in (1, 2):
            await app.send("order", key=1, payload=number)
        await app.deploy(build_sequence(finish=build_message_event("finish")))
        assert (await cancel_each_live_run(app), await list_payloads(app)) == ([1], [2])
    assert rows.count_remaining_work() == {}


async def test_sends_that_race_with_instance_ends_start_one_instance_each_in_order(app, db_url, rows):
    processed = {key: [] for key in range(4)}

    @app.task
    async def work(cause):
        processed[cause[0]].append(cause[1])

    async def send_all(key):
        for number in range(12):
            await other.send("order", key=key, payload=[key, number])
            await asyncio.sleep(0.002 * key * number)

    async with app, tp.App(db_url) as other:
        await app.deploy(build_order_flow(work={"nodeType": "TASK", "config": {"taskType": "work"}}))
        await asyncio.gather(*map(send_all, processed))
        await wait_until(lambda: rows.count("instances", "state = 'SUCCEEDED'") == 48)
    assert processed == {key: list(range(12)) for key in range(4)}
    assert (rows.count_remaining_work(), rows.count("messages")) == ({}, 0)
