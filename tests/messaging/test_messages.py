import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_boundary_definition,
    build_event,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
)
from tests.support.messaging import (
    HOUR_MS,
    NOON_MS,
    FakeClock,
    build_event_gateway,
    build_loop,
    build_message_event,
    build_throw_event,
    get_context,
    run_due_work,
    wait_for_incident_code,
)

PAYMENT = build_sequence(paid=build_message_event(key="order"))


async def test_message_is_delivered_only_to_oldest_subscription_with_its_key(app, rows):
    async with app:
        other, first, second = [await deploy_and_start(app, PAYMENT, {"order": order}) for order in (7, 42, "42")]
        keyless = await deploy_and_start(app, build_sequence("keyless", paid=build_message_event()))
        for run, key in [(first, "42"), (second, 42), (keyless, None), (other, 7)]:
            assert await app.send("paid", key=key, payload=run.id) == tp.Sent("delivered", (run.id,))
            assert (await wait_for_context(run))["got"] == run.id
    assert rows.count_remaining_work() == {}


async def test_buffered_messages_are_delivered_once_oldest_first_until_expiry(app):
    clock = FakeClock(app)
    async with app:
        for payload, ttl in [("short", "PT1H"), ("first", "P1D"), ("second", "P1D")]:
            assert (await app.send("paid", key=1, payload=payload, ttl=ttl)).outcome == "kept"
        with pytest.raises(tp.Undeliverable):
            await app.send("paid", key=1, ttl=0)
        clock.now_ms += HOUR_MS
        runs = [await deploy_and_start(app, PAYMENT, {"order": 1}) for _ in range(3)]
        assert [(await get_context(run)).get("got") for run in runs] == ["first", "second", None]
        assert (await app.kept_messages()).items == []
        assert [kept.payload for kept in (await app.kept_messages(expired=True)).items] == ["short"]
        assert (await app.send("paid", key=1, ttl=0)).instance_ids == (runs[2].id,)


async def test_simultaneous_boundary_events_do_not_receive_the_same_buffered_message(app, rows):
    async with app, asyncio.timeout(TIMEOUT_S):
        await app.deploy(
            build_boundary_definition(
                build_task(), build_message_event(on="host", interrupts=False), build_task("note")
            )
        )
        for number in range(70):
            await app.send("paid", payload=number)
        runs = await asyncio.gather(app.start("flow"), app.start("flow"))
        assert [(await get_context(run)).get("got") for run in runs] == [69, None]
    assert (rows.count("jobs", "task_type = 'note'"), rows.count("messages")) == (70, 0)


async def test_buffered_messages_reach_subscriptions_created_by_earlier_deliveries(app, rows):
    async with app:
        for name in "cba":
            await app.send(name, payload=name)
        run = await deploy_and_start(
            app, build_sequence(**{name: build_message_event(name, result=name) for name in "abc"})
        )
        assert await get_context(run) == {"a": "a", "b": "b", "c": "c"}
        for number in range(3):
            await app.send("paid", payload=number)
        run = await deploy_and_start(
            app, build_parallel(a=build_message_event(result="a"), b=build_message_event(result="b"))
        )
        assert sorted((await wait_for_context(run)).values()) == [0, 1]
    assert rows.count("messages") == 1


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("direct", [False, True])
async def test_older_buffered_message_wins_a_race(app, order, direct):
    async with app:
        run = await deploy_and_start(
            app,
            build_event_gateway(
                build_message_event("open", result=None), a=build_message_event("a"), b=build_message_event("b")
            ),
        )
        for name in order:
            await (run if direct else app).send(name, payload=name)
        await app.send("open")
        assert await wait_for_context(run) == {"got": order[0]}


async def test_id_is_accepted_once_whichever_app_gets_it(app, db_url, rows):
    async with app, tp.App(db_url) as other:
        for number in range(20):
            if number % 2:
                await asyncio.gather(*(deploy_and_start(app, PAYMENT, {"order": f"{number} {n}"}) for n in range(2)))
            sends = [a.send("paid", key=f"{number} {n}", id=str(number)) for n, a in enumerate((app, other))]
            results = await asyncio.gather(*sends, return_exceptions=True)
            assert {type(result) for result in results} == {tp.Sent, tp.MessageIdConflict}
    assert (rows.count("messages"), rows.count("waits")) == (10, 10)


