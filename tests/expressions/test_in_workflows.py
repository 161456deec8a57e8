"""What a workflow adds to JSONLogic: absent variables are faults, and text is no condition."""

import json
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import msgspec
import pytest
from msgspec.structs import replace

import towpath as tp
from tests.support.core_harness import compile_plan
from towpath.compiler import compile_definition
from towpath.expressions.jsonlogic import EvaluationError
from towpath.testing import Simulation

CONTEXT = {"risk": "HIGH", "nothing": None, "lines": [{"price": 3}], "amount": Decimal("12.000")}
ABSENT, FAULT = {"var": "rsik"}, "fault"
NOON = datetime(2030, 1, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))
absent = tp.var("rsik")


def build_choice(condition):
    return tp.workflow("choice", tp.when(condition, tp.task("yes")).otherwise(tp.task("no")))


async def evaluate_branch(condition, app=None):
    async with Simulation(app) as simulation:
        await simulation.deploy(build_choice(condition))
        observation = await simulation.start("choice", CONTEXT)
        if not observation.incidents:
            return observation.waiting == ["yes"]
        assert "'rsik' is absent" in (await simulation.instance()).incidents[0].message
        return FAULT


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        *(({operator: [ABSENT, "HIGH"]}, FAULT) for operator in ("==", "!=", "===", "!==", "in")),
        *(({operator: ["HIGH", ABSENT]}, FAULT) for operator in ("==", "!=", "===", "!==", "in")),
        ({"==": [ABSENT, ABSENT]}, FAULT),
        ({"==": [{"var": "nothing"}, ABSENT]}, FAULT),
        ({"in": ["HIGH", [ABSENT]]}, FAULT),
        ({"!=": [{"substr": [ABSENT, 0, 1]}, "H"]}, FAULT),
        ({"==": [ABSENT, None]}, True),
        ({"in": [ABSENT, [None, ""]]}, True),
        ({"!=": [{"var": "nothing"}, "HIGH"]}, True),
        ({"!=": [{"var": ["rsik", None]}, "HIGH"]}, True),
        ({"==": [{"or": [ABSENT, "LOW"]}, "LOW"]}, True),
        (ABSENT, False),
        ({"!": ABSENT}, True),
        (absent, FAULT),
        (~absent, FAULT),
        (absent & True, FAULT),
        (~absent.is_in(["HIGH"]), FAULT),
        (absent.contains(None), FAULT),
        (absent.all(tp.var("price") > 1), FAULT),
        (tp.var("lines").any(absent), FAULT),
        (absent.concat("x") == "x", FAULT),
        (absent.if_else(1, 2) == 2, FAULT),
        (absent.is_missing() | absent, True),
        (absent == None, True),  # noqa: E711
        (~tp.var("rsik", False), True),
        (tp.translate_feel('rsik in ("A", "B") or rsik = risk or list contains(lines, rsik)', condition=True), False),
        (tp.translate_juel("${execution.getVariable('rsik') != risk}", condition=True), True),
    ],
    ids=lambda value: repr(value)[:60],
)
async def test_absent_variable(condition, expected):
    assert await evaluate_branch(condition) == expected


def test_only_an_import_that_release_0_1_0_stored_keeps_null_comparisons_and_shared_iteration_variables():
    definition = tp.workflow("choice", tp.subprocess("inner", tp.task("work"), count=2), rules="bpmn")
    stored = replace(definition, derived=replace(definition.derived, has_explicit_null_defaults=False))
    xml_edges = tuple(replace(edge, id=f"Flow_{index}") for index, edge in enumerate(definition.edges))
    execution_config, rule = compile_plan(definition).execution_config, {"===": [ABSENT, "HIGH"]}
    for imported in (replace(stored, edges=xml_edges), replace(stored, metadata={"diagram": {}})):
        plan = compile_definition(imported, execution_config)
        assert plan.compile(rule)({}) is False
        assert not plan.nodes["inner#rounds"].prepared.config.isolates_writes
    for other in (stored, replace(definition, edges=xml_edges)):
        plan = compile_definition(other, execution_config)
        assert plan.nodes["inner#rounds"].prepared.config.isolates_writes
        with pytest.raises(EvaluationError, match="'rsik' is absent"):
            plan.compile(rule)({})


async def test_assigning_an_absent_variable_is_a_fault():
    async with Simulation() as simulation:
        await simulation.deploy(tp.workflow("copy", tp.assign(copy=absent)))
        assert (await simulation.start("copy", CONTEXT)).incidents == ["set_copy"]


async def test_guard_on_an_absent_variable_rejects_the_action():
    review = tp.human("review", tp.action("approve", guard=tp.var("$actor") != tp.var("auhtor")))
    async with Simulation() as simulation:
        await simulation.deploy(tp.workflow("article", review))
        await simulation.start("article", {"author": "ann"})
        observation = await simulation.act("review", "approve", actor="ann")
    assert (observation.rejected, observation.waiting, observation.incidents) == (True, ["review"], [])


