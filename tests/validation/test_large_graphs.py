"""Validation of graphs that are deeper than Python's recursion limit."""

import pytest

from tests.validation.large_shapes import INVALID, VALID, build
from towpath.formats.loading import validate_workflow_definition

NODE_COUNT = 4400


@pytest.mark.parametrize("name", VALID)
def test_large_valid_graph_is_accepted(name):
    assert validate_workflow_definition(build(VALID[name], NODE_COUNT)).errors == []


@pytest.mark.parametrize("name", INVALID)
def test_error_count_is_linear_in_graph_size(name):
    assert 0 < len(validate_workflow_definition(build(INVALID[name], NODE_COUNT)).errors) < 3 * NODE_COUNT
