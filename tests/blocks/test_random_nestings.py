"""TOWPATH_NESTINGS sets the number of seeds."""

import os
import re
from collections import Counter
from random import Random

import towpath as tp
from tests.blocks.nestings import CONTEXT, NestingGenerator, get_expected_result
from towpath import App, Job, TaskError, validate_workflow_definition
from towpath.testing import Simulation

SEEDS = int(os.environ.get("TOWPATH_NESTINGS", "100"))


def try_build(*steps, rules="wflib"):
    """Return the definition, or None after checking that each error names a block and no node."""
    try:
        definition = tp.workflow("random", *steps, rules=rules)
    except tp.InvalidBlock as invalid_block:
        messages = [error.message for error in invalid_block.errors]
    else:
        assert validate_workflow_definition(definition).warnings == []
        return definition
    assert messages
    for message in messages:
        assert re.match(r"(?!workflow)\w+\(.*\) at (test_random_)?nestings\.py:\d+: ", message)
        assert not re.search(r"Node '|Edge '|nodes[.\[]|gateway|split|:(join|merge|until|again|end)", message)
    return None


async def test_random_nesting_is_rejected_or_matches_reference_semantics():
    app, marks, run_counts = App("memory://"), [], Counter()

    @app.task
    async def mark(job: Job):
        marks.append(job.node_id)
        return {"stray": True}

    @app.task
    async def refuse(job: Job):
        marks.append(job.node_id)
        raise TaskError("NO")

    for seed in range(SEEDS):
        fragment = NestingGenerator(Random(seed)).path(1 + seed % 3)
        if definition := try_build(fragment.block, rules="bpmn" if seed % 4 == 3 else "wflib"):
            marks.clear()
            async with Simulation(app) as sim:
                await sim.deploy(definition)
                await sim.start("random", CONTEXT)
                observation = await sim.advance("P20000D")
            assert (marks, observation.state) == get_expected_result(fragment), f"seed {seed}"
            assert (observation.context, observation.incidents) == (CONTEXT, []), f"seed {seed}"
            run_counts[definition.rules] += 1
    assert run_counts["wflib"] > SEEDS / 3
    assert run_counts["bpmn"] > SEEDS / 20


def build_random_block(random, depth, extra=lambda: ()):
    """Nest any blocks. `extra` fills each gap, except before the step from which a fork or loop derives its id."""
    name = f"n{random.randrange(8)}"
    flag = tp.var(name) > 1

    def path():
        first = build_random_block(random, depth - 1, extra)
        rest = [(build_random_block(random, depth - 1, extra), extra()) for _ in range(random.randrange(2))]
        return [first, extra(), rest]

    def padded_path():
        return [extra(), path()]

    leaves = [tp.task(name), tp.message(name), tp.timer("P1D"), tp.assign(n=1), tp.send(name), tp.escalate(name)] * 2
    leaves += [tp.end(), tp.end(name, terminate=False), tp.fail(name), tp.again(), tp.again("outer")]
    factories = [
        lambda: tp.when(flag, padded_path()).otherwise(padded_path()),
        lambda: tp.inclusive(tp.when(flag, padded_path()), tp.when(~flag, padded_path())),
        lambda: tp.parallel(path(), padded_path()),
        lambda: tp.race(path(), padded_path()),
        lambda: tp.loop(padded_path(), until=flag, limit=random.choice([None, 2])),
        lambda: tp.loop(padded_path(), tp.when(flag, tp.again()), id="outer"),
        lambda: tp.loop(path(), tp.again()),
        lambda: tp.task(name).catch("*", padded_path()).on(tp.signal(name), padded_path()),
        lambda: tp.human(name, tp.action("a", padded_path()), tp.action("b", padded_path(), guard=flag)),
        lambda: tp.children(name).on_unmet(padded_path()).interrupt_on(tp.escalation(name), padded_path()),
        lambda: tp.subprocess(name, padded_path(), for_each=random.choice([None, "items"])),
        lambda: tp.subprocess(
            name, padded_path(), tp.on_event(tp.signal(name), padded_path(), interrupting=random.random() < 0.5)
        ),
    ]
    return random.choice(factories)() if depth and random.random() < 0.8 else random.choice(leaves)


def test_random_block_is_valid_or_error_names_block():
    valid = sum(try_build(build_random_block(Random(seed), 1 + seed % 3)) is not None for seed in range(SEEDS * 4))
    assert SEEDS < valid < SEEDS * 3.5


def insert_step(seed, index, step):
    indexes = iter(range(10**6))
    return build_random_block(Random(seed), 2, lambda: step if next(indexes) == index else ())


def test_inserting_step_preserves_other_ids():
    compared = 0
    others = [tp.task("new"), tp.parallel(tp.task("new"), tp.timer("P9D")), tp.when(tp.var("new"), tp.task("new"))]
    for seed in range(SEEDS):
        if not (before := try_build(insert_step(seed, -1, ()))):
            continue
        step = others[seed % len(others)]
        added = tp.workflow("added", step).nodes.keys() - {"start", "end"}
        for index in range(6):
            after = try_build(insert_step(seed, index, step))
            if after and "new" in after.nodes:
                kept = {key: node for key, node in after.nodes.items() if key in before.nodes}
                assert kept == before.nodes, f"seed {seed}"
                assert added <= after.nodes.keys() - kept.keys()
                compared += 1
    assert compared > SEEDS / 2
