"""Typed values keep their types on every path through which an instance stores or receives them."""

import json
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import msgspec
import pytest

import towpath as tp
from tests.support.builder_driver import BuilderDriver, SortedJsonStorage
from towpath._util.typed_text import TypedText
from towpath.testing import Simulation

DUE = datetime(2030, 7, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))
ORDER = {"lines": [{"price": Decimal("12.00"), "sku": "007"}], "due": DUE, "day": date(2030, 7, 1)}
ORDER_JSON = {"lines": [{"price": "12.00", "sku": "007"}], "due": "2030-07-01T09:00:00+02:00", "day": "2030-07-01"}
ORDER_TAGS = ["decimal", None, "datetime Europe/Berlin", "date"]


class RecordTags(tp.NodeHandler):
    """Writes the tag of each value of the variable `order` to the variable `tags`."""

    node_type = "RECORD_TAGS"

    def enter(self, step, token, node):
        order = step.variables(token)["order"]
        values = [order["lines"][0]["price"], order["lines"][0]["sku"], order["due"], order["day"]]
        step.set(token, {"tags": [value.tag if isinstance(value, TypedText) else None for value in values]})
        step.take(token, node.edges[0])


def build_sequence(definition_id, **nodes):
    nodes = {"start": {"nodeType": "START"}, **nodes, "end": {"nodeType": "END"}}
    edges = [{"sourceNodeID": a, "destinationNodeID": b} for a, b in zip(nodes, list(nodes)[1:], strict=False)]
    return {"id": definition_id, "nodes": nodes, "edges": edges}


def build_task(task_type, **config):
    return {"nodeType": "TASK", "config": {"taskType": task_type, **config}}


RECORD = {"nodeType": "RECORD_TAGS"}


@pytest.fixture
def app(db_url):
    app = tp.App(db_url)
    app.node_type(RecordTags)
    return app


@pytest.fixture(params=["sqlite", "postgres", "ports"])
def simulation(request):
    if request.param == "ports":
        return Simulation(driver=BuilderDriver(own_handlers=[RecordTags()], storage=SortedJsonStorage()))
    model = tp.App("memory://")
    model.node_type(RecordTags)
    return Simulation(model, db=request.getfixturevalue(f"{request.param}_url"), restart=True)


@pytest.mark.parametrize("padding_size", [0, 10_000])
async def test_types_survive_restarts_and_a_child(simulation, padding_size):
    child = {"definitionID": "child", "formMap": {"copy": "input"}, "output": "copy"}
    call = {"nodeType": "SUBPROCESS", "config": {"children": [child], "resultVariable": "orders"}}
    unwrap = {"effects": [{"set": {"order": {"var": "orders.0"}}}]}
    async with simulation:
        await simulation.deploy(build_sequence("child", work=build_task("work")))
        await simulation.deploy(build_sequence("parent", call=call, pause=build_task("pause") | unwrap, record=RECORD))
        await simulation.start("parent", {"input": ORDER, "padding": "x" * padding_size})
        await simulation.complete("child/work")
        context = (await simulation.complete("pause")).context
    assert context["tags"] == ORDER_TAGS
    assert msgspec.json.decode(msgspec.json.encode(context["order"])) == ORDER_JSON


@pytest.mark.parametrize("path", ["buffered", "instance", "signal", "start"])
async def test_types_survive_a_message(app, path):
    event_type, name_field = ("SIGNAL", "signalName") if path == "signal" else ("MESSAGE", "messageName")
    config = {name_field: "ordered", "resultVariable": "order"}
    event = {"nodeType": "EVENT", "eventType": event_type, "config": config}
    definition = build_sequence("order", pause=build_task("pause"), event=event, record=RECORD)
    if path in ("signal", "start"):
        definition = build_sequence("order", event=event, record=RECORD)
    if path == "start":
        definition = build_sequence("order", record=RECORD)
        definition["nodes"]["start"]["config"] = config | {"triggerType": "MESSAGE"}
    async with app:
        await app.deploy(definition)
        if path == "start":
            run = app.run((await app.send("ordered", payload=ORDER)).instance_ids[0])
        else:
            run = await app.start("order")
            sender = {"buffered": app.send, "instance": run.send, "signal": app.signal}[path]
            await sender("ordered", payload=ORDER)
        if path == "buffered":
            assert [json.dumps(buffered.payload) for buffered in (await app.kept_messages()).items] == [
                json.dumps(ORDER_JSON)
            ]
    app.task("pause")(lambda: None)
    async with app:
        assert (await run.result(timeout=30)).context == {"order": ORDER_JSON, "tags": ORDER_TAGS}


async def test_remote_worker_that_writes_a_variable_back_keeps_its_types(app):
    async with app:
        await app.deploy(build_sequence("order", ship=build_task("ship", resultVariable="order"), record=RECORD))
        run = await app.start("order", {"order": ORDER})
        [job] = await app.jobs.lease("ship")
        await app.jobs.complete(job.token, msgspec.json.decode(msgspec.json.encode(job.variables["order"])) | {"n": 1})
        assert (await run.result(timeout=30)).context["tags"] == ORDER_TAGS


async def test_handler_gets_the_time_zone_after_a_restart(app):
    async with app:
        await app.deploy(tp.workflow("remind", tp.task("remind", into="zone")))
        run = await app.start("remind", {"due": DUE}, id="remind-1")

    @app.task
    def remind(due: datetime):
        return str(due.tzinfo)

    async with app:
        assert (await run.result(timeout=30)).context["zone"] == "Europe/Berlin"
        assert not (await app.start("remind", {"due": DUE}, id="remind-1")).created


@pytest.mark.parametrize(
    "handler",
    [
        lambda source: source,
        lambda **variables: {**variables["source"]},
        lambda job: job.context["source"],
        None,
    ],
    ids=["parameter", "variables", "job", "effect"],
)
async def test_value_that_is_copied_to_another_variable_keeps_its_type(handler):
    app = tp.App("memory://")
    app.node_type(RecordTags)
    if handler:
        app.task("copy")(handler)
        definition = build_sequence("order", copy=build_task("copy", resultVariable="order"), record=RECORD)
    else:
        app.effect("copy")(lambda variables: {"order": variables["source"]})
        definition = build_sequence("order", record=RECORD | {"effects": ["copy"]})
    # Text with the characters of a typed value stays text.
    source = ORDER | {"lines": [{"price": Decimal(7), "sku": "7"}]}
    async with app:
        await app.deploy(definition)
        run = await app.start("order", {"source": source})
        assert (await run.result(timeout=30)).context["tags"] == ORDER_TAGS
