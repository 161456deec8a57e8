import pytest

from tests.contracts.surfaces import PINNED_DIRECTORY, SURFACES


@pytest.mark.parametrize("name", SURFACES)
def test_surface_equals_its_pinned_form(name):
    """After an intended addition, run `python -m tests.contracts.surfaces` and review the difference."""
    assert list(SURFACES[name]()) == (PINNED_DIRECTORY / f"{name}.txt").read_text().splitlines()
