"""Large worst-case graphs. `python -m tests.validation.large_shapes [NODES]` times their validation."""

import sys
import time

from tests.support.random_bpmn import build_bpmn
from tests.validation.sketch import parse_sketch
from tests.validation.test_bpmn_large_shapes import SHAPES as BPMN_SHAPES
from towpath._util.limits import Limits
from towpath.formats.loading import validate_workflow_definition

# Each shape: nodes per repeat, the paths of repeat {i} (the next is {k}), and the paths around all {n} repeats.
VALID = {
    "sequence": (1, "a{i}>a{k}", "start>a0 a{n}>end"),
    "wide fork": (1, "f>a{i}>j", "start>f j>end"),
    "forks in a row": (3, "f{i}>a{i}>j{i}>f{k} f{i}>j{i}", "start>f0 f{n}>j{n}>end"),
    "nested forks": (2, "f{i}>f{k} j{k}>j{i} f{i}>j{i}", "start>f0 f{n}>j{n} j0>end"),
    "nested races": (2, "race{i}>race{k} d{k}>d{i} race{i}>d{i}", "start>race0 race{n}>d{n} d0>end"),
    "loops in a row": (2, "a{i}>x{i}?a{i} x{i}=a{k}", "start>a0 a{n}>end"),
    "nested loops": (2, "a{i}>a{k} x{k}=x{i}?a{i}", "start>a0 a{n}>x{n} x0=end"),
    "loops on one header": (1, "x{i}?a x{i}=x{k}", "start>a>x0 x{n}=end"),
    "loops and forks nested": (
        4,
        "a{i}>f{i}>a{k} x{k}=j{i}>x{i}?a{i} f{i}>j{i}",
        "start>a0 a{n}>x{n} x0=end",
    ),
    "boundary events on one task": (2, "side{i}_a>end stop{i}_a>j", "start>f>a>j>end"),
    "non-interrupting branches sharing a tail": (
        3,
        "a{i}>a{k} side_a{i}>b0 b{i}>b{k}",
        "start>f>a0 a{n}>j>end b{n}>end",
    ),
    "nested forks sharing a way out": (
        4,
        "f{i}>f{k} j{k}>j{i} f{i}>x{i}=j{i} x{i}?b0 b{i}>b{k}",
        "start>f0 f{n}>j{n} j0>end b{n}>kill",
    ),
}
INVALID = {
    "crossed forks": (2, "f{i}>f{k} j{i}>j{k} f{i}>j{i}", "start>f0 f{n}>j0 j{n}>end"),
    "every branch reaches every join": (
        3,
        "f{i}>f{k} j{k}>j{i} f{i}>x0 x{i}=x{k} x{i}?j{i}",
        "start>f0 f{n}>j{n} j0>end x{n}=end",
    ),
    "non-interrupting branches into nested joins": (
        4,
        "f{i}>a{i}>f{k} j{k}>j{i} side_a{i}>j{n}",
        "start>f0 f{n}>j{n} j0>end",
    ),
    "loops out of nested forks": (3, "f{i}>x{i}=f{k} x{i}?f0 j{k}>j{i}", "start>f0 f{n}>j{n} j0>end"),
    "overlapping loops": (1, "x?x{i}?a x{i}=end", "start>a>x=end"),
    "loops with two entries": (1, "x{i}=x{k}?x{i}", "start>x?x0 x=x{n}=end"),
    "no way in or out": (1, "a{i}>a{k}", "start>end a{n}>a0"),
}


# The valid shapes of both rule sets, each with the function that parses its paths.
VARIABLE_SHAPES = {
    **{name: (shape, parse_sketch) for name, shape in VALID.items()},
    **{f"bpmn {name}": (shape[:3], build_bpmn) for name, shape in BPMN_SHAPES.items() if shape[3] == {None}},
    "bpmn nested loops in a scope": (
        (2, "box:a{i}>a{k} box:x{k}=x{i}?a{i}", "start>box box:start1>a0 box:a{n}>x{n} box:x0=end"),
        build_bpmn,
    ),
    "bpmn scopes that throw": (
        (4, "box{i}>box{k} box{i}:start{i}>a{i} catch_box{i}>box{k}", "start>box0 box{n}:start{n}>end"),
        build_bpmn,
    ),
}


def build_with_variables(name, node_count):
    """Each node writes a variable of its own and then reads it. Each condition reads a required input."""
    shape, parse = VARIABLE_SHAPES[name]
    definition = build(shape, node_count, parse)
    for node_id, node in definition["nodes"].items():
        node["effects"] = [{"set": {node_id: 1}}, {"set": {"copy": {"var": node_id}}}]
        if node["nodeType"] == "TASK":
            node["config"] = {"taskType": "work", "resultVariable": "result"}
    names = dict.fromkeys(edge["condition"]["var"] for edge in definition["edges"] if "condition" in edge)
    return definition | {"inputSchema": {"type": "object", "required": list(names)}}


def build(shape, node_count, parse=parse_sketch):
    nodes_per_repeat, repeat, outer_paths = shape
    count = node_count // nodes_per_repeat
    return parse(" ".join([outer_paths.format(n=count), *(repeat.format(i=i, k=i + 1, n=count) for i in range(count))]))


if __name__ == "__main__":
    node_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    limits = Limits(definition_nodes=2 * node_count, definition_bytes=2000 * node_count)
    for name, shape in (VALID | INVALID).items():
        definition = build(shape, node_count)
        start = time.process_time()
        errors = validate_workflow_definition(definition, limits=limits).errors
        print(
            f"{name:35} {len(definition['nodes']):7} nodes {time.process_time() - start:6.2f} s {len(errors):7} errors"
        )
