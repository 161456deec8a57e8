"""Events and logs carry no variable's value and no credential, while the instance keeps the whole cause."""

import asyncio
import enum
import logging

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness

SECRET = "s3cr3t-value"


class Plan(enum.Enum):
    BASIC = "basic"


def raise_with_secret(*_):
    raise ConnectionError(f"cannot reach https://shop:{SECRET}@bank.example") from KeyError(SECRET)


def register_handlers(app):
    @app.task
    def enroll(value: Plan): ...

    @app.task
    def decline(value):
        raise tp.TaskError("DECLINED", f"card {value} is blocked")

    app.task("call_bank", retry=tp.Retry(attempts=2, delay=0))(lambda: raise_with_secret())
    app.effect("broken")(raise_with_secret)


FAILING_BLOCKS = {
    "condition": lambda: tp.when(tp.var("value") > 100, tp.end("large")),
    "timer": lambda: tp.timer(at=tp.var("value")),
    "assignee": lambda: tp.human("review", assignee=tp.var("record")),
    "argument": lambda: tp.task("enroll"),
    "exception": lambda: tp.task("call_bank"),
    "business_error": lambda: tp.task("decline"),
    "effect": lambda: tp.effect("broken"),
}


@pytest.mark.parametrize("cause", FAILING_BLOCKS)
async def test_incident_cause_stays_in_the_instance(cause, caplog):
    caplog.set_level(logging.DEBUG)
    app, events = tp.App("memory://", error_handler=tp.LoggingEngineErrorHandler()), []
    app.on("*", name="collector")(events.append)
    register_handlers(app)
    async with app:
        await app.deploy(tp.workflow("flow", FAILING_BLOCKS[cause]()))
        run = await app.start("flow", {"value": SECRET, "record": {"password": SECRET}})
        with pytest.raises(tp.RunBlocked, match=SECRET) as blocked:
            await run.result(timeout=30)
    [incident], [event] = blocked.value.instance.incidents, events
    assert event.data["message"] == f"{incident.code} at node {incident.node_id!r}; the instance has the cause"
    assert incident.code in caplog.text
    assert SECRET not in f"{event}{caplog.text}"


async def test_completion_event_has_only_messages_from_the_definition():
    app, events = tp.App("memory://"), []
    app.on("instance.completed", name="collector")(events.append)
    register_handlers(app)
    call = tp.children(tp.child("child", inherit=True)).catch("DECLINED", tp.fail("UNPAID", "the card was declined"))
    async with app:
        await app.deploy(tp.workflow("child", tp.subprocess("pay", tp.task("decline")), rules="bpmn"))
        await app.deploy(tp.workflow("parent", tp.subprocess("order", call), rules="bpmn"))
        run = await app.start("parent", {"value": SECRET})
        await asyncio.gather(run.result(timeout=30), return_exceptions=True)
    assert {event.data["definitionID"]: event.data["error"]["message"] for event in events} == {
        "child": "DECLINED at node 'decline'; the instance has the cause",
        "parent": "the card was declined",
    }


async def test_failing_subscriber_and_notifier_are_logged_without_their_text(caplog):
    class Notifier(tp.LoggingEngineNotifier):
        on_instance_completed = raise_with_secret

    app = tp.App("memory://", notifiers=[Notifier()])
    app.on("*", name="archive", retry=tp.Retry(attempts=1))(raise_with_secret)
    async with app:
        await app.deploy(tp.workflow("flow", tp.assign(done=True)))
        await app.start("flow")
    assert len(caplog.records) == 2
    assert "ConnectionError at " in caplog.text and "in raise_with_secret" in caplog.text
    assert SECRET not in caplog.text


async def test_ports_engine_logs_and_publishes_no_value(caplog):
    class Outbox(list):
        publish = list.append

    outbox = Outbox()
    definition = tp.workflow("flow", FAILING_BLOCKS["condition"]())
    harness = EngineHarness(definition, error_handler=tp.LoggingEngineErrorHandler(), outbox=outbox)
    with pytest.raises(tp.TowpathError, match=SECRET):
        await harness.engine.start("flow", None, {"value": SECRET})
    assert [event.data["error"]["code"] for event in outbox] == ["CONDITION_EVALUATION_FAILED"]
    assert caplog.records and SECRET not in f"{outbox}{caplog.text}"
