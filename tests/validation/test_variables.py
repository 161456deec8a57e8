"""The definite-assignment analysis."""

import pytest
from pydantic import BaseModel, ConfigDict

import towpath as tp
from tests.support.random_bpmn import build_bpmn
from tests.validation.large_shapes import VARIABLE_SHAPES, build_with_variables
from tests.validation.sketch import parse_sketch

SCHEMA = {"type": "object", "properties": {"go": {"type": "boolean", "default": False}}}
WRITER = {"config": {"taskType": "work", "resultVariable": "total"}}


def list_errors(paths, rule):
    definition = parse_sketch(paths, w=WRITER, r={"effects": [{"set": {"copy": rule}}]})
    return tp.validate_workflow_definition(definition | {"inputSchema": SCHEMA}).errors


@pytest.mark.parametrize(
    ("paths", "is_defined"),
    [
        ("start>w>r>end", True),
        ("start>f>w>j>r>end f>a>j", True),
        ("start>f>w>j>end f>r>j", False),
        ("start>f>w>j>r>end f>a>j stop_w>j", False),
        ("start>f>x?w>j>r>end x=b f>b>j", False),
        ("start>f>w>x?j>r>end x=j f>a>j", True),
        ("start>x?w>m>r>end x=m", False),
        ("start>r>w>x?r x=end", False),
        ("start>w>end stop_w>r>end", False),
    ],
)
def test_read_needs_a_write_on_every_path(paths, is_defined):
    assert [error.code for error in list_errors(paths, {"var": "total"})] == ["UNDEFINED_VARIABLE"] * (not is_defined)


@pytest.mark.parametrize(
    "rule",
    [
        {"var": ["total", 0]},
        {"if": [{"missing": "total"}, 0, {"var": "total"}]},
        {"and": [{"!=": [{"var": "total"}, None]}, {"var": "total.net"}]},
    ],
)
def test_guarded_read_is_valid(rule):
    assert list_errors("start>r>end", rule) == []


def test_message_has_route_and_nearest_name():
    (error,) = list_errors("start>w>r>end", {"var": "totl"})
    assert error.message.endswith("on the path 'start' -> 'w' -> 'r'. Did you mean 'total'?")


def list_bpmn_errors(paths, **fields):
    """Each node whose name begins with `w` sets `total`, and `r` reads it. Each condition is an input."""
    effects = {name: {"effects": [{"set": {"total": 1}}]} for name in ("w", "w1", "w2")}
    definition = build_bpmn(paths, **effects, r={"effects": [{"set": {"copy": {"var": "total"}}}]}, **fields)
    for node in definition["nodes"].values():
        if node["nodeType"] == "TASK" or node.get("eventType") == "MESSAGE":
            node["config"] = node["config"] | {"resultVariable": "result"}
    schema = {"type": "object", "required": [f"to_{name}" for name in definition["nodes"]]}
    return tp.validate_workflow_definition(definition | {"inputSchema": schema}).errors


@pytest.mark.parametrize(
    ("paths", "is_defined"),
    [
        ("start>w>and>r start>a>and", True),
        ("start>w>r start>a>r", False),
        ("start>box>r box:start1>w box:start1>a", True),
        ("start>box>r box:start1>and>w>end1 box:and>a>end1", True),
        ("start>box>r box:start1?w box:start1>a", False),
        ("start>box>r box:start1>w box:start1>a>kill", False),
        ("start>box>r box:start1>x?w box:x=fail", True),
        ("start>box>r box:start1>a>w box:stop_a>b", False),
        ("start>box>r box:start1>a>w box:side_a>b", True),
        ("start>or1>w>or2>r or1?a>or2", True),
        ("start>or1?w>or2>r or1>a>or2", False),
        ("start>or1=w>or2>r or1?a>or2", False),
        ("start>and>w>or2>r and>a>or2", True),
        ("start>or1>a>or2>r>w or1?b>or2", False),
        ("start>or1>or3?a>or4>w>or2>r or3?b>or4 or1?c>or2", True),
        ("start>or1>or3?a>or4>w>or2>r or3?b>or4 or3?end or1?c>or2", False),
        ("start>box box:start1>w>fail catch_box>r", True),
        ("start>box box:start1>w>raise hear_box>r", True),
        ("start>box box:start1>a>w>fail catch_box>r", False),
        ("start>box box:start1>w>a stop_box>r", False),
        ("start>box box:start1>box2 box2:start2>w>fail catch_box>r", True),
    ],
)
def test_bpmn_read_needs_a_certain_write(paths, is_defined):
    assert [error.code for error in list_bpmn_errors(paths)] == ["UNDEFINED_VARIABLE"] * (not is_defined)


def test_trace_passes_through_a_scope():
    (error,) = list_bpmn_errors("start>box>r box:start1>x?w box:x=a")
    assert "'start' -> 'box' -> 'start1' -> 'x' -> 'a' -> 'r'." in error.message


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: str


class Order(BaseModel):
    amount: int
    items: list[int]
    address: Address
    billing: Address | None = None
    extra: dict[str, int] = {}


def write(name):
    return tp.assign({name: 1})


def read(name):
    return tp.assign(copy=tp.var(name))


