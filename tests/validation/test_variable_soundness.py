"""On the real core, an accepted definition never reads an absent variable. TOWPATH_SEEDS sets the sample size."""

import os
import random
from collections import Counter

import pytest

import towpath as tp
from tests.support.core_harness import CoreHarness
from tests.support.event_subprocesses import add_random_event_subprocesses
from tests.support.random_bpmn import generate_graph
from tests.support.random_workflows import generate_workflow
from tests.validation.test_scope_soundness import add_level
from towpath.core.tokens import WaitKind
from towpath.core.triggers import MessageReceived, SignalReceived, TaskCompleted, TaskEscalated, TaskFailed
from towpath.nodes.activities.user_task import Act
from towpath.validation.variable_flow import PathBits, solve_flow
from towpath.validation.variable_graph import VariableGraph

SEEDS = int(os.environ.get("TOWPATH_SEEDS", "30"))
LIMITS = tp.Limits(moves_without_trigger=100, explored_states=400)
TRIGGER_TYPES = {WaitKind.JOB: TaskCompleted, WaitKind.MESSAGE: MessageReceived, WaitKind.SIGNAL: SignalReceived}


def generate_flat(rng):
    definition = generate_workflow(rng, size=rng.randint(2, 6))
    if rng.random() < 0.3:
        add_random_event_subprocesses(rng, definition)
    return definition


def generate_nested(rng):
    definition = {"id": "nested", "nodes": {}, "edges": []}
    add_level(rng, definition, None, depth=1)
    return definition


def generate_bpmn(rng):
    definition = generate_graph(rng, deep=True)
    for node in definition["nodes"].values():
        # A merged result would make every later read valid.
        if node["nodeType"] in ("TASK", "STATE") or node.get("eventType") == "MESSAGE":
            node["config"] = node.get("config", {}) | {"resultVariable": "out"}
        if "multiInstance" in node:  # A definition without any activity never writes `out`.
            node["multiInstance"]["output"] = {"var": ["out", 0]}
    return definition


def add_accepted_reads(definition):
    """Each node writes a variable of its own, and first reads every variable that the analysis accepts there."""
    names = {node_id: f"v{index}" for index, node_id in enumerate(definition["nodes"])}
    for node_id, name in names.items():
        definition["nodes"][node_id]["effects"] = [{"set": {"copy": {"var": "probe"}}}, {"set": {name: 1}}]
    if not (validated := tp.validate_workflow_definition(definition, limits=LIMITS).result):
        return False
    graph, bits = VariableGraph(validated, {}, checks_expressions=True), PathBits([*names.values(), "local"])
    solve_flow(graph.points, bits)
    for point in (read.point for read in graph.reads if read.path == "probe"):
        reads = [{"require": {"var": name}} for name, index in bits.indexes.items() if point.defined >> index & 1]
        definition["nodes"][point.node_id]["effects"][0] = {"set": {"copy": reads}}
    return True


def apply_random_trigger(rng, run):
    """Return False if no token waits for a trigger."""
    kinds = {*TRIGGER_TYPES, WaitKind.USER_TASK}
    if not (tokens := [t for t in run.instance.tokens.values() if t.timer or (t.wait and t.wait.kind in kinds)]):
        return False
    token = rng.choices(tokens, [1 if token.subscription_owner_id else 4 for token in tokens])[0]
    if token.timer:
        run.advance_clock_to(max(run.now_ms, run.instance.find_next_timer()[0]))
    elif token.wait.kind is WaitKind.USER_TASK:
        run.apply(Act(token.ticket, rng.choice(run.plan.nodes[token.position_node_id].edges).action))
    elif token.wait.kind is WaitKind.JOB and rng.random() < 0.15:
        run.apply(rng.choice([TaskFailed(token.ticket, "BAD"), TaskEscalated(token.ticket, "HELP")]))
    else:
        run.apply(TRIGGER_TYPES[token.wait.kind](token.ticket, rng.random() < 0.4))
    return True


@pytest.mark.parametrize("generate", [generate_flat, generate_nested, generate_bpmn])
def test_accepted_definition_never_reads_an_absent_variable(generate):
    outcomes = Counter()
    for seed in range(SEEDS):
        definition = generate(rng := random.Random(seed))
        if not add_accepted_reads(definition):
            continue
        names = ["go", *(f"to_{node_id}" for node_id in definition["nodes"] if generate is generate_bpmn)]
        definition["inputSchema"] = {"type": "object", "required": names}
        assert tp.validate_workflow_definition(definition).errors == [], seed
        for _ in range(2):
            run = CoreHarness(definition, {name: rng.random() < 0.6 for name in names}, limits=LIMITS)
            for _ in range(40):
                assert "CONDITION_EVALUATION_FAILED" not in run.incidents.values(), (seed, run.incidents)
                if len(run.instance.tokens) > 60 or not apply_random_trigger(rng, run):
                    break
            outcomes[run.instance.state] += 1
    assert outcomes["SUCCEEDED"] > SEEDS / 4, outcomes
