"""Message correlation of definitions that come from Camunda 7 and Camunda 8 files."""

import asyncio

import pytest

import towpath as tp
from tests.support.flows import build_event, build_sequence, deploy_and_start, wait_for_context, wait_until
from tests.support.messaging import (
    HOUR_MS,
    FakeClock,
    build_event_gateway,
    build_message_event,
    build_throw_event,
    get_context,
    run_due_work,
    set_start_trigger,
)

CAMUNDA_7, CAMUNDA_8 = {"messageCorrelation": "camunda7"}, {"messageCorrelation": "camunda8"}
ZEEBE = 'xmlns:zeebe="http://camunda.org/schema/zeebe/1.0"'
CAMUNDA = 'xmlns:camunda="http://camunda.org/schema/1.0/bpmn"'
MESSAGE_START = '<startEvent id="a"><messageEventDefinition messageRef="m"/></startEvent>'


def build_subscriber(id):
    return build_sequence(id, paid=build_message_event(key="order")) | CAMUNDA_8


def build_file(namespaces, start=MESSAGE_START, end='<endEvent id="b"/>'):
    return (
        f'<definitions xmlns="http://www.omg.org/spec/BPMN/20100524/MODEL" {namespaces} targetNamespace="urn:x">'
        f'<message id="m" name="paid"/><process id="flow" isExecutable="true">{start}{end}'
        '<sequenceFlow id="f" sourceRef="a" targetRef="b"/></process></definitions>'
    ).encode()


async def list_received(runs):
    return [(await get_context(run)).get("got") for run in runs]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (build_file(ZEEBE), "camunda8"),
        (build_file(CAMUNDA), "camunda7"),
        (build_file(""), "camunda7"),
        (build_file(f"{ZEEBE} {CAMUNDA}", end='<serviceTask id="b" camunda:topic="work"/>'), "camunda7"),
        (build_file(ZEEBE, start='<startEvent id="a"/>'), "native"),
    ],
    ids=["zeebe", "camunda", "plain", "unused zeebe", "no messages"],
)
def test_dialect_is_detected_and_survives_yaml_and_export(source, expected, tmp_path):
    imported = tp.import_bpmn(source).only()
    (path := tmp_path / "flow.yaml").write_text(tp.definition_to_yaml(imported))
    from_yaml = tp.load_definition(path)
    from_export = tp.import_bpmn(tp.export_to_bpmn(from_yaml).encode()).only()
    assert [item.message_correlation for item in (imported, from_yaml, from_export)] == [expected] * 3
    assert ("messageCorrelation" in path.read_text()) == (expected != "native")


@pytest.mark.parametrize("is_early", [False, True])
async def test_message_reaches_each_camunda_8_process_and_one_native_receiver(app, rows, is_early):
    FakeClock(app)
    natives = [build_sequence(id, paid=build_message_event(key="order")) for id in ("native", "other native")]
    flows = [build_subscriber("shipping"), build_subscriber("shipping"), build_subscriber("invoicing"), *natives]
    async with app:
        await app.deploy(set_start_trigger(build_sequence("audit"), "MESSAGE", messageName="paid") | CAMUNDA_8)
        sent = is_early and await app.send("paid", key=1, payload="x", id="m1")
        runs = [await deploy_and_start(app, flow, {"order": 1}) for flow in flows]
        sent = sent or await app.send("paid", key=1, payload="x", id="m1")
        assert (sent.outcome, len(sent.instance_ids)) == (("started", 1) if is_early else ("delivered", 4))
        runs += [
            await deploy_and_start(app, build_subscriber(id), {"order": 1}) for id in ("invoicing", "deployed later")
        ]
        assert await list_received(runs) == ["x", None, "x", "x", None, None, "x"]
        assert len((await app.instances(definition_id="audit")).items) == 1
        assert (await app.kept_messages()).items == []
        await runs[0].erase()
    assert (rows.count("messages"), rows.count("message_receipts"), rows.count("posts")) == (0, 0, 0)


async def test_erasure_keeps_message_for_live_instance_of_another_process(app, rows):
    FakeClock(app)
    slow_flow = (
        build_sequence(
            "invoicing", ready=build_message_event("ready", key="order"), paid=build_message_event(key="order")
        )
        | CAMUNDA_8
    )
    async with app:
        fast, slow = [
            await deploy_and_start(app, flow, {"order": 1}) for flow in (build_subscriber("shipping"), slow_flow)
        ]
        await app.send("paid", key=1, payload="x")
        await fast.erase()
        await slow.send("ready")
        assert (await get_context(slow))["got"] == "x"
        await slow.erase()
    assert (rows.count("messages"), rows.count("message_receipts")) == (0, 0)


async def test_process_gets_message_once_across_versions_starts_and_subscriptions(app, rows):
    FakeClock(app)
    waits = build_sequence(
        second=build_message_event("paid", key="cause", result="second"), third=build_message_event("paid", key="cause")
    )
    flow = set_start_trigger(waits, "MESSAGE", messageName="paid")
    async with app:
        for key, first_version in [(1, flow), (2, flow | CAMUNDA_8)]:
            await app.deploy(first_version, activate=True)
            run = app.run((await app.send("paid", key=key, payload=key)).instance_ids[0])
            await app.deploy(flow | CAMUNDA_8, activate=True)
            for payload in "bc":
                assert await app.send("paid", key=key, payload=payload) == tp.Sent("delivered", (run.id,))
            await run_due_work(app)
            assert await wait_for_context(run) == {"cause": key, "second": "b", "got": "c"}
    assert (rows.count("instances"), rows.count_remaining_work()) == (2, {})


