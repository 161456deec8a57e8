"""A variable that a definition names with dots is written at that path."""

import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness
from towpath.testing import Simulation

CHECKS = {"checks": {"adult": True}}


@pytest.fixture
def simulation(tmp_path):
    with Simulation(db=tmp_path / "flows.db", restart=True) as simulation:
        yield simulation


def start_workflow(simulation, context, *steps):
    simulation.deploy(tp.workflow("flow", *steps))
    return simulation.start("flow", context)


def test_every_node_type_writes_its_path_and_parallel_branches_keep_all(simulation):
    simulation.deploy(tp.workflow("child", tp.assign(value=5)))
    branches = (
        tp.task("task", into="checks.task"),
        tp.human("human", into="checks.human"),
        tp.wait("wait", into="checks.wait"),
        tp.message("message", into="checks.message"),
        tp.signal("signal", into="checks.nested.signal"),
        tp.children(tp.child("child", output="value"), into="checks.children"),
        tp.subprocess("each", tp.assign(x=1), count=2, index="i", output="i", into="checks.iterations"),
        tp.task("failing").catch("BAD", tp.assign({"checks.set": 7}), into="checks.error"),
    )
    start_workflow(simulation, CHECKS, tp.parallel(*branches))
    simulation.complete("task", 1)
    simulation.act("human", data=2)
    simulation.resume("wait", 3)
    simulation.message("message", payload=4)
    simulation.signal("signal", 6)
    assert simulation.fail("failing", "BAD", "no").context["checks"] == {
        "adult": True,
        "task": 1,
        "human": 2,
        "wait": 3,
        "message": 4,
        "nested": {"signal": 6},
        "children": [5],
        "iterations": [0, 1],
        "set": 7,
        "error": {"code": "BAD", "message": "no"},
    }


async def test_start_trigger_writes_its_path():
    async with tp.App("memory://") as app:
        await app.deploy(tp.workflow("flow", tp.start(message="order", into="request.body"), tp.assign(done=True)))
        await app.send("order", payload={"id": 7})
        [item] = (await app.instances()).items
        assert (await app.run(item.id).result(10)).context == {"request": {"body": {"id": 7}}, "done": True}


def test_guard_reads_the_action_data_at_its_path(simulation):
    review = tp.human("review", tp.action("approve", guard=tp.var("checks.score") > 5), into="checks.score")
    start_workflow(simulation, {"checks": {"score": 9}}, review)
    assert simulation.act("review", "approve", 1).rejected
    assert simulation.act("review", "approve", 6).context == {"checks": {"score": 6}}


def test_child_inputs_and_items_are_written_at_their_paths(simulation):
    simulation.deploy(tp.workflow("child", tp.assign(done=True)))
    child = tp.child("child", inputs={"order.id": "id"}, for_each="lines", item="order.line", output="order")
    observation = start_workflow(simulation, {"id": 7, "lines": ["a"]}, tp.children(child, into="orders"))
    assert observation.context["orders"] == [{"id": 7, "line": "a"}]


def test_scope_inputs_outputs_and_items_are_written_at_their_paths(simulation):
    scope = tp.subprocess(
        "scope", tp.assign(x=1), inputs={"checks.local": 1}, outputs={"report.checks": tp.var("checks")}
    )
    each = tp.subprocess("each", tp.assign(x=1), for_each=[2], item="checks.item", output="checks", into="all")
    context = start_workflow(simulation, CHECKS, scope, each).context
    assert context["checks"] == {"adult": True}
    assert (context["report"], context["all"]) == ({"checks": {"adult": True, "local": 1}}, [{"item": 2}])


def test_non_interrupting_branches_keep_their_payload_and_lose_no_other_member(simulation):
    branch = tp.task("pay", into="events.refund.paid"), tp.assign({"events.last": tp.var("events.refund")})
    host = tp.task("host", into="events.host").on(tp.message("refund", into="events.refund"), *branch)
    start_workflow(simulation, {}, host)
    simulation.message("refund", payload={"amount": 1})
    simulation.message("refund", payload={"amount": 2})
    simulation.complete("host", "done")
    events = simulation.complete("pay", True).context["events"]
    assert (events["host"], events["last"]) == ("done", {"amount": 1, "paid": True})


def test_write_copies_the_containers_on_its_path():
    lines = [{"price": 1}, {"price": 2}]
    run = CoreHarness(tp.definition_to_dict(tp.workflow("flow", tp.task("a", into="lines.1.price"))), {"lines": lines})
    run.complete("a", 3)
    assert (run.context["lines"], lines) == ([{"price": 1}, {"price": 3}], [{"price": 1}, {"price": 2}])


@pytest.mark.parametrize(("value", "type_name"), [("text", "a string"), (0, "a number"), ([], "a list")])
def test_non_object_on_the_path_is_an_incident_that_writes_nothing(simulation, value, type_name):
    observation = start_workflow(simulation, {"a": {"b": value}}, tp.assign({"first": 1, "a.b.c": 2}))
    [incident] = simulation.instance().incidents
    assert (incident.code, observation.context) == ("UNUSABLE_VALUE", {"a": {"b": value}})
    assert incident.message.startswith(f"cannot write 'a.b.c': 'a.b' is {type_name}")


def test_payload_reads_a_path_and_a_variable_with_a_dotted_name_stays_readable():
    steps = tp.task("a", payload=["x.y"], into="x.y"), tp.task("b", payload=["x.y"], into="p.q")
    definition = tp.definition_to_dict(tp.workflow("flow", *steps, tp.task("c", payload=["p.q"])))
    run = CoreHarness(definition, {"x.y": "old"})
    payloads = []
    for node in "abc":
        payloads.append(run.get_token(node).wait.data)
        run.complete(node, node)
    assert payloads == [{"x.y": "old"}, {"x.y": "a"}, {"p.q": "b"}]