IS_LARGE = tp.var("amount") > 1
# Each case has the steps, and the path that they read before writing it.
BUILDER_CASES = {
    "member": ([read("address.city"), read("extra.any"), read("items.length")], None),
    "member of a closed model": ([read("address.cty")], "address.cty"),
    "member of a nullable model": ([read("billing.city"), read("billing.cty")], "billing.cty"),
    "container of a write": ([write("a.b"), read("a"), read("a.b.c")], None),
    "sibling of a write": ([write("a.b"), read("a.c")], "a.c"),
    "sibling of a guard": ([tp.when(tp.var("a.b", None), read("a.b"), read("a.c"))], "a.c"),
    "scope output": ([tp.subprocess("s", read("a"), inputs={"a": 1}, outputs={"b": tp.var("a")}), read("b")], None),
    "scope input": ([tp.subprocess("s", write("a"), inputs={"a": 1}), read("a")], "a"),
    "scope input after an error": (
        [tp.subprocess("s", write("b"), tp.fail("BAD"), inputs={"a": 1}).catch("BAD", read("b"), read("a"))],
        "a",
    ),
    "error with another code": (
        [tp.subprocess("s", tp.when(IS_LARGE, tp.fail("X")), write("a"), tp.fail("BAD")).catch("BAD", read("a"))],
        None,
    ),
    "error event subprocess": ([write("a"), tp.task("t"), tp.on_event(tp.error("BAD"), read("a"))], None),
    "signal event subprocess": ([tp.task("t", into="a"), tp.on_event(tp.signal("s"), read("a"))], "a"),
    "event payload": ([tp.task("t"), tp.on_event(tp.signal("s", into="a"), read("a"))], None),
    "interrupted scope": ([tp.subprocess("s", tp.task("t", into="a"), tp.on_event(tp.signal("s"))), read("a")], "a"),
    "iteration": ([tp.subprocess("s", read("i"), for_each="items", item="i", output="i", into="a"), read("a")], None),
    "iteration output": ([tp.subprocess("s", write("a"), count=2, output={"require": {"var": "b"}}, into="c")], "b"),
    "output that no node writes": ([tp.subprocess("s", write("a"), count=2, output="b", into="c")], "b"),
    "optional output": ([tp.subprocess("s", tp.when(IS_LARGE, write("a")), count=2, output="a", into="c")], None),
    "empty collection": ([tp.subprocess("s", write("a"), for_each="items"), read("a")], "a"),
    "constant count": ([tp.subprocess("s", write("a"), count=2), read("a")], None),
    "item after the iterations": ([tp.subprocess("s", write("a"), count=2, index="i"), read("i")], "i"),
    "collection of children": ([tp.children(tp.child("c", for_each="itms"))], "itms"),
    "child label": ([tp.children(tp.child("c", labels={"a": tp.var("amont")}))], "amont"),
    "child label of an item": ([tp.children(tp.child("c", for_each="items", labels={"a": tp.var("item")}))], None),
    "interrupted children": ([tp.children("c", into="a").deadline("PT1H", read("a"))], None),
    "timeout": ([tp.wait("w", into="a").timeout("PT1H"), read("a")], "a"),
    "timer": ([tp.timer(tp.var("delay"))], "delay"),
    "correlation key": ([tp.message("m", "key")], "key"),
}


@pytest.mark.parametrize("name", BUILDER_CASES)
def test_builder_reports_an_undefined_path_with_its_source_line(name):
    steps, path = BUILDER_CASES[name]
    if path is None:
        assert tp.workflow("order", *steps, input=Order).input_schema
    else:
        with pytest.raises(tp.InvalidBlock) as raised:
            tp.workflow("order", *steps, input=Order)
        (error,) = raised.value.errors
        assert error.code == "UNDEFINED_VARIABLE"
        assert f"reads {path!r}" in error.message
        assert "test_variables.py:" in error.message


@pytest.mark.parametrize(("operator", "error_count"), [(">", 0), ("?", 1)])
def test_unconditional_branch_of_an_or_split_is_certain(operator, error_count):
    fields = {
        "f": {"gatewayType": "OR"},
        "j": {"gatewayType": "OR"},
        "r": {"effects": [{"set": {"a": {"var": "total"}}}]},
    }
    definition = parse_sketch(f"start>f{operator}w>j>r>end f?a>j f=j", w=WRITER, **fields)
    assert len(tp.validate_workflow_definition(definition | {"inputSchema": SCHEMA}).errors) == error_count


@pytest.mark.parametrize(("result_variable", "error_count"), [("a", 0), ("a.b", 0), ("a.c", 1)])
def test_iteration_output_does_not_define_its_own_member(result_variable, error_count):
    loop = {"count": 2, "output": {"var": "a.b"}, "resultVariable": "all"}
    task = {"config": {"taskType": "work", "resultVariable": result_variable}, "multiInstance": loop}
    definition = parse_sketch("start>a>end", a=task) | {"inputSchema": SCHEMA}
    assert len(tp.validate_workflow_definition(definition).errors) == error_count


@pytest.mark.parametrize("name", VARIABLE_SHAPES)
def test_benchmark_shape_is_valid(name):
    assert tp.validate_workflow_definition(build_with_variables(name, 100)).errors == []
