"""A process delegates an instance whose effects, node types or evaluator it lacks to a process that has them."""

import asyncio
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

import towpath as tp
from tests.support.flows import (
    build_event,
    build_graph,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
    wait_until,
)
from tests.support.messaging import (
    build_event_gateway,
    build_message_event,
    build_signal_event,
    build_throw_event,
    get_context,
    set_start_trigger,
)
from towpath.services.cluster import forwarding
from towpath.storage.deferrals import NEVER_MS
from towpath.testing import Simulation

STAMP = {"nodeType": "EVENT", "eventType": "TIMER", "config": {"timerDuration": "PT0S"}, "effects": ["stamp"]}
STAMPED = {"stamped": True}


def create_timer(duration="PT0.05S", **options):
    return build_event("TIMER", timerDuration=duration, **options)


def create_capable_app(url, **options):
    app = tp.App(url, **options)
    app.effect("stamp")(lambda context: STAMPED)
    return app


@pytest.fixture
def capable(db_url):
    return create_capable_app(db_url)


@pytest.fixture
def bare(db_url):
    return tp.App(db_url)


@pytest.fixture
async def client(db_url):
    """An app that has the effect and does no background work."""
    async with create_capable_app(db_url, work=False) as app:
        yield app


async def wait_for_deferrals(rows, count):
    await wait_until(lambda: rows.count("deferrals") == count)


async def test_timers_and_signals_are_deferred_once_and_logged(client, bare, capable, rows, caplog):
    timed = await deploy_and_start(client, build_sequence("timed", wait=create_timer(), stamp=STAMP))
    signalled = await deploy_and_start(client, build_sequence("signalled", wait=build_signal_event(), stamp=STAMP))
    async with bare:
        await bare.signal("go", 1)
        await wait_for_deferrals(rows, 2)
        assert rows("SELECT due_ms FROM tp.timers UNION ALL SELECT due_ms FROM tp.commands") == [(NEVER_MS,)] * 2
        assert (
            await wait_for_context(await deploy_and_start(bare, build_sequence("unrelated", wait=create_timer()))) == {}
        )
        await wait_until(lambda: "waiting for a process that has effect 'stamp'" in caplog.text)
        assert not await bare.session().scheduler.poll_once()
        async with capable:
            assert (await wait_for_context(timed), await wait_for_context(signalled)) == (STAMPED, STAMPED | {"got": 1})
    assert (rows.count_remaining_work(), rows.count("deferrals")) == ({}, 0)


async def test_child_and_parent_are_each_stepped_by_a_capable_process(db_url, capable, rows):
    other = tp.App(db_url)
    other.effect("finish")(lambda context: {"finished": True})
    spawn = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "child"}]}}
    async with capable, other:
        await capable.deploy(build_sequence("child", stamp=STAMP))
        parent = await deploy_and_start(
            other, build_sequence("parent", spawn=spawn, finish=STAMP | {"effects": ["finish"]})
        )
        assert await wait_for_context(parent) == {"finished": True}
        [child] = (await parent.children()).items
        assert await wait_for_context(other.run(child.id)) == STAMPED
    assert rows.count_remaining_work() == {}


@pytest.mark.parametrize("trigger_type", ["MESSAGE", "SIGNAL", "TIMER"])
async def test_triggered_start_waits_for_a_capable_process(client, bare, capable, rows, trigger_type):
    config = {"MESSAGE": {"messageName": "go"}, "SIGNAL": {"signalName": "go"}, "TIMER": {"timerCycle": "R1/PT0.01S"}}
    await client.deploy(set_start_trigger(build_sequence(stamp=STAMP), trigger_type, **config[trigger_type]))
    async with bare:
        await bare.send("go", ttl=1)
        await bare.signal("go")
        await wait_for_deferrals(rows, 1)
        assert rows.count("instances") == 0
        async with capable:
            await wait_until(lambda: rows.count("instances", "state = 'SUCCEEDED'") == 1)


