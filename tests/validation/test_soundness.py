"""A valid definition cannot deadlock. TOWPATH_SOUNDNESS_SEEDS sets the sample size."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.support.random_workflows import generate_workflow, mutate_workflow
from tests.validation.token_game import TokenGame, Unsound, find_origins_with_networkx
from towpath.formats.loading import validate_workflow_definition

SEEDS = int(os.environ.get("TOWPATH_SOUNDNESS_SEEDS", "250"))
MAX_STATES = 2000


@pytest.mark.parametrize("advanced", [False, True])
def test_well_formed_workflows_are_valid(advanced):
    for seed in range(SEEDS // 2):
        definition = generate_workflow(random.Random(seed), size=seed % 25, advanced=advanced)
        validation = validate_workflow_definition(definition)
        assert (validation.errors, validation.warnings) == ([], []), seed


def test_accepted_mutants_are_sound():
    outcomes = Counter()
    for seed in range(SEEDS):
        rng = random.Random(seed)
        definition = generate_workflow(rng, size=rng.randint(1, 5), advanced=seed % 4 == 0)
        # Mutating each accepted mutant again produces graphs that are far from block-structured.
        for _ in range(10):
            mutant = mutate_workflow(rng, definition if rng.random() < 0.8 else mutate_workflow(rng, definition))
            accepted = validate_workflow_definition(mutant).result
            if accepted is None:
                outcomes["rejected"] += 1
                continue
            definition = mutant
            assert accepted.derived.origin_split_node_ids_by_discriminator_node_id == find_origins_with_networkx(
                mutant
            ), seed
            try:
                outcomes["explored" if TokenGame(mutant).explore(MAX_STATES) else "explored in part"] += 1
            except Unsound as unsound:
                pytest.fail(f"seed {seed}: {unsound} in {json.dumps(mutant)}")
    print(outcomes)
    assert outcomes["explored"] > 2 * SEEDS
    assert outcomes["rejected"] > 2 * SEEDS


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("GATEWAY_SPLIT_BYPASSES_JOIN", "stuck"),
        ("GATEWAY_JOIN_BYPASSED_BY_START", "reached in the scope of None"),
        ("GATEWAY_REGIONS_OVERLAP", "reached in the scope of f"),
        ("SIDE_PATH_ENTERS_JOIN", "reached in the scope of None"),
        ("RACE_WITHOUT_DISCRIMINATOR.behind-a-join", "reached in the scope of r"),
        ("CANNOT_REACH_END", "no way to finish"),
    ],
)
def test_token_game_detects_unsound_definition(name, expected_message):
    definition = json.loads((Path(__file__).parents[1] / "cases" / "invalid" / f"{name}.json").read_bytes())
    with pytest.raises(Unsound, match=expected_message):
        TokenGame(definition).explore(MAX_STATES)
