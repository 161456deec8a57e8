"""Setting, storing and erasing labels, and the business key, on both databases."""

import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest

import towpath as tp
from tests.app.test_retention import TABLES
from tests.messaging.test_message_dialects import CAMUNDA, CAMUNDA_7, build_file
from tests.support.flows import build_sequence
from tests.support.messaging import HOUR_MS, FakeClock, build_message_event, run_due_work
from towpath._util.labels import normalize_label

LOAN = build_sequence("loan", paid=build_message_event()) | CAMUNDA_7


class Tier(Enum):
    GOLD = 1


async def read_labels(app, run):
    """Return the labels of `run`, after checking that its state and the table agree."""
    [summary] = [item for item in (await app.instances()).items if item.id == run.id]
    assert summary.labels == (await run.instance()).labels
    return summary.labels


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (7, "7"),
        (7.0, "7"),
        (False, "false"),
        ("", ""),
        (Decimal("7.50"), "7.50"),
        (date(2030, 1, 2), "2030-01-02"),
        (UUID(int=10), "00000000-0000-0000-0000-00000000000a"),
        (Tier.GOLD, "1"),
    ],
)
def test_value_is_normalized_to_text(value, text):
    assert normalize_label("name", value) == ("name", text)
    assert type(normalize_label("name", value)[1]) is str


@pytest.mark.parametrize("padding", ["", "x" * 10_000], ids=["snapshot", "patches"])
async def test_labels_are_set_changed_and_removed(app, padding):
    FakeClock(app)
    longest = {"\U0001f600" * 64: "".join(map(chr, range(0x20000, 0x20100)))}
    async with app:
        await app.deploy(LOAN)
        run = await app.start("loan", {"padding": padding}, labels={"order": 7, "absent": None, **longest})
        await run.set_labels({"actor": "'%_\\", "order": 8}, actor="ann", urgent=True)
        await run.set_variables({"amount": 1})
        assert await read_labels(app, run) == {"order": "8", "actor": "'%_\\", "urgent": "true", **longest}
        await run.set_labels(dict.fromkeys(await read_labels(app, run)))
        assert await read_labels(app, run) == {}
        changes = [entry.detail for entry in await run.history() if entry.type == "LABELS_SET"]
        assert changes[1] == {"labels": {"actor": "'%_\\", "order": "8", "urgent": "true"}, "actor": "ann"}


async def test_invalid_labels_change_nothing(app):
    FakeClock(app)
    too_many = {str(number): number for number in range(65)}
    invalid = [{"": 1}, {"a" * 65: 1}, {1: 1}, {"a": "x" * 257}, {"a": "\0"}, {"a": "\ud800"}, {"a": b""}, too_many, []]
    async with app:
        await app.deploy(LOAN)
        run = await app.start("loan", labels={str(number): number for number in range(64)})
        for labels in invalid:
            with pytest.raises(tp.InvalidValue, match="label"):
                await app.start("loan", labels=labels)
            with pytest.raises(tp.InvalidValue, match="label"):
                await run.set_labels(labels)
        with pytest.raises(tp.Refused, match="would have 65 labels"):
            await run.set_labels(extra=1)
        await run.set_labels({"0": None}, extra=1)
        assert len(await read_labels(app, run)) == 64


async def test_repeated_start_compares_labels(app):
    FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        run = await app.start("loan", id="a", labels={"order": 7, "customer": "X"})
        await run.set_labels(order=8)
        assert not (await app.start("loan", id="a", labels={"customer": "X", "order": "7"})).created
        with pytest.raises(tp.AlreadyStarted):
            await app.start("loan", id="a", labels={"customer": "Y", "order": 7})
        assert await read_labels(app, run) == {"order": "8", "customer": "X"}


def test_start_in_transaction_has_labels(sqlite_url):
    app = tp.App(sqlite_url)
    with app.sync, closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection:
        app.sync.deploy(tp.workflow("empty"))
        with connection:
            run = app.sync.start("empty", labels={"order": 7}, transaction=connection)
        assert run.result(timeout=30).labels == {"order": "7"}


async def test_labelling_ended_instance_keeps_end_time_and_pruning_deletes_labels(app, rows):
    clock = FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        run = await app.start("loan")
        await run.cancel()
        [before] = (await app.instances()).items
        clock.now_ms += HOUR_MS
        await run.set_labels(reviewed=True)
        [after] = (await app.instances()).items
        assert (after.state, after.updated_ms, after.labels) == ("CANCELLED", before.updated_ms, {"reviewed": "true"})
        await app.prune(older_than="PT30M")
        assert rows.count("labels") == 0


