"""Proves that each variable is written on every path before it is read, for a definition that declares its input."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from towpath.inputs.schema import DEFAULT_FACTORY, CompiledSchema
from towpath.model.conversion import find_nearest_name
from towpath.model.definition import WorkflowDefinition
from towpath.model.diagnostics import Diagnostics, ValidationErrorCode as Code, report_node
from towpath.validation.variable_flow import ANY_PATH, PathBits, find_undefined_trace, solve_flow
from towpath.validation.variable_graph import VariableGraph

MAX_ERRORS = 20
"""Each error searches the graph and the names, so reporting all would take quadratic time."""
_MAX_CANDIDATE_NAMES = 500
_MAX_TRACE_NODES = 12


def check_variables(
    definition: WorkflowDefinition, parameters: Mapping[str, Collection[str]], *, checks_expressions: bool
) -> Diagnostics:
    """`parameters` has the required parameters of handlers, by task type."""
    assert definition.input_schema is not None
    schema = CompiledSchema(definition.input_schema)
    inputs = _InputObject(schema, [schema.root], "")
    graph = VariableGraph(definition, parameters, checks_expressions)
    # An input that is present at the start stays defined, so it needs no bit.
    bits = PathBits(filter(inputs.find_absent_prefix, dict.fromkeys(read.path for read in graph.reads)))
    solve_flow(graph.points, bits)
    tracked = (read for read in graph.reads if read.path in bits.indexes)
    undefined = (read for read in tracked if not read.point.defined >> bits.indexes[read.path] & 1)
    if not (reads := list(islice(undefined, MAX_ERRORS))):
        return
    written_names = sorted({name for point in graph.points for name in point.writes} - {ANY_PATH})
    for path, point, location in reads:
        trace = [*map(repr, find_undefined_trace(point, bits.indexes[path]))]
        if len(trace) > _MAX_TRACE_NODES:
            trace[_MAX_TRACE_NODES // 2 : -_MAX_TRACE_NODES // 2] = ["..."]
        advice = _suggest_fix(path, inputs, written_names)
        message = f"reads {path!r} in {location}, but it is not written on the path {' -> '.join(trace)}. {advice}"
        yield report_node(Code.UNDEFINED_VARIABLE, definition.nodes[point.node_id], message)


def _suggest_fix(path: str, inputs: _InputObject, written_names: list[str]) -> str:
    prefix, declared_paths = inputs.find_absent_prefix(path) or (path, ())
    if prefix in declared_paths:
        return f"The input {prefix!r} is optional: require it, declare a default, or test for it."
    if prefix not in written_names and path not in written_names:
        names = [*declared_paths, *written_names][:_MAX_CANDIDATE_NAMES]
        if nearest := find_nearest_name(prefix, names) or find_nearest_name(path, names):
            return f"Did you mean {nearest!r}?"
    return "Declare it as an input, write it on every path, or use a default."


class _InputObject:
    """The members that the input schema declares for the object at `prefix`, which is empty or ends with a dot."""

    def __init__(self, schema: CompiledSchema, subschemas: list[Any], prefix: str) -> None:
        self._schema, self._prefix, self._conjuncts = schema, prefix, schema.list_conjuncts(subschemas)
        self._has_default = any("default" in item or DEFAULT_FACTORY in item for item in self._conjuncts)
        # A nullable model has the members of its only other alternative.
        unions = [[item for item in union.get("anyOf", ()) if item != {"type": "null"}] for union in self._conjuncts]
        self._conjuncts += schema.list_conjuncts([items[0] for items in unions if len(items) == 1])
        self._required_names = {name for item in self._conjuncts for name in item.get("required", ())}
        self._paths = dict.fromkeys(prefix + name for item in self._conjuncts for name in item.get("properties", ()))
        self._is_closed = not prefix or any(item.get("additionalProperties") is False for item in self._conjuncts)
        self._members: dict[str, _InputObject] = {}

    def find_absent_prefix(self, path: str) -> tuple[str, Collection[str]] | None:
        """Return the first prefix of `path` that may be absent, and its declared siblings. Unknown members pass."""
        parent = self
        for name in path.split("."):
            member_path, is_required = parent._prefix + name, name in parent._required_names
            if not is_required and member_path not in parent._paths:
                return (member_path, parent._paths) if parent._is_closed else None
            if is_required and member_path == path:
                break
            if name not in parent._members:
                subschemas = self._schema.list_member_schemas(parent._conjuncts, name)
                parent._members[name] = _InputObject(self._schema, subschemas, f"{member_path}.")
            if not (is_required or parent._members[name]._has_default):
                return member_path, parent._paths
            parent = parent._members[name]
        return None