async def test_instance_exists_when_send_returns_its_id(bare, capable):
    async with capable, bare:
        await capable.deploy(set_start_trigger(build_sequence(stamp=STAMP), "MESSAGE", messageName="go"))
        [instance_id] = (await bare.send("go", payload=1)).instance_ids
        assert await wait_for_context(bare.run(instance_id)) == STAMPED | {"cause": 1}


async def test_deferred_message_delays_only_its_receivers_timer(db_url, client, bare, capable, rows):
    async with tp.App(db_url, work=False) as sender:
        run = await deploy_and_start(
            client, build_event_gateway(before=STAMP, paid=build_message_event(), late=create_timer("PT1S"))
        )
        await client.session().writer.wake([run.id])
        assert (await sender.send("paid", payload=1)).outcome == "queued"
    async with bare:
        await wait_for_deferrals(rows, 2)
        assert (
            await wait_for_context(await deploy_and_start(bare, build_sequence("unrelated", wait=create_timer()))) == {}
        )
    await client.run(run.id).set_variables({"late": True})
    async with capable:
        assert await wait_for_context(run) == STAMPED | {"got": 1, "late": True}
    assert rows.count_remaining_work() == {}


async def test_thrown_message_reaches_an_instance_that_its_thrower_cannot_step(client, bare, capable, rows):
    run = await deploy_and_start(client, build_sequence(wait=build_message_event(), stamp=STAMP))
    async with bare:
        await deploy_and_start(
            bare, build_sequence("thrower", throw=build_throw_event(build_message_event(), "amount")), {"amount": 5}
        )
        await wait_for_deferrals(rows, 1)
        async with capable:
            assert await wait_for_context(run) == STAMPED | {"got": {"amount": 5}}


async def test_queued_start_does_not_block_later_messages_of_its_connection(sqlite_url, tmp_path):
    async with tp.App(sqlite_url) as bare:
        await bare.deploy(build_sequence(stamp=STAMP))
        await bare.deploy(build_sequence("unrelated"))
        with closing(sqlite3.connect(tmp_path / "towpath.db")) as connection, connection:
            blocked = await bare.start("flow", transaction=connection)
            await bare.signal("go", transaction=connection)
            unrelated = await bare.start("unrelated", transaction=connection)
        assert await wait_for_context(unrelated) == {}
        async with create_capable_app(sqlite_url):
            assert await wait_for_context(blocked) == STAMPED


async def test_calls_are_forwarded_with_their_results_and_rejections(bare, capable, rows):
    nodes = {"review": {"nodeType": "STATE", "config": {"assignee": "ann"}}, "a": build_message_event("a", result="a")}
    definition = build_graph(
        "flow", nodes | {"b": build_message_event("b", result="b"), "stamp": STAMP}, ["start", "review"]
    )
    definition["edges"] += [{"sourceNodeID": "review", "destinationNodeID": "a", "action": "approve"}]
    definition["edges"] += build_graph("flow", {}, ["a", "b", "stamp", "end"])["edges"]
    async with capable, bare:
        await capable.deploy(definition)
        run = await bare.start("flow", {"amount": Decimal("1.10")}, id="order")
        assert run.created and not (await bare.start("flow", {"amount": Decimal("1.10")}, id="order")).created
        with pytest.raises(tp.AlreadyStarted):
            await bare.start("flow", {"amount": 2}, id="order")
        [item] = (await bare.inbox("ann")).items
        with pytest.raises(tp.ActionRefused, match="'bob' is neither the assignee"):
            await run.act(item.ticket, "approve", actor="bob")
        with pytest.raises(tp.StaleTrigger, match="no such open incident"):
            await run.retry()
        await run.act(item.ticket, "approve", actor="ann")
        assert await bare.send("a", payload=1, id="first") == tp.Sent("delivered", ("order",))
        with pytest.raises(tp.DuplicateMessage):
            await bare.send("a", payload=1, id="first")
        assert (await run.send("unheard")).outcome == "kept"
        assert (await run.send("b", 2)).outcome == "delivered"
        assert await wait_for_context(run) == STAMPED | {"amount": "1.10", "a": 1, "b": 2}
        assert bare.session().steps_committed == 0
    assert rows.count("forwarded_calls") == 0