@pytest.mark.parametrize("has_concurrent_change", [False, True])
async def test_erasure_removes_labels_from_every_table(app, rows, monkeypatch, has_concurrent_change):
    FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        await app.deploy(tp.workflow("parent", tp.children("loan"), labels={"computed": tp.var("name")}))
        run = await app.start("parent", {"name": "secret"}, labels={"secret": "secret"})
        await run_due_work(app)
        await run.cancel()
        await run_due_work(app)
        assert rows.count("labels") == 4
        if has_concurrent_change:
            store = app.session().instance_store

            async def load_then_erase(*arguments):
                monkeypatch.undo()
                result = await store.load_instances(*arguments)
                await run.erase()
                return result

            monkeypatch.setattr(store, "load_instances", load_then_erase)
            await run.set_labels(late=1)
        else:
            await run.erase()
        assert await read_labels(app, run) == ({"late": "1"} if has_concurrent_change else {})
        assert not {table for table in TABLES if "secret" in repr(rows(f"SELECT * FROM tp.{table}"))}


async def test_instance_without_labels_stores_none(app, rows):
    FakeClock(app)
    async with app:
        await app.deploy(tp.workflow("empty"))
        await app.start("empty", labels={})
        assert [bytes(snapshot) for (snapshot,) in rows("SELECT snapshot FROM tp.instances")] == [
            b"[{},0,[],0,[],{},null,[],[]]"
        ]


async def test_business_key_label_addresses_instance(app):
    FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        first, second = [await app.start("loan", labels={"businessKey": key}) for key in (1, 2)]
        assert (await app.send("paid", key=1)).instance_ids == (first.id,)
        await second.set_labels(businessKey=3)
        assert (await app.send("paid", key=2)).outcome == "kept"
        assert (await app.send("paid", key=3)).instance_ids == (second.id,)


@pytest.mark.parametrize(
    ("expression", "child_key", "is_addressable"),
    [("#{execution.processBusinessKey}", "A", True), ("${parcel}", "P-1", True), ("${bean.find()}", "A", False)],
)
async def test_called_process_gets_business_key_label(app, expression, child_key, is_addressable):
    FakeClock(app)
    call = (
        '<callActivity id="b" calledElement="called"><extensionElements>'
        f'<camunda:in businessKey="{expression}"/></extensionElements></callActivity>'
    )
    async with app:
        await app.deploy(build_sequence("called", shipped=build_message_event("shipped")) | CAMUNDA_7)
        await app.deploy(tp.import_bpmn(build_file(CAMUNDA, end=call)).only())
        run = app.run((await app.send("paid", key="A", payload={"parcel": "P-1"})).instance_ids[0])
        await run_due_work(app)
        [child] = (await run.children()).items
        assert (await read_labels(app, run), child.labels) == ({"businessKey": "A"}, {"businessKey": child_key})
        assert (await app.send("shipped", key=child_key)).instance_ids == ((child.id,) if is_addressable else ())


async def test_new_business_key_receives_buffered_message(app):
    FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        run = await app.start("loan", labels={"businessKey": "old"})
        assert (await app.send("paid", key="new")).outcome == "kept"
        await run.set_labels(businessKey="new")
        assert (await run.instance()).state == "SUCCEEDED"
        assert (await (await app.start("loan", labels={"businessKey": "new"})).instance()).state == "WAITING"


async def test_buffered_message_changes_computed_business_key_of_open_wait(app):
    FakeClock(app)
    steps = tp.parallel(tp.message("renamed", into="key"), tp.message("paid", into="payment"))
    definition = tp.definition_to_dict(tp.workflow("loan", steps, labels={"businessKey": tp.var("key")}))
    async with app:
        await app.deploy(definition | CAMUNDA_7)
        run = await app.start("loan", {"key": "first"})
        await app.send("renamed", key="second", payload="third")
        await app.send("paid", key="second", payload="outdated")
        await app.send("paid", key="third", payload="current")
        await run.set_variables({"key": "second"})
        assert (await run.instance()).context == {"key": "third", "payment": "current"}


async def test_removed_business_key_no_longer_addresses_instance(app):
    FakeClock(app)
    definition = tp.workflow("loan", tp.start(message="opened"), tp.message("paid"))
    async with app:
        await app.deploy(tp.definition_to_dict(definition) | CAMUNDA_7)
        run = app.run((await app.send("opened", key="A")).instance_ids[0])
        await run.set_labels(businessKey=None)
        assert (await app.send("paid", key="A")).outcome == "kept"


async def test_child_of_parent_without_business_key_is_addressed_by_parent_id(app):
    FakeClock(app)
    async with app:
        await app.deploy(LOAN)
        await app.deploy(tp.workflow("parent", tp.children(tp.child("loan", inherit_business_key=True))))
        await app.deploy(tp.workflow("root", tp.children("parent")))
        root = await app.start("root", labels={"businessKey": "A"})
        await run_due_work(app)
        [parent] = (await root.children()).items
        assert (await app.send("paid", key="A")).outcome == "kept"
        assert (await app.send("paid", key=parent.id)).outcome == "delivered"


async def test_invalid_computed_label_is_not_logged_as_incident_or_removal(app, caplog):
    FakeClock(app)
    async with app:
        await app.deploy(tp.workflow("empty", labels={"region": tp.var("region")}))
        run = await app.start("empty", {"region": []}, id="a")
        assert "LABELS_SET" not in [entry.type for entry in await run.history()]
    assert "instance 'a' continues without a label" in caplog.text and "incident" not in caplog.text
