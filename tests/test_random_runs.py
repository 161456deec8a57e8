"""Runs random valid definitions and checks their invariants. TOWPATH_SEEDS sets the number of definitions."""

import os
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

import towpath as tp
from tests.support.activities import build_edge
from tests.support.core_harness import CoreHarness, capture_state
from tests.support.event_subprocesses import add_random_event_subprocesses
from tests.support.flows import build_event, build_graph, build_task
from tests.support.random_workflows import generate_workflow, mutate_workflow
from towpath._util.values import encode_json
from towpath.core.instance import TERMINAL_STATES
from towpath.core.tokens import WaitKind
from towpath.core.triggers import (
    Cancel,
    MessageReceived,
    RetryIncidents,
    SignalReceived,
    TaskCompleted,
    TaskEscalated,
    TaskFailed,
    TimerFired,
)
from towpath.nodes.activities.user_task import Act
from towpath.nodes.activities.wait import ExpireExternal, ResumeExternal
from towpath.storage.snapshots import decode_instance, encode_patch, encode_snapshot
from towpath.testing import Simulation
from towpath.testing.observation import list_named_tokens

SEEDS = int(os.environ.get("TOWPATH_SEEDS", "60"))
CORE_RUNS_PER_SEED = 10
MAX_STEPS = 60
MAX_TOKENS = 200
"""A mutant may loop for ever, and multiply its tokens as it does. Such a run is cancelled."""
LIMITS = tp.Limits(moves_without_trigger=300)
EXPECTED_FAULTS = {"UNCAUGHT", "ENDLESS_LOOP", "CONDITION_EVALUATION_FAILED"}
FAULTING_EFFECT = {"set": {"fixed": {"if": [{"+": [{"var": "fixed"}, 0]}, None, None]}}}

pytestmark = pytest.mark.timeout(180 + SEEDS)


def generate_valid_workflow(seed, advanced=False):
    """Odd seeds give mutants, and multiples of 3 event subprocesses. Some nodes fault until `fixed` is set."""
    rng = random.Random(seed)
    definition = generate_workflow(rng, size=rng.randint(2, 9), advanced=advanced)
    for _ in range(8 * (seed % 2)):
        mutant = mutate_workflow(rng, definition)
        if tp.validate_workflow_definition(mutant).result:
            definition = mutant
    if seed % 3 == 0:
        add_random_event_subprocesses(rng, definition)
    for node_id, node in definition["nodes"].items():
        if rng.random() < 0.05:
            node["effects"] = [*node.get("effects", []), FAULTING_EFFECT]
        if node.get("eventType") == "MESSAGE" and not node.get("throw"):
            node["config"]["resultVariable"] = f"got_{node_id}"
    return definition


def list_trigger_options(rng, definition, tokens):
    """Return pairs of a token and a function from its ticket to a trigger. None as the function advances the clock."""
    nodes, options = definition["nodes"], []
    by_ticket = {token.ticket: token for token in tokens}
    assert any(not token.subscription_owner_id for token in tokens) or not tokens, "only subscriptions are left"
    for token in tokens:
        node = nodes[token.position_node_id]
        code = node.get("config", {}).get("errorCode") or node.get("config", {}).get("escalationCode")
        if token.incident:
            assert token.incident.code in EXPECTED_FAULTS, token.incident
            options.append((token, lambda ticket: RetryIncidents({"fixed": 1}, ticket=ticket)))
        elif node["nodeType"] == "STATE" and token.wait:
            actions = [edge["action"] for edge in definition["edges"] if edge["sourceNodeID"] == token.position_node_id]
            options.append((token, lambda ticket, actions=actions: Act(ticket, rng.choice(actions))))
        elif node["nodeType"] == "WAIT" and token.wait:
            options.append((token, rng.choice([ResumeExternal, ExpireExternal, None])))
        elif token.timer:
            options.append((token, None))
        elif token.wait is None:
            continue
        elif token.wait.kind is WaitKind.JOB:
            options += [(token, lambda ticket: TaskCompleted(ticket, rng.random() < 0.4))] * 2
            if rng.random() < 0.1:
                options.append((token, lambda ticket: TaskFailed(ticket, "UNCAUGHT")))
        elif token.wait.kind is WaitKind.MESSAGE:
            options.append((token, lambda ticket: MessageReceived(ticket, rng.randrange(100))))
        elif token.wait.kind is WaitKind.SIGNAL:
            options.append((token, SignalReceived))
        elif code and node["nodeType"] == "START":
            jobs = [job for job in tokens if job.wait and job.wait.kind is WaitKind.JOB]
            kind = TaskFailed if node["config"]["triggerType"] == "ERROR" else TaskEscalated
            # The job may be outside the scope of this subscription, so an error has the code that may go uncaught.
            code = "UNCAUGHT" if kind is TaskFailed else code
            options += [(job, lambda ticket, kind=kind, code=code: kind(ticket, code)) for job in jobs[-1:]]
        elif code and (activity := by_ticket[token.subscription_owner_id]).wait and activity.wait.kind is WaitKind.JOB:
            kind = TaskFailed if node["eventType"] == "ERROR" else TaskEscalated
            options.append((activity, lambda ticket, kind=kind, code=code: kind(ticket, code)))
    return options


