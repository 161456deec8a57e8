"""The declared input in children, message and timer starts, START mappings, scenarios, ports and `towpath run`."""

import asyncio
import json
import subprocess
import sys
from decimal import Decimal

import pydantic
import pytest

import towpath as tp
from towpath.testing import run_scenario

validated_amounts = []


class Order(pydantic.BaseModel):
    amount: Decimal = Decimal("0.10")
    note: str = None

    @pydantic.field_validator("amount")
    @classmethod
    def record_amount(cls, amount):
        validated_amounts.append(amount)
        return amount


def build_document(start):
    document = tp.definition_to_dict(tp.workflow("order", start, input=Order))
    return document, next(node for node in document["nodes"].values() if node["nodeType"] == "START")


@pytest.fixture
async def app(db_url):
    validated_amounts.clear()
    async with tp.App(db_url) as app:
        yield app


async def test_child_runs_validators_once_and_keeps_inherited_variables(app):
    await app.deploy(tp.workflow("order", tp.assign(total=tp.var("amount") * 3), input=Order))
    await app.deploy(tp.workflow("parent", tp.children(tp.child("order", inherit=True), into="child")))
    result = await (await app.start("parent", {"amount": "1.10", "region": "EU"})).result(timeout=10)
    assert result.context["child"] == [{"amount": "1.10", "note": None, "region": "EU", "total": "3.30"}]
    assert validated_amounts == [Decimal("1.10")]


async def test_message_start_runs_validators_once(app):
    await app.deploy(tp.workflow("order", tp.start(message="new"), tp.assign(total=tp.var("amount") * 3), input=Order))
    sent = await app.send("new", payload={"amount": "1.10"})
    assert (await app.run(sent.instance_ids[0]).result(timeout=10)).context["total"] == "3.30"
    assert validated_amounts == [Decimal("1.10")]


async def test_start_mapping_applies_before_the_input(app):
    document, start = build_document(tp.start(message="new", into="event"))
    start["mapping"] = {"outputs": {"amount": {"var": "event.price"}}}
    await app.deploy(document)
    with pytest.raises(tp.InvalidInput, match="amount: expected a decimal"):
        await app.send("new", payload={"price": "free"})
    sent = await app.send("new", payload={"price": 2})
    assert (await app.run(sent.instance_ids[0]).result(timeout=10)).context["amount"] == "2"


async def test_timer_start_gets_defaults(app):
    await app.deploy(tp.workflow("order", tp.start(every=1, times=1), input=Order))
    async with asyncio.timeout(10):
        while not (instances := (await app.instances()).items):
            await asyncio.sleep(0.05)
    assert (await app.run(instances[0].id).result(timeout=10)).context == {"amount": "0.10", "note": None}


def test_scenario_applies_the_input(tmp_path):
    definition = tp.workflow("order", tp.assign(total=tp.var("amount") * 3), tp.task("ship"), input=Order)
    steps = [{"complete": "ship", "expect": {"context": {"total": "3.30", "note": None}}}]
    scenario = {"definitions": [tp.definition_to_dict(definition)], "context": {"amount": "1.10"}, "steps": steps}
    (path := tmp_path / "scenario.json").write_text(json.dumps(scenario))
    run_scenario(path)
    path.write_text(json.dumps(scenario | {"context": {"amount": "free"}}))
    with pytest.raises(tp.InvalidInput, match="amount: expected a decimal"):
        run_scenario(path)


def test_run_command_takes_assignments(tmp_path):
    (tmp_path / "a=b.json").write_text(json.dumps(build_document(tp.start())[0]))
    command = [sys.executable, "-m", "towpath", "run", "a=b.json", "amount=1.50", "note=007", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(result.stdout)["context"] == {"amount": "1.50", "note": "007"}


async def test_ports_engine_applies_the_input():
    class Tagged(Order):
        tags: set[int]

    class Dispatcher:
        def dispatch(self, instance_id, ticket, task_type, payload, context):
            contexts.append(context)

    registry, contexts = tp.InMemWorkflowRegistry(), []
    registry.add(tp.workflow("order", tp.task("ship"), input=Tagged))
    engine = (
        tp.WorkflowEngineBuilder()
        .with_state_storage(tp.InMemStateStorage())
        .with_task_dispatcher(Dispatcher())
        .with_engine_notifier(tp.LoggingEngineNotifier())
        .with_in_process_lock()
        .with_error_handler(tp.LoggingEngineErrorHandler())
        .with_activity_log_storage(tp.InMemActivityLogStorage())
        .with_definition_registry(registry)
        .with_condition_evaluator(tp.JsonLogicEvaluator())
        .build()
    )
    with pytest.raises(tp.InvalidInput, match="tags: is required"):
        await engine.start("order", None, {})
    await engine.start("order", None, {"tags": {2, 1}})
    assert contexts == [{"tags": [1, 2], "amount": "0.10", "note": None}]
