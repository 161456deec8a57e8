"""Declared input: conversion, rejection and defaults, for every kind of start."""

import asyncio
import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import UUID, uuid4

import httpx
import msgspec
import pydantic
import pytest

import towpath as tp
from towpath.server.asgi import create_server
from towpath.testing import Simulation


class Loan(pydantic.BaseModel):
    customer: str = pydantic.Field(alias="customerId")
    amount: Decimal = pydantic.Field(gt=0)
    due: date | None = None
    months: int = 12

    @pydantic.field_validator("customer")
    @classmethod
    def reject_blocked_customer(cls, value):
        if value == "blocked":
            raise ValueError("is blocked")
        return value


@dataclass
class DataclassInput:
    at: datetime
    term: timedelta
    amount: Decimal


class StructInput(msgspec.Struct):
    at: datetime
    term: timedelta
    amount: Annotated[Decimal, msgspec.Meta(description="Gross")]


class TypedDictInput(TypedDict):
    at: datetime
    term: timedelta
    amount: Decimal


@dataclass
class FactoryInput:
    reference: UUID = field(default_factory=uuid4)


LOAN = tp.workflow("loan", tp.task("review"), input=Loan)
VALID = {"customerId": "007", "amount": "12.50"}


def build_document(schema, start_config=None):
    return {
        "id": "plain",
        "inputSchema": schema,
        "nodes": {"start": {"nodeType": "START", "config": start_config or {}}, "end": {"nodeType": "END"}},
        "edges": [{"sourceNodeID": "start", "destinationNodeID": "end"}],
    }


async def read_types(run):
    stored = (await run._get_session().instance_store.read([run.id]))[run.id]
    return {name: type(value).__name__ for name, value in stored.instance.context.items()}


@pytest.fixture
async def app(db_url):
    async with tp.App(db_url, work=False) as app:
        await app.deploy(LOAN)
        yield app


async def test_bad_start_names_every_field_and_stores_nothing(app):
    with pytest.raises(tp.InvalidInput) as raised:
        await app.start("loan", {"customerId": "blocked", "amont": 1, "due": "soon"})
    messages = {item.field: item.message for item in raised.value.fields}
    assert messages.keys() == {"customerId", "amount", "amont", "due"}
    assert messages["amont"] == 'unknown field; did you mean "amount"?'
    assert messages["customerId"] == "is blocked"
    assert (await app.instances()).items == []


@pytest.mark.parametrize("model", [DataclassInput, StructInput, TypedDictInput])
@pytest.mark.parametrize("has_model", [True, False])
async def test_text_gets_declared_types(model, has_model):
    definition = tp.workflow("typed", tp.task("review"), input=model)
    async with tp.App("memory://", work=False) as app:
        await app.deploy(definition if has_model else tp.definition_to_dict(definition))
        run = await app.start("typed", {"at": "2030-01-31T09:00:00Z", "term": "PT48H", "amount": 5})
        assert (await run.instance()).context == {"at": "2030-01-31T09:00:00+00:00", "term": "P2D", "amount": "5"}
        assert await read_types(run) == {"at": "DateTimeText", "term": "DurationText", "amount": "DecimalText"}


async def test_repeated_start_ignores_factories_and_later_versions(app):
    await app.deploy(tp.workflow("repeat", tp.task("review"), input=FactoryInput))
    first = await app.start("repeat", id="one")
    assert UUID((await first.instance()).context["reference"])
    assert not (await app.start("repeat", id="one")).created
    await app.deploy(tp.workflow("repeat", tp.task("review"), input=Loan))
    assert not (await app.start("repeat", id="one")).created
    with pytest.raises(tp.AlreadyStarted):
        await app.start("repeat", VALID, id="one")


async def test_message_start_rejects_and_signal_start_gets_retryable_incident(app):
    await app.deploy(tp.workflow("sent", tp.start(message="apply"), tp.task("review"), input=Loan))
    await app.deploy(tp.workflow("signalled", tp.start(signal="apply"), tp.task("review"), input=Loan))
    with pytest.raises(tp.InvalidInput, match="amount: is required"):
        await app.send("apply", payload={"customerId": "a"})
    sent = await app.send("apply", payload=VALID)
    assert (await read_types(app.run(sent.instance_ids[0])))["amount"] == "DecimalText"
    run = app.run((await app.signal("apply", {"customerId": "a"}))[0])
    assert [incident.code for incident in (await run.instance()).incidents] == ["INVALID_INPUT"]
    await run.retry(context={"amount": "3.10"})
    assert (await run.instance()).context == {"customerId": "a", "amount": "3.10", "due": None, "months": 12}


async def test_bad_child_input_is_incident_in_parent(app):
    document = build_document(None)
    children = [{"definitionID": "loan", "formMap": {"customerId": "name", "amount": "sum"}}]
    document["nodes"]["call"] = {"nodeType": "SUBPROCESS", "config": {"children": children}}
    document["edges"] = [
        {"sourceNodeID": "start", "destinationNodeID": "call"},
        {"sourceNodeID": "call", "destinationNodeID": "end"},
    ]
    await app.deploy(document)
    run = await app.start("plain", {"name": "a", "sum": -1})
    (incident,) = (await run.instance()).incidents
    assert (incident.code, incident.node_id) == ("INVALID_INPUT", "call")
    assert "amount: must be greater than 0" in incident.message
    await run.retry(context={"sum": 2})
    assert not (await run.instance()).incidents


