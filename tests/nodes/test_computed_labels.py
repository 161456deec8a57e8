"""Labels in definitions and simulations, on the app, across restarts and on the ports."""

from typing import TypedDict

import pytest

import towpath as tp
from towpath.testing import run_scenario


def build_loan(rules="wflib", **labels):
    steps = tp.task("first", into="customer"), tp.task("second", into="customer"), tp.task("third")
    return tp.workflow("loan", *steps, labels=labels, rules=rules)


@pytest.mark.parametrize("rules", ["wflib", "bpmn"])
async def test_computed_label_follows_its_variable(sim, rules):
    await sim.deploy(build_loan(rules, kind="loan", customer=tp.var("customer.id"), next=tp.var("customer.id") + 1))
    assert (await sim.start("loan")).labels == {"kind": "loan"}
    assert (await sim.complete("first", {"id": 7})).labels == {"kind": "loan", "customer": "7", "next": "8"}
    assert (await sim.complete("second", None)).labels == {"kind": "loan"}
    history = await sim.history()
    assert [entry.detail["labels"] for entry in history if entry.type == "LABELS_SET"] == [
        {"kind": "loan"},
        {"customer": "7", "next": "8"},
        {"customer": None, "next": None},
    ]
    assert "FAULT" not in [entry.type for entry in history]


async def test_explicit_label_holds_until_computed_result_changes(sim):
    await sim.deploy(build_loan(kind="loan", customer=tp.var("customer")))
    started = await sim.start("loan", {"customer": "A"}, labels={"kind": "test", "customer": "B"})
    assert started.labels == {"kind": "test", "customer": "B"}
    assert (await sim.complete("first", "A")).labels == started.labels
    assert (await sim.complete("second", "C")).labels == {"kind": "test", "customer": "C"}
    await sim.complete("third")
    ended = await sim.set_labels({"kind": None}, reviewed=True)
    assert (ended.state, ended.labels) == ("SUCCEEDED", {"customer": "C", "reviewed": "true"})


@pytest.mark.parametrize("value", [["A"], "x" * 257, "a\0b"], ids=["list", "long", "nul"])
async def test_invalid_computed_value_is_recorded_and_stops_nothing(sim, value):
    await sim.deploy(build_loan(customer=tp.var("customer")))
    await sim.start("loan", {"customer": "A"})
    observed = await sim.complete("first", value)
    assert (observed.labels, observed.waiting) == ({}, ["second"])
    await sim.complete("second", value)
    [fault] = [entry.detail for entry in await sim.history() if entry.type == "FAULT"]
    assert fault["code"] == "INVALID_LABEL" and "label 'customer'" in fault["message"]


async def test_children_inherit_labels_at_spawn(sim):
    await sim.deploy(tp.workflow("check", tp.task("run"), labels={"kind": "check", "customer": tp.var("customer")}))
    child = tp.child("check", for_each="documents", item="document", labels={"document": tp.var("document")})
    labels = {"kind": "loan", "customer": tp.var("customer")}
    await sim.deploy(tp.workflow("loan", tp.task("first", into="customer"), tp.children(child), labels=labels))
    await sim.start("loan", {"documents": ["id", "payslip"]}, labels={"order": 7})
    await sim.complete("first", "A")
    await sim.set_labels(order=8)
    _, *children = await sim.driver.read_tree((await sim.instance()).id)
    assert [child.labels for child in children] == [
        {"kind": "check", "customer": "A", "order": "7", "document": document} for document in ("id", "payslip")
    ]


def test_definition_labels_survive_every_format():
    child = tp.child("check", labels={"businessKey": tp.var("key")})
    definition = tp.workflow("loan", tp.children(child), labels={"kind": "a <loan>", "customer": tp.var("customer")})
    assert definition.labels == {"kind": "a <loan>", "customer": {"require": {"var": "customer"}}}
    document = tp.definition_to_dict(definition)
    for draft in (tp.read_draft(document), tp.import_bpmn(tp.export_to_bpmn(definition).encode()).only()):
        assert tp.definition_to_dict(draft) == document


@pytest.mark.parametrize("rules", ["wflib", "bpmn"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a=b": 1}, "must not contain '='"),
        ({"a": [1]}, "not list"),
        ({"a": {"no such operator": 1}}, "label 'a' has invalid JSONLogic"),
        ({str(number): 1 for number in range(65)}, "the limit is 64"),
    ],
)
def test_invalid_definition_labels_are_rejected(labels, message, rules):
    [error] = tp.validate_workflow_definition(tp.definition_to_dict(build_loan(rules)) | {"labels": labels}).errors
    assert message in error.message


def test_scenario_sets_and_checks_labels():
    scenario = {
        "definitions": [tp.definition_to_dict(build_loan())],
        "labels": {"order": 7},
        "expect": {"labels": {"order": 7}},
        "steps": [{"label": {"order": None, "urgent": True}, "expect": {"labels": {"order": None}}}],
    }
    assert run_scenario(scenario)[-1].observed["labels"] == {"urgent": "true"}
    with pytest.raises(AssertionError, match=r'labels\.order: expected "8", got "7"'):
        run_scenario(scenario | {"expect": {"labels": {"order": 8}}})


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ({"var": "order.region"}, "north"),
        ({"var": ["absent", {"var": ["order.region", None]}]}, "north"),
        ({"var": {"cat": ["order.", "region"]}}, "north"),
        ({"if": [{"missing": ["order.region"]}, "no", "yes"]}, "yes"),
        ({"if": [{"missing_some": [1, ["absent", "order.region"]]}, "no", "yes"]}, "yes"),
        ({"reduce": [[1], {"var": "accumulator"}, {"var": "order.region"}]}, "north"),
    ],
)
async def test_label_follows_every_kind_of_read(sim, expression, value):
    definition = tp.workflow("loan", tp.task("first", into="order.region"))
    await sim.deploy(tp.definition_to_dict(definition) | {"labels": {"region": expression}})
    await sim.start("loan", {"order": {}})
    assert (await sim.complete("first", "north")).labels == {"region": value}


async def test_unrelated_write_evaluates_no_label(sim, monkeypatch):
    steps = tp.task("first", into="amount"), tp.task("second", into="region")
    await sim.deploy(tp.workflow("loan", *steps, labels={"region": tp.var("region")}))
    await sim.start("loan", {"region": "north"})
    values = []
    monkeypatch.setattr("towpath.core.labeling_step.normalize_label", lambda *label: values.append(label[1]) or label)
    await sim.complete("first", 1)
    assert values == []
    await sim.complete("second", "south")
    assert values == ["north", "south"]


def test_label_may_read_variable_that_is_not_written_yet():
    class Loan(TypedDict):
        amount: int

    definition = tp.workflow("loan", tp.task("first", into="region"), input=Loan, labels={"region": tp.var("region")})
    assert definition.labels == {"region": {"require": {"var": "region"}}}
    with pytest.raises(tp.TowpathError, match=r"reads 'region' .* not written on the path"):
        tp.workflow("loan", tp.when(tp.var("region") == "north", tp.task("first", into="region")), input=Loan)
