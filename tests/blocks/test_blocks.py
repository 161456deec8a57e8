import functools
import pkgutil
from datetime import UTC, datetime, timedelta

import pytest

import towpath
import towpath as tp
from towpath.formats.serialized_names import CLASSES_BY_TAGS
from towpath.testing import Simulation

work, flag = tp.task("work"), tp.var("flag")


class Pass(towpath.NodeHandler):
    node_type = "PASS"

    def validate(self, node, config, edges):
        if len(edges) > 1:
            yield "it has one way out"


def test_no_public_name_shadows_module():
    for package in (towpath, tp):
        assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(tp.__all__)


def test_builder_covers_every_node_class():
    plain = tp.workflow(
        "all",
        tp.start(every=timedelta(hours=1), times=3),
        tp.start(message="go", into="order").then(tp.effect("prepare")),
        tp.when(flag, tp.human("review"), tp.wait("callback"), tp.children("other"), tp.custom(Pass)),
        tp.inclusive(tp.when(flag, tp.report_error("E"), tp.escalate("S"), tp.broadcast("news"))),
        tp.parallel(work, tp.race(tp.message("m"), tp.signal("s"), tp.timer(at=datetime(2031, 1, 1, tzinfo=UTC)))),
    )
    scoped = tp.workflow("scoped", tp.subprocess("inner", work))
    classes = {*CLASSES_BY_TAGS.values(), towpath.CustomNode}
    missing = classes - {type(node) for node in plain.nodes.values()}
    assert (plain.rules, missing) == ("wflib", {type(scoped.nodes["inner"])})
    assert plain.nodes["start_R3_PT3600S"].config.timer_cycle == "R3/PT3600S"


def test_blocks_are_immutable_and_reusable():
    payload, metadata = ["a"], {"team": ["x"]}
    step = tp.task("work", payload=payload, metadata=metadata)
    first = towpath.definition_to_dict(tp.workflow("w", step, step))
    step.catch("E").labelled(name="Other").on_entry(tp.assign(n=1)).then(work)
    payload.append("b")
    metadata["team"].append("y")
    tp.workflow("w", step).nodes["work"].metadata["team"].append("z")
    assert towpath.definition_to_dict(tp.workflow("w", step, step)) == first
    assert list(first["nodes"]) == ["start", "work", "work:2", "end"]
    with pytest.raises(AttributeError):
        step.origin = ""


def test_explicit_id_takes_precedence_over_derived_id():
    nodes = tp.workflow("w", work, tp.end("work")).nodes
    assert [(key, node.node_type) for key, node in nodes.items()][1:] == [("work:2", "TASK"), ("work", "END")]


def test_function_resolves_to_its_registered_task_type():
    def charge(): ...

    assert tp.workflow("w", tp.task(charge)).nodes["charge"].config.task_type == "charge"
    charge.task_type = "bank.charge"
    assert tp.workflow("w", tp.task(charge)).nodes["bank.charge"].config.task_type == "bank.charge"


def build_nested(depth):
    return functools.reduce(lambda inner, _: tp.parallel(inner, work), range(depth), work)


def test_long_and_deep_workflows_build():
    assert len(tp.workflow("w", [work] * 5000).nodes) == 5002
    assert len(tp.workflow("w", functools.reduce(tp.Block.then, [work] * 500)).nodes) == 502
    assert len(tp.workflow("w", build_nested(100)).nodes) == 303


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [tp.end("done"), work], r"task\('work'\) .* can never run.* end\('done'\)"),
        (lambda: tp.timer("2 days"), r"timer\('2 days'\) .* time that cannot be used"),
        (lambda: work.remind("R/P1D"), r"remind\('R/P1D'\) .* timer\(every="),
        (lambda: work.deadline("soon"), r"deadline\('soon'\) .* time that cannot be used"),
        (lambda: tp.when({"nope": 1}, work), r"when\(.* unknown operator"),
        (lambda: tp.when(flag is None, work), r"when\(.* must be an expression"),
        (lambda: tp.task("a", result="x"), r"task\('a'\) .* no argument 'result'"),
        (lambda: tp.task("a", name=1), r"task\('a'\) at \S+ name: "),
        (lambda: tp.task(lambda: 1), r"task\(.* no name"),
        (lambda: tp.parallel("ship", work), r"parallel\('ship'\) .* such as task"),
        (lambda: tp.parallel([work, work]), r"parallel\(.* one list is one branch"),
        (lambda: [tp.task("a", id="x")] * 2, r"task\('a'\) .* has the id 'x'"),
        (lambda: work.catch("E").catch("E"), r"catch\('E'\) .* already"),
        (lambda: tp.human("h").catch("E"), r"catch\('E'\) .* never fire"),
        (lambda: tp.human("h", "ok", "ok"), r"human\('h'\) .* twice"),
        (lambda: tp.loop(work), r"loop\(.* never repeats"),
        (lambda: tp.loop(work, tp.again()), r"loop\(.* no exit"),
        (lambda: tp.when(flag, tp.loop(work, tp.again())), r"loop\(.* no exit"),
        (lambda: tp.loop(tp.race(work, tp.again())), r"again\(.* cannot leave the branch that race"),
        (lambda: [work, tp.start()], r"start\(.* at the head"),
        (lambda: tp.children("c", join="most"), r"children\('c'\) .*join"),
        (lambda: tp.custom(Pass, "a", "b"), r"custom\('PASS'\) .* one way out"),
        (lambda: tp.subprocess("s", tp.end()), r"end\('ended'\) .* inside subprocess\('s'\)"),
        (lambda: tp.when(flag, tp.on_event(tp.signal("s"))), r"on_event\('s'\) .* direct argument"),
        (lambda: tp.on_event(work), r"on_event\(.* must be a message, signal"),
        (lambda: tp.on_event(tp.error("E"), interrupting=False), r"on_event\(.* always interrupts"),
        (lambda: work.on(tp.error("E")), r"on\(.* always interrupts"),
        (lambda: tp.error("E"), r"error\('E'\) .* use fail"),
        (lambda: [tp.on_event(tp.message("m"))] * 2, r"message\('m'\) .* same scope"),
        (lambda: tp.on_event(tp.signal("s"), tp.end(), interrupting=False), r"end\(.* inside on_event\('s'\)"),
        (lambda: [tp.loop(work, tp.again()), tp.on_event(tp.signal("s"))], r"loop\(.* no exit"),
        (lambda: functools.reduce(lambda s, _: tp.on_event(tp.timer(1), s), range(3000), work), r"on_event.* 100 b"),
        (lambda: build_nested(3000), r"parallel\(.* more than 100 blocks"),
        (lambda: functools.reduce(lambda s, _: s.then(s), range(60), work), r"then\(.* 50,000 steps"),
    ],
)
def test_error_names_block_and_line(make, message):
    with pytest.raises(tp.InvalidBlock, match=f"^{message}") as raised:
        tp.workflow("w", make())
    assert " at test_blocks.py:" in str(raised.value)


