"""Under the bpmn rules, CAN_DEADLOCK is reported exactly if a deadlock exists. TOWPATH_SEEDS sets the sample size."""

import os
import random
import re
from collections import Counter

import pytest

import towpath as tp
from tests.support.builder_driver import create_handler_registry
from tests.support.core_harness import capture_state
from tests.support.random_bpmn import generate_graph
from tests.support.random_workflows import generate_workflow
from tests.support.reference_model import ReferenceModel, StateSpaceTooLarge
from towpath._util.values import encode_json
from towpath.compiler import compile_definition
from towpath.core.faults import FaultPolicy
from towpath.core.instance import TERMINAL_STATES, Instance, Origin
from towpath.core.plan import ExecutionConfig
from towpath.core.step import create_first_step
from towpath.core.tokens import WaitKind
from towpath.core.triggers import (
    Cancel,
    MessageReceived,
    RetryIncidents,
    SetVariables,
    Start,
    TaskCompleted,
    TaskFailed,
)
from towpath.nodes.activities.user_task import Act
from towpath.storage.snapshots import decode_instance, encode_patch, encode_snapshot

SEEDS = int(os.environ.get("TOWPATH_SEEDS", "120"))
LIMITS = tp.Limits(explored_states=400, moves_without_trigger=100)

pytestmark = pytest.mark.timeout(180 + SEEDS)


def count_outcomes(check, seeds):
    outcomes = Counter()
    for seed in range(seeds):
        try:
            outcomes[check(random.Random(seed))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(outcomes)
    return outcomes


def compare_with_token_game(rng):
    definition = generate_graph(rng)
    errors = tp.validate_workflow_definition(definition, limits=LIMITS).errors
    if errors and errors[0].code != "CAN_DEADLOCK":
        return errors[0].code.value
    game = ReferenceModel(definition)
    run = re.search(r"after this run: (.*)\. Where", errors[0].message)[1].split("; ") if errors else None
    assert not run or run[0] == "..." or game.ends_in_deadlock(run)
    try:
        assert game.find_shortest_deadlock(max_states=500) == (run and len(run))
    except StateSpaceTooLarge:
        return "too large for the game"
    return "deadlocks" if errors else "sound"


def test_result_and_shortest_trace_match_exhaustive_token_game():
    outcomes = count_outcomes(compare_with_token_game, 3 * SEEDS)
    assert min(outcomes["sound"], outcomes["deadlocks"]) > SEEDS / 4


def choose_trigger(rng, instance, conditions):
    tokens = [token for token in instance.tokens.values() if token.incident or token.wait]
    tokens = [token for token in tokens if token.incident or token.wait.kind not in (WaitKind.SCOPE, WaitKind.OTHER)]
    assert any(not token.subscription_owner_id for token in tokens), f"stuck: {instance.tokens}"
    token, values = rng.choice(tokens), {name: rng.random() < 0.5 for name in conditions}
    if instance.version > 40 or len(instance.tokens) > 60:
        return Cancel()
    if token.incident:
        assert token.incident.code in ("NO_MATCHING_EDGE", "ENDLESS_LOOP", "BAD"), token.incident
        return RetryIncidents(values, ticket=token.ticket)
    if rng.random() < 0.1:
        return TaskFailed(token.ticket, "BAD") if token.wait.kind is WaitKind.JOB else SetVariables(values)
    values["out"] = instance.version
    if token.wait.kind is WaitKind.USER_TASK:
        return Act(token.ticket, "complete", values)
    return (TaskCompleted if token.wait.kind is WaitKind.JOB else MessageReceived)(token.ticket, values)


def run_with_reloaded_copy(rng):
    draft = generate_graph(rng, deep=rng.random() < 0.7)
    if not (definition := tp.validate_workflow_definition(draft, limits=LIMITS).result):
        return "rejected"
    plan = compile_definition(
        definition, ExecutionConfig(handlers=create_handler_registry(), policy=FaultPolicy.INCIDENT, limits=LIMITS)
    )
    conditions = [edge["condition"]["var"] for edge in draft["edges"] if "condition" in edge]
    origin = Origin("flow", "v1", plan.resolve_start_node_id(None), "seed", 0)
    live, reloaded, parts = Instance("run", origin), Instance("run", origin), []
    trigger = Start(origin, {name: rng.random() < 0.5 for name in conditions})
    while True:
        create_first_step(plan, live).apply(trigger, 0)
        (step := create_first_step(plan, reloaded)).apply(trigger, 0)
        changes = step.changes
        parts = [*parts, encode_patch(changes)] if rng.random() < 0.7 else [encode_snapshot(reloaded)]
        reloaded = decode_instance("run", reloaded.version, reloaded.state, encode_json(origin), parts)
        assert capture_state(reloaded) == capture_state(live)
        assert all(fault.type != "INVARIANT_VIOLATION" for fault in changes.faults)
        assert_no_leaked_state(live)
        if live.state in TERMINAL_STATES:
            return live.state.value
        trigger = choose_trigger(rng, live, conditions)


def assert_no_leaked_state(instance):
    """This runs after every step, because the end of an instance removes any leaked state."""
    tokens = instance.tokens
    assert len({token.id for token in tokens.values()}) == len(tokens)
    for scope in instance.scopes.values():
        assert instance.list_descendants(scope)[1] and (scope.owner_ticket is None or scope.owner_ticket in tokens)
    for key, value in instance.notes.items():
        if key.startswith("action variable/"):
            # There is one for each variable name, however many tokens and iterations have written it.
            assert key.partition("/")[2] in {*instance.context, "out"}
        elif not key.startswith("join "):
            assert key.partition("/")[0] in instance.scopes
        elif isinstance(value, list):
            assert set(value) <= set(tokens)
        else:
            assert value == sum(other.startswith(f"{key}#") for other in instance.notes)


def test_valid_definition_runs_identically_when_reloaded_after_every_step():
    assert count_outcomes(run_with_reloaded_copy, 3 * SEEDS)["SUCCEEDED"] > SEEDS / 2


def validate_under_both_rules(rng):
    definition = generate_workflow(rng, size=rng.randint(2, 9), advanced=True)
    nodes = definition["nodes"]
    if any(node.get("gatewayType") == "DISCRIMINATOR" for node in nodes.values()):
        return "has a discriminator"
    errors = tp.validate_workflow_definition(definition | {"rules": "bpmn"}).errors
    for error in errors:
        # BPMN's OR join would not wait for a branch on its way to a terminate END, and the default rules' does.
        assert error.code == "OR_JOIN_NOT_PAIRED" and "leaves for" in error.message
    return "rejected" if errors else "accepted"


def test_structured_definition_is_valid_under_bpmn_rules_unless_gateway_semantics_differ():
    outcomes = count_outcomes(validate_under_both_rules, SEEDS)
    assert outcomes["accepted"] > SEEDS / 4
