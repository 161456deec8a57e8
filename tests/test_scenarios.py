from pathlib import Path

import pytest

from towpath.testing import run_scenario

CASES = Path(__file__).parent / "cases"
SCENARIOS = sorted(path for path in CASES.glob("*/*.json") if path.parent.name != "invalid")
parametrize_scenarios = pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: f"{path.parent.name}/{path.stem}")


@parametrize_scenarios
def test_sqlite_file_with_restarts_matches_memory(path, tmp_path):
    assert run_scenario(path) == run_scenario(path, db=tmp_path / "cases.db", restart=True)


@parametrize_scenarios
def test_postgres_with_restarts_matches_memory(path, postgres):
    """The scenarios share a schema, because creating one takes longer than most scenarios."""
    assert run_scenario(path) == run_scenario(path, db=f"{postgres.url}?schema=scenarios", restart=True)
