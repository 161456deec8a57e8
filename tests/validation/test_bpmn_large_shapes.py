"""Validation of large graphs. `python -m tests.validation.test_bpmn_large_shapes` times it at 10,000 nodes."""

import time

import pytest

import towpath as tp
from tests.support.random_bpmn import build_bpmn

# Each shape has the node count of one repeat, the repeated paths, the outer paths, and the allowed error codes.
VALID, BOUNDED = {None}, {None, "TOO_MANY_STATES"}
SHAPES = {
    "wide fork": (1, "and1>a{i}>and2", "start>and1", VALID),
    "wide implicit fork": (1, "start>a{i}>and", "", VALID),
    "wide fork with a branch that ends": (1, "start>a{i}>and", "start>end", BOUNDED),
    "chain before an unpaired join": (1, "a{i}>a{k}", "start>a0 start>and a{n}>and start>end", VALID),
    "chain before a deadlock": (1, "a{i}>a{k}", "start>a0 a{n}>x?and x=and", {"CAN_DEADLOCK"}),
    "wide OR pair in a fork": (1, "or1?a{i}>or2", "start>and1>or1 or2>and2 and1>and2", VALID),
    "wide OR pair before an unpaired join": (
        1,
        "or1?a{i}>or2",
        "start>or1 or2>and start>and start>end",
        {"TOO_MANY_STATES"},
    ),
    "nested forks": (2, "and{i}>and{k} andJ{k}>andJ{i} and{i}>andJ{i}", "start>and0 and{n}>andJ{n}", VALID),
    "nested OR pairs": (2, "or{i}?or{k} orJ{k}>orJ{i} or{i}?orJ{i}", "start>or0 or{n}>orJ{n}", VALID),
    "nested OR pairs that leak": (
        2,
        "or{i}?or{k} orJ{k}>orJ{i} or{i}?orJ{i}",
        "start>or0 or{n}>orJ{n} or{n}>a",
        {"OR_JOIN_NOT_PAIRED"},
    ),
    "many scopes that deadlock": (
        3,
        "start>box{i} box{i}:start{i}>and{i} box{i}:start{i}?and{i}",
        "",
        {"CAN_DEADLOCK"},
    ),
    "a loop that sends off tokens": (1, "a{i}>a{k}", "start>a0 a{n}?a0 a{n}>and a{n}>and", VALID),
}


def validate_shape(shape, node_count):
    nodes_per_repeat, repeat, outer_paths, _ = shape
    count = node_count // nodes_per_repeat
    paths = " ".join([outer_paths.format(n=count), *(repeat.format(i=i, k=i + 1) for i in range(count))])
    definition, start_time = build_bpmn(paths), time.process_time()
    errors = tp.validate_workflow_definition(definition, limits=tp.Limits(explored_states=2 * node_count)).errors
    return errors[0].code.value if errors else None, time.process_time() - start_time


@pytest.mark.parametrize("name", SHAPES)
def test_large_definition_has_expected_result(name):
    assert validate_shape(SHAPES[name], 400)[0] in SHAPES[name][3]


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        code, seconds = validate_shape(shape, 10_000)
        print(f"{name:40} {seconds:6.2f} s  {code or 'valid'}")