async def test_call_is_rejected_when_no_worker_is_capable(client, bare):
    run = await deploy_and_start(client, build_sequence(wait=build_message_event(), stamp=STAMP))
    before = await run.instance()
    async with bare:
        for call in bare.start("flow"), bare.run(run.id).set_variables({"a": 1}), bare.send("paid", ttl=0):
            with pytest.raises(tp.MissingCapability, match=r"'flow' requires effect 'stamp'.*start a worker"):
                await call
        assert [each.id for each in (await bare.instances()).items] == [run.id]
    assert await run.instance() == before


async def test_cancel_needs_no_effect_and_releases_deferred_work(client, bare, rows):
    run = await deploy_and_start(
        client,
        build_event_gateway(
            paid=build_message_event(), go=build_signal_event(), late=create_timer("PT1H") | {"effects": ["stamp"]}
        ),
    )
    timed = await deploy_and_start(client, build_sequence("timed", wait=create_timer(), stamp=STAMP))
    async with bare:
        assert (await bare.send("paid", payload=1)).outcome == "queued"
        await bare.signal("go")
        await wait_for_deferrals(rows, 3)
        for instance_id, variables in (run.id, STAMPED), (timed.id, {}):
            await bare.run(instance_id).cancel()
            instance = await bare.run(instance_id).instance()
            assert (instance.state, instance.context, list(instance.incidents)) == ("CANCELLED", variables, [])
        assert await wait_for_context(
            await deploy_and_start(bare, build_sequence("receiver", wait=build_message_event()))
        ) == {"got": 1}
        await wait_until(lambda: rows.count_remaining_work() == {})
    assert rows.count("deferrals") == 0


async def test_cancel_reaches_a_child_whose_effect_is_missing(client, bare, rows):
    spawn = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "child"}]}}
    await client.deploy(build_sequence("child", wait=build_message_event(), stamp=STAMP))
    parent = await deploy_and_start(client, build_sequence("parent", spawn=spawn))
    await client.session().writer.drain()
    async with bare:
        await bare.run(parent.id).cancel()
        await wait_until(lambda: rows.count("instances", "state = 'CANCELLED'") == 2)


class Reservation(tp.NodeHandler):
    node_type = "reservation"

    def enter(self, step, token, node):
        step.wait(token)

    def withdraw(self, step, token, node):
        step.set(token, {"released": True})


async def test_cancel_needs_the_node_type_at_which_a_token_waits(bare, capable):
    capable.node_type(Reservation)
    async with bare:
        async with capable:
            run = bare.run((await deploy_and_start(capable, build_sequence(reserve={"nodeType": "reservation"}))).id)
        assert not (await run.instance()).incidents
        with pytest.raises(tp.MissingCapability, match="node type 'RESERVATION'"):
            await run.cancel()
        async with capable:
            await run.cancel()
        assert await get_context(run) == {"released": True}


async def test_call_that_times_out_is_never_applied(client, bare, capable, rows, monkeypatch):
    monkeypatch.setattr(forwarding, "FORWARD_TIMEOUT_MS", 50)
    run = await deploy_and_start(client, build_sequence(wait=build_message_event(), stamp=STAMP))
    rows("INSERT INTO tp.processes VALUES ('crashed', ?, ?)", 2**60, b"[\"effect 'stamp'\"]")
    async with bare:
        with pytest.raises(tp.MissingCapability, match="no worker applied the call"):
            await bare.run(run.id).set_variables({"a": 1})
    async with capable:
        await capable.send("paid")
        assert await wait_for_context(run) == STAMPED | {"got": None}
    assert rows.count("forwarded_calls") == 0