async def test_run_send_ignores_keys_and_is_buffered_until_the_instance_ends(app):
    async with app:
        unrelated_run = await deploy_and_start(app, PAYMENT, {"order": 1})
        flow = build_sequence(
            "two",
            open=build_message_event("open"),
            a=build_message_event(key="order", result="a"),
            b=build_message_event(result="b"),
        )
        run = await deploy_and_start(app, flow, {"order": 1})
        assert [(await run.send("paid", n, id=f"m{n}")).outcome for n in (1, 2)] == ["kept", "kept"]
        with pytest.raises(tp.DuplicateMessage):
            await run.send("paid", 1, id="m1")
    async with app:
        assert (await run.send("open")).outcome == "delivered"
        assert await wait_for_context(run) == {"order": 1, "got": None, "a": 1, "b": 2}
        assert (await unrelated_run.instance()).state == "WAITING"
        with pytest.raises(tp.Refused):
            await run.send("paid")
        with pytest.raises(tp.NotFound):
            await app.run("nobody").send("paid")


async def test_any_text_is_a_key(app):
    keys = ["", "a\0b", "a\0c", "'; --", "é" * 500_000, 2**63 - 1]
    async with app:
        for number, key in enumerate(keys):
            await app.send("paid", key=key, payload=[number, "\0"])
        assert [kept.key for kept in (await app.kept_messages()).items] == [str(key) for key in reversed(keys)]
        for number, key in reversed(list(enumerate(keys))):
            assert (await wait_for_context(await deploy_and_start(app, PAYMENT, {"order": key})))["got"] == [
                number,
                "\0",
            ]


async def test_invalid_input_is_rejected_and_nothing_is_buffered(app, rows):
    keys = [{"key": key} for key in (1.5, True, [1], "\ud800", 10**5000, "k" * 9_000_000)]
    others = [{"name": "a\0"}, {"name": "n" * 10_000}, {"id": "\0"}, {"id": ""}, {"ttl": -1}, {"ttl": 1e30}]
    async with app:
        for arguments in keys + others:
            with pytest.raises(tp.InvalidValue):
                await app.send(**{"name": "paid", **arguments})
    assert rows.count("messages") == 0


async def test_catch_event_with_missing_key_receives_its_message_after_retry(app):
    async with app:
        run = await deploy_and_start(app, PAYMENT)
        with pytest.raises(tp.RunBlocked):
            await wait_for_context(run)
        await run.retry(context={"order": 1})
        assert (await app.send("paid", key=1)).outcome == "delivered"


async def test_thrown_message_carries_its_key_and_variables(app, rows):
    async with app:
        payer = build_sequence("payer", pay=build_throw_event(build_message_event(key="order"), "sum"))
        waiting = await deploy_and_start(app, PAYMENT, {"order": 1})
        for order in (2, 1):
            await deploy_and_start(app, payer, {"order": order, "sum": order * 10, "secret": 0})
        assert (await wait_for_context(waiting))["got"] == {"sum": 10}
        assert (await wait_for_context(await deploy_and_start(app, PAYMENT, {"order": 2})))["got"] == {"sum": 20}
    assert rows.count_remaining_work() == {}


@pytest.mark.parametrize("thrown", [["a"], ["b", "a"]], ids=["in time", "one early"])
async def test_infinite_message_loop_opens_an_incident(db_url, thrown):
    requests = {f"ask_{name}": build_throw_event(build_message_event(name)) for name in thrown}
    subscriber = {f"hear_{name}": build_message_event(name) for name in reversed(thrown)}
    async with tp.App(db_url, limits=tp.Limits(moves_without_trigger=60)) as app:
        await deploy_and_start(
            app,
            build_loop("echo", hear=build_message_event("ping"), answer=build_throw_event(build_message_event("pong"))),
            {"stop": False},
        )
        flow = build_loop(
            ping=build_throw_event(build_message_event("ping")),
            pong=build_message_event("pong"),
            **requests,
            **subscriber,
        )
        await deploy_and_start(app, flow, {"stop": False})
        assert await wait_for_incident_code(app) == "ENDLESS_LOOP"