async def test_http_keeps_digits_with_only_stored_definition():
    async with tp.App("memory://", work=False) as app:
        await app.deploy(tp.definition_to_dict(LOAN))
        transport = httpx.ASGITransport(create_server(app, token="t" * 20))
        authorization = {"authorization": "Bearer " + "t" * 20}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=authorization) as client:
            body = '{"definitionID": "loan", "id": "a", "context": {"customerId": "1", "amount": %s}}'
            headers = {"content-type": "application/json"}
            rejected = await client.post("/api/v1/instances", content=body % "0.00", headers=headers)
            assert rejected.status_code == 422, rejected.text
            assert [item["field"] for item in rejected.json()["fields"]] == ["amount"]
            await client.post("/api/v1/instances", content=body % "1234567890123456789.10", headers=headers)
            assert (await app.run("a").instance()).context["amount"] == "1234567890123456789.10"
            assert "customerId" in (await client.get("/definitions/loan")).text


def test_command_line_uses_declared_types(tmp_path):
    with tp.App(tmp_path / "a.db", work=False).sync as app:
        app.deploy(LOAN)
    command = [sys.executable, "-m", "towpath", "start", "loan", "--db", str(tmp_path / "a.db"), "--json"]
    result = subprocess.run([*command, "customerId=007", "months=007", "amount=1.50"], capture_output=True, check=True)
    assert json.loads(result.stdout)["context"] == {"customerId": "007", "months": 7, "amount": "1.50", "due": None}


def test_schema_survives_yaml_and_bpmn(tmp_path):
    for name, text in (("a.yaml", tp.definition_to_yaml(LOAN)), ("a.bpmn", tp.export_to_bpmn(LOAN))):
        (tmp_path / name).write_text(text)
        assert tp.validate_workflow_definition(tmp_path / name).result.input_schema == LOAN.input_schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array"}, '"type": "object"'),
        ({"requird": ["a"]}, 'did you mean "required"'),
        ({"properties": {"a": {"type": "text"}}}, "inputSchema.properties.a.type"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "nothing is fetched"),
        ({"properties": {"a": {"pattern": "(?!a)"}}}, "look-around"),
        ({"properties": {"a": {"type": "integer", "default": "x"}}}, "a.default: expected integer"),
        ({"properties": {"a": {"$ref": "#", "default": {}}}}, "too deeply"),
        ({"allOf": [{"$ref": "#"}]}, "refers to itself"),
    ],
)
def test_invalid_schema_is_rejected(schema, cause):
    (error,) = tp.validate_workflow_definition(build_document(schema)).errors
    assert error.code == "INVALID_INPUT_SCHEMA"
    assert cause in error.message


async def test_patterns_and_recursion_are_bounded():
    branch = {"properties": {"next": {"$ref": "#"}, "text": {"pattern": "^(a+)+$"}}}
    nested = {}
    for _ in range(60):
        nested = {"next": nested}
    async with tp.App("memory://") as app:
        await app.deploy(build_document({"anyOf": [branch, branch]}))
        assert (await app.start("plain", {"next": {"text": "aa"}})).created
        with pytest.raises(tp.InvalidInput, match="too deeply"):
            await app.start("plain", nested)
        with pytest.raises(tp.InvalidInput, match="text: "):
            await app.start("plain", {"text": "a" * 100 + "!"})


async def test_draft_child_is_checked_and_converted_on_submit(app):
    document = build_document(None)
    children = [{"definitionID": "loan", "formMap": {"customerId": "name"}, "autoSubmit": False}]
    document["nodes"]["call"] = {"nodeType": "SUBPROCESS", "config": {"children": children}}
    document["edges"] = [
        {"sourceNodeID": "start", "destinationNodeID": "call"},
        {"sourceNodeID": "call", "destinationNodeID": "end"},
    ]
    await app.deploy(document)
    await app.start("plain", {"name": "a"})
    async with asyncio.timeout(10):
        while not (drafts := (await app.instances(definition_id="loan")).items):
            await asyncio.sleep(0.01)
    child = app.run(drafts[0].id)
    with pytest.raises(tp.Refused, match="amount: is required"):
        await child.submit({})
    await child.submit({"amount": 2})
    assert (await read_types(child))["amount"] == "DecimalText"


async def test_simulation_applies_the_model():
    async with Simulation() as simulation:
        await simulation.deploy(LOAN)
        with pytest.raises(tp.InvalidInput, match="customerId: is blocked"):
            await simulation.start("loan", VALID | {"customerId": "blocked"})
        await simulation.start("loan", Loan(**VALID))
        assert (await simulation.instance()).context["months"] == 12