async def test_handler_runs_only_where_its_result_can_be_applied(client, bare, capable, rows, caplog):
    bare.task("work")(lambda: "bare")
    capable.task("work")(lambda: "capable")
    await client.deploy(build_sequence(work=build_task(result="worker"), stamp=STAMP))
    runs = [await client.start("flow") for _ in range(3)]
    async with bare:
        await wait_until(lambda: "has effect 'stamp', task type 'work', and no live process" in caplog.text)
        assert await wait_for_context(
            await deploy_and_start(bare, build_sequence("unrelated", work=build_task(result="worker")))
        ) == {"worker": "bare"}
        assert rows("SELECT lease, fence, failures, lost FROM tp.jobs") == [(None, 2, 0, 0)] * 3
        async with capable:
            assert [await wait_for_context(run) for run in runs] == [STAMPED | {"worker": "capable"}] * 3


async def test_remote_job_is_leased_only_while_its_result_can_be_applied(client, bare, capable):
    run = await deploy_and_start(client, build_sequence(work=build_task(result="result"), stamp=STAMP))
    async with bare:
        assert await bare.jobs.lease("work") == []
        async with capable:
            [job] = await bare.jobs.lease("work")
            await bare.jobs.complete(job.token, 7)
            with pytest.raises(tp.LeaseLost):
                await bare.jobs.complete(job.token, 8)
            assert (job.attempt, await wait_for_context(run)) == (1, STAMPED | {"result": 7})


async def test_each_release_of_a_rolling_deploy_steps_its_own_instances(db_url, rows):
    releases = {name: tp.App(db_url, concurrency=2) for name in ("old", "new")}
    for name, app in releases.items():
        app.task("work")(lambda name=name: name)
        app.effect(name)(lambda context: {"effect": context["worker"]})
    async with releases["old"], releases["new"]:
        runs = []
        for name, app in releases.items():
            await app.deploy(
                build_sequence(wait=create_timer(), work=build_task(result="worker"), end_=STAMP | {"effects": [name]})
            )
            runs += await asyncio.gather(*(app.start("flow") for _ in range(20)))
        assert [(await wait_for_context(run))["effect"] for run in runs] == ["old"] * 20 + ["new"] * 20
    assert rows.count_remaining_work() == {}


class Mark(tp.NodeHandler):
    node_type = "mark"

    def enter(self, step, token, node):
        step.set(token, {"marked": True})
        step.take(token, node.edges[0])


async def test_node_type_is_a_capability_also_when_registered_late(db_url, bare):
    deployer = tp.App(db_url)
    deployer.node_type(Mark)
    async with bare:
        async with deployer:
            await deployer.deploy(build_sequence(mark={"nodeType": "mark"}))
            assert await wait_for_context(await bare.start("flow")) == {"marked": True}
        with pytest.raises(tp.MissingCapability, match="node type 'MARK'"):
            await bare.start("flow")
        bare.node_type(Mark)
        assert await wait_for_context(await bare.start("flow")) == {"marked": True}


class ConstantEvaluator:
    def evaluate(self, rule, data):
        return "custom"


async def test_custom_evaluator_is_a_capability_that_an_unpinned_deploy_inherits(db_url, bare):
    def build_definition(variable):
        return build_sequence(compute=STAMP | {"effects": [{"set": {variable: {"var": "input"}}}]})

    async with bare:
        async with tp.App(db_url, condition_evaluator=ConstantEvaluator()) as custom:
            await custom.deploy(build_definition("first"))
            await custom.deploy(build_sequence("without_rules"))
            assert (await wait_for_context(await bare.start("flow", {"input": 1})))["first"] == "custom"
            await bare.deploy(build_definition("second"), activate=True, pin=False)
            assert (await wait_for_context(await bare.start("flow", {"input": 1})))["second"] == "custom"
        with pytest.raises(tp.MissingCapability, match="a custom condition_evaluator"):
            await bare.start("flow")
        assert await get_context(await bare.start("without_rules")) == {}


@pytest.mark.parametrize("definition_id", ["child", "parent"])
async def test_simulation_names_a_missing_effect(definition_id):
    spawn = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "child"}]}}
    async with Simulation() as simulation:
        await simulation.deploy(build_sequence("child", stamp=STAMP))
        await simulation.deploy(build_sequence("parent", spawn=spawn))
        with pytest.raises(tp.MissingCapability, match="'child' requires effect 'stamp'"):
            await simulation.start(definition_id)