def choose_option(rng, options, tokens):
    assert options, f"deadlock at {[token.position_node_id for token in tokens]}"
    return rng.choice(options)


def build_child(definition):
    """The child throws what the parent's boundary events catch. The result of its last task decides if it fails."""
    throw_events = [
        build_event(node["eventType"], **node["config"])
        for node in definition["nodes"].values()
        if node.get("eventType") in ("ERROR", "ESCALATION")
        and definition["nodes"].get(node.get("attachedToNodeID"), {}).get("nodeType") == "SUBPROCESS"
    ]
    inner = {
        "first": build_task(),
        **{f"raise{n}": node for n, node in enumerate(throw_events)},
        "last": build_task(result="fails"),
    }
    inner["split"] = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
    child = build_graph(
        "child", inner | {"failed": {"nodeType": "END", "config": {"errorCode": "NO"}}}, ["start", *inner]
    )
    child["edges"] += [
        build_edge("split", "failed", condition={"var": "fails"}),
        build_edge("split", "end", isDefault=True),
    ]
    return child


def may_detach(definition):
    configs = [node["config"] for node in definition["nodes"].values() if node["nodeType"] == "SUBPROCESS"]
    return any(config["join"] not in ("all", "settled") and not config.get("cancelRemaining") for config in configs)


async def run_simulation(seed, **options):
    definition, rng = generate_valid_workflow(seed, advanced=seed % 4 > 1), random.Random(seed)
    definitions = {"random": definition, "child": build_child(definition)}
    async with Simulation(tp.App("memory://", limits=LIMITS), **options) as simulation:
        for each in definitions.values():
            await simulation.deploy(each)
        observations = [await simulation.start("random")]
        root_id = (await simulation.instance()).id
        while observations[-1].state not in TERMINAL_STATES:
            tree = await simulation.driver.read_tree(root_id)
            named = [(name, token) for name, _, token in list_named_tokens(tree)]
            if len(tree) > 2:
                # Ids are random, and the choice must not depend on them.
                spawned = [e.detail["child_id"] for e in await simulation.history() if e.type == "CHILD_SPAWNED"]
                tree = sorted(tree, key=lambda member, order=(root_id, *spawned): order.index(member.id))
            tokens = [token for _, token in named]
            trigger_options = [
                option
                for member in tree
                for option in list_trigger_options(rng, definitions[member.definition_id], list(member.tokens.values()))
            ]
            token, create_trigger = choose_option(rng, trigger_options, tokens)
            node = next(name for name, each in named if each is token)
            same_node_tokens = [t for name, t in named if name == node and (t.incident if token.incident else t.wait)]
            if len(observations) > MAX_STEPS or len(tokens) > MAX_TOKENS:
                observations.append(await simulation.cancel())
            elif token.incident:
                observations.append(await simulation.retry(node, {"fixed": 1}, nth=same_node_tokens.index(token)))
            elif create_trigger is None:
                observations.append(await simulation.advance("PT20M"))
            else:
                observations.append(await simulation.trigger(node, create_trigger, nth=same_node_tokens.index(token)))
            assert not observations[-1].rejected
        history = await simulation.history()
        assert {entry.detail["code"] for entry in history if entry.type == "FAULT"} <= EXPECTED_FAULTS
        for member in await simulation.driver.read_tree(root_id):
            if member.state not in TERMINAL_STATES:
                assert may_detach(definition) and member.state == "WAITING", "an orphan"
                await simulation.driver.trigger(member.id, Cancel())
            instance = (await simulation.driver.app.session().read(member.id)).instance
            assert (instance.tokens, instance.scopes, instance.notes) == ({}, {}, {})
        await simulation.driver.run_until_idle()
    return observations, [(entry.type, entry.node_id, entry.timestamp) for entry in history]