@pytest.mark.parametrize(("paid_after_ms", "winner"), [(HOUR_MS - 1, "got"), (HOUR_MS + 1, "late")])
async def test_message_accepted_before_deadline_precedes_timer_after_outage(app, paid_after_ms, winner):
    clock = FakeClock(app)
    async with app:
        run = await deploy_and_start(
            app,
            build_event_gateway(
                paid=build_message_event(), late=build_event("TIMER", timerDuration="PT1H", resultVariable="late")
            ),
        )
        await deploy_and_start(
            app, build_sequence("stranger", tell=build_throw_event(build_message_event("unrelated")))
        )
        clock.now_ms += paid_after_ms
        await deploy_and_start(app, build_sequence("payer", pay=build_throw_event(build_message_event())))
    clock.now_ms = NOON_MS + 5 * HOUR_MS
    async with app:
        with suppress(tp.StaleTrigger):
            await run.set_variables({})  # A call that comes before the routing must not change the winner.
        await run_due_work(app)
        assert list(await wait_for_context(run)) == [winner]


async def test_late_message_follows_timer_while_unrelated_message_is_pending(app):
    clock = FakeClock(app)
    async with app:
        run = await deploy_and_start(
            app,
            build_event_gateway(
                paid=build_message_event(), late=build_event("TIMER", timerDuration="PT1H", resultVariable="late")
            ),
        )
        await deploy_and_start(
            app, build_sequence("stranger", tell=build_throw_event(build_message_event("unrelated")))
        )
        clock.now_ms += 2 * HOUR_MS
        assert (await app.send("paid")).outcome == "kept"
        assert list(await wait_for_context(run)) == ["late"]


async def test_message_that_cannot_be_routed_does_not_stop_the_timers(app, rows):
    clock = FakeClock(app)
    async with app:
        broken = await deploy_and_start(app, build_sequence("broken", paid=build_message_event()))
        await deploy_and_start(app, build_sequence("payer", pay=build_throw_event(build_message_event())))
        sleeping = await deploy_and_start(app, build_sequence(nap=build_event("TIMER", timerDuration="PT1H")))
    rows("UPDATE tp.instances SET snapshot = ? WHERE id = ?", b"?", broken.id)
    clock.now_ms += 2 * HOUR_MS
    async with app:
        await run_due_work(app)
        assert (await sleeping.instance()).state == "SUCCEEDED"
    assert rows.count("posts") == 1


async def test_send_that_races_with_its_subscription_is_delivered_exactly_once(app, db_url, rows):
    orders, outcomes, pauses = iter(range(1000)), Counter(), random.Random(4)

    async def soon(call, latest_s):
        await asyncio.sleep(pauses.uniform(0, latest_s))
        return await call

    async def lane():
        for order in orders:
            run, sent = await asyncio.gather(
                soon(app.start("flow", {"order": order}), 0.005),
                soon(other.send("paid", key=order, payload=order), 0.025),
            )
            outcomes[sent.outcome] += 1
            assert await get_context(run) == {"order": order, "got": order}
            assert [entry.node_id for entry in await list_history_entries(run, "NODE_COMPLETED")] == [
                "start",
                "paid",
                "end",
            ]

    async with app, tp.App(db_url) as other:
        await app.deploy(PAYMENT)
        await asyncio.gather(*(lane() for _ in range(16)))
    print(outcomes)  # Shown by -rP.
    assert outcomes.keys() == {"kept", "delivered"}
    assert (rows.count("instances", "state = 'SUCCEEDED'"), rows.count("messages"), rows.count_remaining_work()) == (
        1000,
        0,
        {},
    )