def test_race_between_task_and_event_is_rejected_only_under_bpmn_rules():
    subprocess = tp.subprocess("s", tp.race(work, tp.timer(1)))
    assert tp.workflow("w", subprocess).rules == "wflib"
    with pytest.raises(tp.InvalidBlock, match=r"^race\(.* begins with task\('work'\)"):
        tp.workflow("w", subprocess, rules="bpmn")


def test_reused_blocks_count_towards_node_limit():
    doubled = functools.reduce(lambda inner, _: tp.parallel(inner, inner), range(60), work)
    with pytest.raises(tp.InvalidBlock, match="past 1,000 nodes"):
        tp.workflow("w", doubled, limits=towpath.Limits(definition_nodes=1000))


@pytest.mark.parametrize("fork", [tp.parallel, tp.race])
@pytest.mark.parametrize("other", [work, work.then(tp.fail("LOST"))])
def test_end_in_branch_terminates_workflow(fork, other):
    with Simulation() as sim:
        sim.deploy(tp.workflow("w", fork(other, tp.task("quick").then(tp.end("early")))))
        assert sim.start("w").waiting == ["quick", "work"]
        observation = sim.complete("quick")
        assert (observation.state, observation.waiting) == ("SUCCEEDED", [])
        assert "early" in [entry.node_id for entry in sim.history()]


def test_again_repeats_named_loop_up_to_limit():
    inner = tp.loop(tp.assign(n=tp.var("n", 0) + 1), tp.when(tp.var("n") % 2 == 0, tp.again("outer")), until=flag)
    with Simulation() as sim:
        sim.deploy(tp.workflow("w", tp.loop(inner, id="outer", limit=3)))
        observation = sim.start("w", {"flag": False})
        assert (observation.state, observation.context["n"], sim.instance().error.code) == ("FAILED", 6, "LOOP_LIMIT")


def test_subprocess_maps_inputs_and_collects_iteration_outputs():
    price = tp.assign(total=tp.var("item") * tp.var("rate"))
    iterations = tp.subprocess("lines", price, inputs={"rate": 2}, for_each=[1, 2], output="total", into="totals")
    with Simulation() as sim:
        sim.deploy(tp.workflow("w", iterations, tp.human("check"), tp.message("go")))
        sim.start("w")
        sim.act("check", "complete", {"stray": 1})
        observation = sim.message("go", payload={"stray": 2})
        assert (observation.state, observation.context) == ("SUCCEEDED", {"totals": [2, 4]})


def test_subprocess_computes_outputs_from_local_variables():
    double = tp.subprocess("s", tp.assign(n=tp.var("n") * 2), inputs={"n": 4}, outputs={"result": tp.var("n") + 1})
    with Simulation() as sim:
        sim.deploy(tp.workflow("w", double))
        assert sim.start("w").context == {"result": 9}


def test_wait_ends_on_callback_or_timeout():
    signing = tp.wait("signing", into="envelope").timeout(timedelta(days=3), tp.fail("NOT_SIGNED"))
    for verb, arguments, state in [("resume", ("signing", 4), "SUCCEEDED"), ("advance", ("P3D",), "FAILED")]:
        with Simulation() as sim:
            sim.deploy(tp.workflow("w", signing))
            sim.start("w")
            assert getattr(sim, verb)(*arguments).state == state