async def test_runs_leave_no_state_and_are_identical_with_a_restart_after_every_step(tmp_path):
    outcomes, db = Counter(), tmp_path / "random.db"
    for seed in range(SEEDS):
        try:
            observations, history = await run_simulation(seed)
            assert await run_simulation(seed, db=db, restart=True) == (observations, history)
            with closing(sqlite3.connect(db)) as connection:
                for table in ("jobs", "timers", "incidents", "leases", "waits", "commands"):
                    assert connection.execute(f"SELECT * FROM towpath_{table}").fetchall() == [], table
                # An unconsumed message stays buffered, and would be delivered in the run of a later seed.
                connection.executescript("DELETE FROM towpath_messages")
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        outcomes[observations[-1].state.value] += 1
        outcomes["steps"] += len(observations)
        outcomes.update(entry[0].value for entry in history if entry[0].startswith("CHILD"))
    print(outcomes)
    assert outcomes["CHILD_SPAWNED"] > outcomes["CHILD_ENDED"] > 0
    assert outcomes["SUCCEEDED"] > SEEDS / 2


def run_on_core(seed):
    definition, rng = generate_valid_workflow(seed), random.Random(seed)
    strategy = rng.choice([tp.ReuseTokenStrategy, tp.NewTokenPerIterationStrategy])()
    run = CoreHarness(definition, limits=LIMITS, strategy=strategy)
    instance, parts = run.instance, [encode_snapshot(run.instance)]
    origin = encode_json(instance.origin)
    while instance.state not in TERMINAL_STATES:
        tokens = list(instance.tokens.values())
        assert len({token.id for token in tokens}) == len(tokens)
        assert all(instance.list_descendants(scope)[1] for scope in instance.scopes.values()), "a scope with no token"
        token, create_trigger = choose_option(rng, list_trigger_options(rng, definition, tokens), tokens)
        if instance.version > MAX_STEPS or len(tokens) > MAX_TOKENS:
            run.apply(Cancel())
        elif create_trigger is None:
            due_ms, ticket = instance.find_next_timer()
            run.now_ms = max(run.now_ms, due_ms)
            run.apply(TimerFired(ticket))
        else:
            run.apply(create_trigger(token.ticket))
        parts.append(encode_patch(run.changes))
        rebuilt = decode_instance("run", instance.version, instance.state, origin, parts)
        assert capture_state(rebuilt) == capture_state(instance)
        if rng.random() < 0.1:
            parts = [encode_snapshot(instance)]
    assert (instance.tokens, instance.scopes, instance.incident_count, instance.find_next_timer()) == ({}, {}, 0, None)
    assert {entry.detail["code"] for entry in run.history if entry.type == "FAULT"} <= EXPECTED_FAULTS
    assert sum(token.parent_token_id is None for token in run.rebuild_all_tokens().values()) == 1
    return instance.state.value


def test_state_rebuilt_from_patches_equals_live_state():
    outcomes = Counter()
    for seed in range(SEEDS * CORE_RUNS_PER_SEED):
        try:
            outcomes[run_on_core(seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(outcomes)
    assert outcomes["SUCCEEDED"] > outcomes.total() / 2