async def test_worker_finishes_message_whose_sender_stopped_after_first_delivery(app, rows, monkeypatch):
    clock = FakeClock(app)
    deadline = build_event("TIMER", timerDuration="PT1S", resultVariable="late")
    async with app:
        runs = [
            await deploy_and_start(
                app,
                build_event_gateway(paid=build_message_event(key="order"), late=deadline) | CAMUNDA_8 | {"id": id},
                {"order": 1},
            )
            for id in "ab"
        ]
        unrelated = await deploy_and_start(app, build_sequence("unrelated", delay=deadline))
        monkeypatch.setattr(app.session().message_router, "_find_pending_seq", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await app.send("paid", key=1, payload="x", id="m1")
    async with app:
        clock.now_ms += 1000
        await run_due_work(app)
        assert ((await unrelated.instance()).state, await list_received(runs)) == ("SUCCEEDED", ["x", None])
        clock.now_ms += HOUR_MS
        await run_due_work(app)
        assert await list_received(runs) == ["x", "x"]
        with pytest.raises(tp.DuplicateMessage):
            await app.send("paid", key=1, payload="x", id="m1")
    assert rows.count_remaining_work() == {}


async def test_next_message_does_not_overtake_one_that_was_retried_after_first_delivery(app, rows, monkeypatch):
    FakeClock(app)
    async with app:
        runs = [await deploy_and_start(app, build_subscriber(id), {"order": 1}) for id in "ab"]
        monkeypatch.setattr(app.session().message_router, "_find_pending_seq", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await app.send("paid", key=1, payload="first", id="m1")
    async with app:
        with pytest.raises(tp.DuplicateMessage):
            await app.send("paid", key=1, payload="first", id="m1")
        assert (await app.send("paid", key=1, payload="second", id="m2")).outcome == "kept"
        assert await list_received(runs) == ["first", "first"]
    assert rows.count("posts") == 0


async def test_send_that_races_with_subscriptions_reaches_each_process_once(app, db_url, rows):
    async def run_orders(orders):
        for order in orders:
            starts = [item.start(id, {"order": order}) for item in (app, other) for id in "ab"]
            await asyncio.gather(*starts[: order % 5], other.send("paid", key=order), *starts[order % 5 :])

    async with app, tp.App(db_url) as other:
        for id in "ab":
            await app.deploy(build_subscriber(id))
        await asyncio.gather(*(run_orders(range(first, 40, 4)) for first in range(4)))
        await wait_until(lambda: not rows.count("posts"))
    assert [rows.count("instances", f"state = 'SUCCEEDED' AND definition_id = '{id}'") for id in "ab"] == [40, 40]
    assert rows.count("message_receipts") == 80


async def test_camunda_7_key_is_instance_id_or_key_of_start_message(app, rows):
    flow = (
        set_start_trigger(
            build_sequence(ready=build_message_event("ready"), paid=build_message_event()),
            "MESSAGE",
            messageName="order",
        )
        | CAMUNDA_7
    )
    async with app:
        await app.deploy(flow)
        runs = [app.run((await app.send("order", key=key)).instance_ids[0]) for key in ("A", "B", "C")]
        assert (await app.send("paid", key="C", payload="early")).outcome == "kept"
        with pytest.raises(tp.AmbiguousMessage, match="no key"):
            await app.send("ready", id="m1")
        assert (await app.send("ready", key="C", id="m1")).instance_ids == (runs[2].id,)
        assert (await app.send("ready", key=runs[1].id)).instance_ids == (runs[1].id,)
        assert (await app.send("paid", payload="only candidate")).instance_ids == (runs[1].id,)
        assert await list_received(runs) == [None, "only candidate", "early"]
        await runs[0].cancel()
    assert rows.count_remaining_work() == {}


async def test_ambiguous_thrown_message_is_listed_as_expired(app):
    FakeClock(app)
    async with app:
        runs = [await deploy_and_start(app, build_sequence(paid=build_message_event()) | CAMUNDA_7) for _ in range(2)]
        await deploy_and_start(app, build_sequence("payer", pay=build_throw_event(build_message_event())))
        await run_due_work(app)
        assert [(await run.instance()).state for run in runs] == ["WAITING"] * 2
        assert [item.name for item in (await app.kept_messages(expired=True)).items] == ["paid"]


async def test_called_process_inherits_business_key(app):
    FakeClock(app)
    call = (
        '<callActivity id="b" calledElement="called"><extensionElements>'
        '<camunda:in businessKey="#{execution.processBusinessKey}"/></extensionElements></callActivity>'
    )
    async with app:
        await app.deploy(build_sequence("called", shipped=build_message_event("shipped")) | CAMUNDA_7)
        await app.deploy(tp.import_bpmn(build_file(CAMUNDA, end=call)).only())
        runs = [app.run((await app.send("paid", key=key)).instance_ids[0]) for key in ("A", "B")]
        await run_due_work(app)
        await app.send("shipped", key="B")
        await run_due_work(app)
        assert [(await run.instance()).state for run in runs] == ["WAITING", "SUCCEEDED"]
