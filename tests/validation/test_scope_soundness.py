"""Scopes and multi-instance activities are sound under the default rules. TOWPATH_SEEDS sets the sample size."""

import copy
import os
import random
from collections import Counter

import towpath as tp
from tests.support.core_harness import CoreHarness
from tests.support.random_workflows import generate_workflow, mutate_workflow
from tests.validation.token_game import TokenGame
from towpath.core.instance import TERMINAL_STATES
from towpath.core.tokens import WaitKind
from towpath.core.triggers import MessageReceived, RetryIncidents, SignalReceived, TaskCompleted

SEEDS = int(os.environ.get("TOWPATH_SEEDS", "40"))
MAX_STEPS, MAX_TOKENS = 80, 100
LIMITS = tp.Limits(moves_without_trigger=300)
TRIGGER_TYPES = {WaitKind.JOB: TaskCompleted, WaitKind.MESSAGE: MessageReceived, WaitKind.SIGNAL: SignalReceived}


def build_level(rng):
    """Return a flat definition with one START. It is usually valid, and often not block-structured."""
    level = generate_workflow(rng, size=rng.randint(1, 4))
    for _ in range(3):
        mutant = mutate_workflow(rng, level)
        has_one_start = sum(node["nodeType"] == "START" for node in mutant["nodes"].values()) == 1
        if has_one_start and (rng.random() < 0.05 or tp.validate_workflow_definition(mutant).result):
            level = mutant
    return level


def add_level(rng, definition, parent_id, depth):
    """Add random contents to the scope `parent_id`. Return them and all nested levels as flat definitions."""
    prefix = f"{parent_id}." if parent_id else ""

    def add_prefix(fields):
        return {name: prefix + value if value and name.endswith("NodeID") else value for name, value in fields.items()}

    levels = [build_level(rng)]
    definition["edges"] += map(add_prefix, levels[0]["edges"])
    for key, node in copy.deepcopy(levels[0]["nodes"]).items():
        node = definition["nodes"][prefix + key] = add_prefix(node) | {"parentNodeID": parent_id}
        if node["nodeType"] != "TASK":
            continue
        if rng.random() < 0.3:
            node["multiInstance"] = {"count": rng.randint(0, 2), "sequential": rng.random() < 0.5}
        if rng.random() < 0.2:
            node["mapping"] = {"inputs": {"local": 1}}
        if depth and rng.random() < 0.25:
            node["nodeType"] = "SCOPE"
            del node["config"]
            levels += add_level(rng, definition, prefix + key, depth - 1)
    if depth and rng.random() < 0.4:
        scope_id = f"{prefix}handler"
        definition["nodes"][scope_id] = {"nodeType": "SCOPE", "triggeredByEvent": True, "parentNodeID": parent_id}
        levels += add_level(rng, definition, scope_id, depth - 1)
        for node in definition["nodes"].values():
            if (node["nodeType"], node["parentNodeID"]) == ("START", scope_id):
                node["config"] = {"triggerType": "SIGNAL", "signalName": scope_id, "interrupting": rng.random() < 0.5}
    return levels


def run_with_random_triggers(rng, definition):
    """Return the final state, or None if the run exceeds the step or token limit."""
    run = CoreHarness(definition, limits=LIMITS)
    while run.instance.state not in TERMINAL_STATES:
        tokens = list(run.instance.tokens.values())
        if run.instance.version > MAX_STEPS or len(tokens) > MAX_TOKENS:
            return None
        assert set(run.incidents.values()) <= {"ENDLESS_LOOP"}
        ready = [
            token
            for token in tokens
            if token.incident or token.timer or (token.wait and token.wait.kind in TRIGGER_TYPES)
        ]
        # Boundary events and event subprocesses may never fire, so they do not prevent a deadlock.
        assert any(not token.subscription_owner_id for token in ready), [token.position_node_id for token in tokens]
        token = rng.choices(ready, [1 if token.subscription_owner_id else 5 for token in ready])[0]
        if token.incident:
            run.apply(RetryIncidents({}, ticket=token.ticket))
        elif token.timer:
            run.advance_clock_to(max(run.now_ms, run.instance.find_next_timer()[0]))
        else:
            run.apply(TRIGGER_TYPES[token.wait.kind](token.ticket, rng.random() < 0.4))
    return run.instance.state


def test_nested_definition_is_valid_only_if_every_level_is_sound_and_never_deadlocks():
    outcomes = Counter()
    for seed in range(SEEDS):
        rng = random.Random(seed)
        definition = {"id": "nested", "nodes": {}, "edges": []}
        levels = add_level(rng, definition, None, depth=2)
        is_valid = tp.validate_workflow_definition(definition).result is not None
        assert is_valid == all(tp.validate_workflow_definition(level).result for level in levels), seed
        if not is_valid:
            outcomes["rejected"] += 1
            continue
        try:
            for level in levels:
                TokenGame(level).explore(max_states=500)
            outcomes.update(run_with_random_triggers(rng, definition) for _ in range(3))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes["SUCCEEDED"] > SEEDS / 2
    assert outcomes["rejected"] > 0