async def test_custom_evaluator_receives_standard_operators_and_may_delegate():
    received_rules = []

    class RecordingEvaluator:
        def evaluate(self, rule, data):
            received_rules.append(json.loads(json.dumps(rule)))
            return tp.JsonLogicEvaluator().evaluate(rule, data)

    app = tp.App("memory://", condition_evaluator=RecordingEvaluator())
    conditions = ~absent, absent != "HIGH", tp.var("amount") == Decimal("12.0")
    assert [await evaluate_branch(condition, app) for condition in conditions] == [FAULT, FAULT, True]
    assert received_rules == [{"!": [ABSENT]}, {"!==": [ABSENT, "HIGH"]}, {"===": [{"var": "amount"}, "12.0"]}]


@pytest.mark.parametrize("file_name", ["fees.yaml", "fees.bpmn"])
async def test_typed_constants_survive_a_file_and_a_restart(tmp_path, file_name):
    definition = tp.workflow(
        "fees",
        tp.assign(fee=Decimal("1.10"), start=NOON, iterations=Decimal("2.0")),
        tp.task("pause"),
        tp.assign(total=tp.var("fee") * 3, due=tp.var("start") + timedelta(days=182)),
        tp.subprocess("each", tp.task("work"), count=tp.var("iterations")),
    )
    path = tmp_path / file_name
    path.write_text(tp.export_to_bpmn(definition) if path.suffix == ".bpmn" else tp.definition_to_yaml(definition))
    async with Simulation(restart=True) as simulation:
        await simulation.deploy(str(path))
        await simulation.start("fees")
        observation = await simulation.complete("pause")
    assert (observation.context["total"], observation.context["due"]) == ("3.30", "2030-07-02T13:00:00+02:00")
    assert observation.waiting == ["work", "work"]


def test_strictness_and_typed_constants_do_not_change_node_ids():
    assert "if_paid_and_amount_over_1.10" in build_choice(tp.var("paid") & (tp.var("amount") > Decimal("1.10"))).nodes


def get_error_codes(condition):
    document = tp.definition_to_dict(build_choice(absent > 1))
    next(edge for edge in document["edges"] if "condition" in edge)["condition"] = condition
    return [error.code for error in tp.validate_workflow_definition(document).errors]


@pytest.mark.parametrize(
    "condition",
    [
        "amount < 100",
        "= amount < 100",
        "false",
        "",
        [{"<": [ABSENT, 100]}],
        {"and": [ABSENT, "amount < 100"]},
        {"or": ["amount < 100", ABSENT]},
        {"!": "approved"},
        {"if": [ABSENT, "true", "false"]},
        {"==": [{"if": ["amount < 100", 1, 2]}, 1]},
        {"some": [ABSENT, "price > 1"]},
        {"var": ["approved", "false"]},
        {"cat": [ABSENT, " < 100"]},
    ],
)
def test_text_as_a_truth_value_is_invalid(condition):
    assert get_error_codes(condition) == ["INVALID_CONDITION"]


@pytest.mark.parametrize(
    "condition", [False, {"var": ["name", ""]}, {"==": [{"or": [{"and": [ABSENT, "yes"]}, "no"]}, "no"]}]
)
def test_text_as_a_value_is_valid(condition):
    assert get_error_codes(condition) == []


@pytest.mark.parametrize(
    "build_block",
    [
        lambda: tp.when("amount < 100", tp.task("a")),
        lambda: tp.loop(tp.task("a"), until="done"),
        lambda: tp.human("a", tp.action("approve", guard="amount < 100")),
        lambda: tp.subprocess("a", tp.task("b"), count=2, until={"!": "done"}),
        lambda: tp.assign(found=absent.any("price > 1")),
    ],
)
def test_builder_rejects_text_as_a_truth_value(build_block):
    with pytest.raises(tp.InvalidBlock) as failure:
        tp.workflow("text", build_block())
    assert [error.code for error in failure.value.errors] == ["INVALID_CONDITION"]


@pytest.mark.parametrize(("actor", "is_rejected"), [(None, True), ("ann", True), ("bob", False)])
async def test_guard_that_compares_the_actor_needs_one(actor, is_rejected):
    review = tp.human("review", tp.action("approve", guard=tp.var("$actor") != tp.var("author")))
    async with Simulation() as simulation:
        await simulation.deploy(tp.workflow("article", review))
        await simulation.start("article", {"author": "ann", "$actor": "bob"})
        assert (await simulation.act("review", "approve", actor=actor)).rejected is is_rejected


async def test_custom_evaluator_can_serialize_typed_values_and_pass_them_on():
    documents = []

    class SerializingEvaluator:
        def evaluate(self, rule, data):
            documents.append(msgspec.json.encode(data["amount"]))
            return tp.JsonLogicEvaluator().evaluate(rule, data | {"helper": object()})

    assert await evaluate_branch(
        tp.var("amount") == 12, tp.App("memory://", condition_evaluator=SerializingEvaluator())
    )
    assert documents == [b'"12.000"']
