"""Iterations within the limits are no endless loop, and what they hold is bounded."""

import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness
from towpath.core import step

var = tp.var
LIMITS = tp.Limits(moves_without_trigger=100)
COUNT = tp.assign(count=var("count", 0) + 1)


def run_steps(*steps, context=None, limits=LIMITS):
    return CoreHarness(tp.definition_to_dict(tp.workflow("flow", *steps)), context, limits=limits)


@pytest.mark.parametrize("sequential", [False, True])
def test_nested_iterations_with_inner_loops_are_no_endless_loop(sequential):
    loop = tp.assign(passes=0), tp.loop(tp.assign(passes=var("passes") + 1), COUNT, until=var("passes") >= 3)
    inner = tp.subprocess("inner", *loop, count=20, sequential=sequential)
    run = run_steps(tp.subprocess("outer", inner, count=20, sequential=sequential), COUNT)
    assert (run.incidents, run.context["count"]) == ({}, 1201)


def test_wide_fork_is_no_endless_loop():
    run = run_steps(tp.parallel(*[COUNT] * 200))
    assert (run.incidents, run.context["count"]) == ({}, 200)


def test_endless_loop_inside_iterations_reaches_the_limit_only_once():
    run = run_steps(tp.subprocess("each", tp.loop(COUNT, until=var("count") < 0), count=200))
    assert set(run.incidents.values()) == {"ENDLESS_LOOP"}
    assert run.context["count"] < 100


def test_endless_loop_around_iterations_stops_after_a_few_passes():
    run = run_steps(tp.loop(tp.subprocess("each", COUNT, count=50), until=var("count") < 0))
    assert set(run.incidents.values()) == {"ENDLESS_LOOP"}
    assert run.context["count"] <= 11 * 50


def test_outputs_are_limited_as_they_accumulate():
    each = tp.subprocess("each", tp.task("a", into="out"), count=5, output="out", into="all")
    run = run_steps(each, limits=tp.Limits(value_bytes=1000))
    for _ in range(2):
        run.complete("a", "x" * 400)
    assert run.incidents == {}
    run.complete("a", "x" * 400)
    assert run.incidents == {"each#done": "CONTEXT_TOO_LARGE"}


def test_results_of_iterations_count_towards_local_bytes_until_the_iteration_ends():
    each = tp.subprocess("each", tp.task("a", into="document"), tp.task("b"), count=3)
    run = run_steps(each, limits=tp.Limits(local_bytes=2500))
    for _ in range(3):
        run.complete("a", "x" * 1000)
    assert run.incidents == {"a": "CONTEXT_TOO_LARGE"}
    run.complete("b")
    run.retry()
    run.complete("a", "x" * 1000)
    run.complete("b")
    run.complete("b")
    assert (run.instance.state, run.instance.local_bytes) == ("SUCCEEDED", 0)


@pytest.mark.parametrize(
    "options", [{"steps": tp.task("a", payload=["text"])}, {"steps": tp.task("a"), "inputs": {"copy": var("text")}}]
)
def test_payloads_and_inputs_count_towards_local_bytes(options):
    each = tp.subprocess("each", options["steps"], count=5, inputs=options.get("inputs"))
    run = run_steps(each, context={"text": "x" * 1000}, limits=tp.Limits(local_bytes=2500))
    assert (run.waiting.count("a"), run.instance.incident_count) == (2, 3)
    assert set(run.incidents.values()) == {"CONTEXT_TOO_LARGE"}


def test_nested_iterations_stop_at_the_token_limit():
    nested = tp.subprocess("outer", tp.subprocess("inner", tp.task("a"), count=30), count=30)
    run = run_steps(nested, limits=tp.Limits(tokens=200))
    assert set(run.incidents.values()) == {"TOO_MANY_CHILDREN"}
    assert len(run.instance.tokens) < 300


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("budget", [(step, "_MAX_STEP_BYTES", 50), (step, "_MAX_STEP_ENTRIES", 40)])
async def test_full_step_defers_its_tokens_to_later_steps(sim, monkeypatch, budget, sequential):
    monkeypatch.setattr(*budget)
    steps = tp.parallel(tp.assign(text="x" * 20), COUNT), tp.when(var("i") == 7, tp.task("a"))
    each = tp.subprocess("each", *steps, count=30, index="i", sequential=sequential, output="i", into="all")
    await sim.deploy(tp.workflow("flow", each))
    assert (await sim.start("flow")).waiting == ["a"]
    observation = await sim.complete("a")
    assert (observation.state, observation.context["count"]) == ("SUCCEEDED", 30)
    assert observation.context["all"] == list(range(30))
    assert (await sim.instance()).version > 5


def test_thrown_payloads_count_towards_the_size_of_a_step(monkeypatch):
    monkeypatch.setattr(step, "_MAX_STEP_BYTES", 2500)
    run = run_steps(tp.subprocess("each", tp.send("m", payload=["text"]), count=50), context={"text": "x" * 1000})
    assert len(run.changes.thrown) == 2


async def test_endless_loop_that_writes_large_values_stops_after_a_few_steps(sim, monkeypatch):
    monkeypatch.setattr(step, "_MAX_STEP_BYTES", 1000)
    await sim.deploy(tp.workflow("flow", tp.loop(tp.assign(copy=var("text")), COUNT, until=var("count") < 0)))
    observation = await sim.start("flow", {"text": "x" * 600})
    assert [incident.code for incident in (await sim.instance()).incidents] == ["ENDLESS_LOOP"]
    assert observation.context["count"] < 50
