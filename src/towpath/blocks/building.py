"""Builds a validated definition from blocks, and attributes each validation error to the block that caused it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from msgspec import structs

from towpath._util.json_documents import join_path
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath.blocks.activities import EventSubprocess, add_scope_body
from towpath.blocks.arguments import build_fields, build_rules, check_name
from towpath.blocks.base import Block, GraphBuilder, Path, Steps, flatten_steps
from towpath.blocks.control_flow import Loop
from towpath.blocks.errors import InvalidBlock, format_origin, locate_errors
from towpath.blocks.events import Start, start
from towpath.formats.loading import validate_workflow_definition
from towpath.formats.serialized_names import assign_edge_ids
from towpath.model.definition import MessageCorrelation, ModelSchema, WorkflowDefinition
from towpath.model.diagnostics import ValidationError, ValidationErrorCode as Code
lazy from towpath.inputs.models import build_input_schema

_BPMN_ADVICE = "Move those steps to a child workflow, or remove rules='bpmn'."
_BLOCK_MESSAGES = {
    Code.CANNOT_REACH_END: "has no exit. Give it until= or limit=, or a path that does not reach again().",
    Code.OR_JOIN_NOT_PAIRED: f"has a branch whose steps lead only to an end. {_BPMN_ADVICE}",
    Code.CAN_DEADLOCK: f"cannot be proven free of deadlocks. {_BPMN_ADVICE}",
    Code.TOO_MANY_STATES: f"has too many states to check (Limits.explored_states). {_BPMN_ADVICE}",
}


class _DeferredNodeRules:
    """Accepts any node of a custom type that is known only by name. Deployment validates it."""

    config_type = None

    def validate(self, node: object, config: object, edges: object) -> Iterable[str]:
        return ()


@locate_errors
def workflow(
    definition_id: str,
    /,
    *steps: Steps,
    input: type | None = None,
    name: str | None = None,
    description: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    rules: Literal["wflib", "bpmn"] = "wflib",
    message_correlation: MessageCorrelation = "native",
    labels: Mapping[str, object] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    has_custom_evaluator: bool = False,
) -> WorkflowDefinition:
    """Build and validate a definition.

    Args:
        definition_id: The id under which the definition is deployed and started.
        *steps: Optional `start(...)` blocks, and then the steps, which run in sequence, and any `on_event` blocks.
        input: A Pydantic model, dataclass, msgspec struct or TypedDict that declares the start variables.
        name: A display name. Like `description` and `metadata`, it does not affect execution.
        rules: The rule set under which the definition is validated and run.
        message_correlation: Whose rules decide which instances receive a message.
        labels: The labels of each instance: constants, or expressions that are kept current as variables change.
        limits: The limits on the size of the definition.
        has_custom_evaluator: A custom evaluator can supply variables, so no expression has an `UNDEFINED_VARIABLE`.

    Raises:
        InvalidBlock: With one error for each invalid block.
    """
    document = build_fields(
        id=check_name(definition_id, "the id"),
        name=name,
        description=description,
        metadata=metadata,
        labels=build_rules(labels, "labels") or None,
    )
    root_block = replace(start(), origin=format_origin("workflow", definition_id))
    paths = [path for path in map(flatten_steps, steps) if path]
    # An event subprocess has no position in the sequence, so it may precede a start(...).
    paths.sort(key=lambda path: all(isinstance(block, EventSubprocess) for block in path))
    start_count = next((index for index, path in enumerate(paths) if not isinstance(path[0], Start)), len(paths))
    entries, body = paths[:start_count] or [(root_block,)], flatten_steps(paths[start_count:])

    bpmn = rules == "bpmn"
    graph = _build_graph(GraphBuilder(limits, bpmn=bpmn), root_block, entries, body)
    # The explicit ids that derived ids must avoid are known only after every block has been added.
    if not graph.derived_ids.isdisjoint(graph.explicit_ids):
        graph = GraphBuilder(limits, bpmn=bpmn, reserved=graph.explicit_ids.keys())
        _build_graph(graph, root_block, entries, body)

    document |= {"nodes": graph.nodes, "edges": graph.edges, "rules": rules, "messageCorrelation": message_correlation}
    if input is not None:
        document["inputSchema"] = build_input_schema(input)
    node_types = {name: handler or _DeferredNodeRules() for name, handler in graph.node_types.items()}
    validation = validate_workflow_definition(
        document, node_types=node_types, limits=limits, has_custom_evaluator=has_custom_evaluator
    )
    if validation.result is None:
        raise InvalidBlock(_attribute_errors(validation.errors, graph, root_block))
    if (schema := validation.result.input_schema) is not None:
        return structs.replace(validation.result, input_schema=ModelSchema(schema, input))
    return validation.result


def _build_graph(graph: GraphBuilder, root_block: Block, entries: list[Path], body: Path) -> GraphBuilder:
    start_edges = [
        graph.add_blocks(rest, first._emit_start(graph)) for first, *rest in entries if isinstance(first, Start)
    ]
    add_scope_body(graph, root_block, body, graph.merge(root_block, "start", start_edges), after=entries[-1][-1])
    top_level = {key: node for key, node in graph.nodes.items() if "parentNodeID" not in node}
    if not any(node["nodeType"] == "END" for node in top_level.values()):
        infinite_loop = next(graph.owners[key] for key in reversed(top_level) if isinstance(graph.owners[key], Loop))
        raise infinite_loop._build_error(_BLOCK_MESSAGES[Code.CANNOT_REACH_END], Code.CANNOT_REACH_END)
    return graph


def _attribute_errors(errors: list[ValidationError], graph: GraphBuilder, root_block: Block) -> list[ValidationError]:
    endpoints = [(edge["sourceNodeID"], edge["destinationNodeID"], None) for edge in graph.edges]
    sources = {edge_id: source for edge_id, (source, _, _) in zip(assign_edge_ids(endpoints), endpoints, strict=True)}
    errors_by_message: dict[str, ValidationError] = {}
    for error in errors:
        node_id = error.node_id or sources.get(error.edge_id or "", "")
        block = graph.owners.get(node_id, root_block)
        # Blocks that lead into an infinite loop cannot reach an END either, so only the loop is reported.
        if error.code is not Code.CANNOT_REACH_END or isinstance(block, Loop):
            text = f"{block.origin}: {_BLOCK_MESSAGES.get(error.code) or _strip_location(error, node_id)}"
            errors_by_message[text] = ValidationError(code=error.code, message=text)
    return list(errors_by_message.values())


def _strip_location(error: ValidationError, node_id: str) -> str:
    text = error.message.removeprefix(f"Node {node_id!r} ")
    text = text.removeprefix(f"Edge {error.edge_id!r} of node {node_id!r} ")
    return re.sub(rf"^({re.escape(join_path('nodes', node_id))}|edges\[\d+\])(\.|: )", "", text)
