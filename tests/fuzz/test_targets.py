"""Smoke tests of the fuzz targets. `make fuzz` runs the full campaigns."""

import importlib
import itertools
import random
import sys

import pytest

from tests.fuzz.__main__ import TARGETS, import_fuzzed_modules


def test_fuzzed_packages_include_the_parsers():
    import_fuzzed_modules()
    assert {"towpath.formats.bpmn.importer", "towpath.expressions.translation.feel"} <= sys.modules.keys()


@pytest.mark.parametrize("name", TARGETS)
def test_target_handles_its_seeds_and_their_mutations(name):
    target, rng = importlib.import_module(f"tests.fuzz.targets.{name}"), random.Random(1)
    seeds = list(itertools.islice(target.generate_seeds(), 40))
    assert sum(map(target.check_input, seeds)) > len(seeds) / 2
    for seed in seeds:
        try:
            mutated = target.mutate(rng, seed, rng.choice(seeds))
        except ValueError:
            continue
        target.check_input(mutated)
