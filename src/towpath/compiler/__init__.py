"""Compiles a definition to a `Plan`. Below validation, only this package reads a definition's `rules`.

The validator imports `lowering`, so the core is imported lazily to keep the start of `towpath validate` fast.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from towpath.compiler.lowering import get_source_node_id, lower_definition
from towpath.model.conversion import convert_record
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import (
    CustomNode,
    ErrorEventNode,
    EventNode,
    GatewayNode,
    GatewayXORSplitNode,
    MessageEventNode,
    ScopeNode,
    StartNode,
    WorkflowNode,
    is_event_subprocess,
)
lazy from towpath.compiler.assignments import ExpressionCompiler
lazy from towpath.core.handlers import UnregisteredNodeHandler
lazy from towpath.core.labeling_step import LabelingStep, compile_labels
lazy from towpath.core.plan import (
    CUSTOM_EVALUATOR,
    ExecutionConfig,
    Plan,
    PlanEdge,
    PlanNode,
    name_effect,
    name_node_type,
)
lazy from towpath.core.step import Step
lazy from towpath.inputs.contract import InputContract


def compile_definition(
    definition: WorkflowDefinition, execution_config: ExecutionConfig, *, needs_custom_evaluator: bool = False
) -> Plan:
    """Lower and compile a validated `definition`.

    `needs_custom_evaluator` says that its expressions were deployed for an evaluator other than the built-in one. A
    missing handler, effect or evaluator raises nothing here, and is listed in `Plan.missing_capabilities`.
    """
    models, edges = lower_definition(definition)
    if is_legacy_import := _is_legacy_import(definition):
        models = {node_id: _share_iteration_variables(model) for node_id, model in models.items()}
    has_overlays = any(model.multi_instance and model.multi_instance.isolates_writes for model in models.values())
    expressions = ExpressionCompiler(execution_config, not is_legacy_import, needs_custom_evaluator, has_overlays)
    plan = Plan(definition, execution_config)
    plan.compile = expressions.compile_rule
    if definition.input_schema is not None:
        plan.input = InputContract(definition.id, definition.input_schema, execution_config.limits)
    # Crossing each edge once is not a loop, however wide the forks are.
    plan.max_transitions = execution_config.limits.moves_without_trigger + len(edges)
    derived = definition.derived
    paired_ids = {*derived.or_join_node_ids_by_split_node_id}
    paired_ids.update(derived.origin_split_node_ids_by_discriminator_node_id.values())
    plan.nodes = {node_id: _compile_node(model, plan, expressions, paired_ids) for node_id, model in models.items()}
    for edge in edges:
        condition = None if edge.condition is None else plan.compile(edge.condition)
        plan_edge = PlanEdge(edge, edge.id, edge.action, edge.destination_node_id, condition)
        plan.nodes[edge.source_node_id].edges.append(plan_edge)
    if definition.labels:
        plan.step_factory = partial(LabelingStep, label_rules=compile_labels(plan, definition.labels))
    _link_nodes(plan)
    _mark_loop_entries(plan.nodes)
    for node in plan.nodes.values():
        node.prepared = node.handler.prepare(node, plan)
    capabilities = dict(_find_capabilities(plan, needs_custom_evaluator and expressions.has_compiled_rules))
    plan.required_capabilities = frozenset(capabilities)
    plan.missing_capabilities = frozenset(name for name, is_present in capabilities.items() if not is_present)
    return plan


def _is_legacy_import(definition: WorkflowDefinition) -> bool:
    """Whether release 0.1.0 stored it from a BPMN file, without the fields that now state Camunda's semantics.

    Any other definition keeps its version when it is deployed again, so it must follow today's rules as it is stored.
    An import has a diagram or XML IDs, which cannot contain the `->` of a default edge ID.
    """
    if definition.rules != "bpmn" or definition.derived.has_explicit_null_defaults:
        return False
    return "diagram" in (definition.metadata or ()) or any("->" not in edge.id for edge in definition.edges)


def _share_iteration_variables(node: WorkflowNode) -> WorkflowNode:
    config = node.multi_instance
    return replace(node, multi_instance=replace(config, shared_variables=True)) if config else node


def _get_handler_key(node: WorkflowNode) -> str:
    if isinstance(node, GatewayNode):
        return f"GATEWAY/{node.gateway_type}/{node.mode}"
    if isinstance(node, EventNode):
        return f"EVENT/{node.event_type}"
    return str(node.node_type)


def _compile_node(model: WorkflowNode, plan: Plan, expressions: ExpressionCompiler, paired_ids: set[str]) -> PlanNode:
    handler = plan.execution_config.handlers.get(_get_handler_key(model)) or UnregisteredNodeHandler()
    config = getattr(model, "config", None)
    if isinstance(model, CustomNode) and handler.config_type is not None:
        config = convert_record(model.config, handler.config_type, f"config of node {model.id!r}")
    derived, has_bpmn_rules = plan.definition.derived, plan.definition.rules == "bpmn"
    source_id = get_source_node_id(plan.definition, model.id)
    result_variable = expressions.parse_result_variable(getattr(config, "result_variable", None))
    receives_input = plan.input is not None and isinstance(model, StartNode) and not model.parent_node_id
    merges_result = receives_input or (has_bpmn_rules and not isinstance(model, ErrorEventNode))
    origin_split_id = derived.origin_split_node_ids_by_discriminator_node_id.get(model.id)
    return PlanNode(
        id=model.id,
        source_id=source_id,
        model=model,
        config=config,
        handler=handler,
        effects=[expressions.compile_effect(effect) for effect in model.effects],
        inputs=expressions.compile_inputs(model),
        result_variable=result_variable,
        map_result=expressions.compile_outputs(model, result_variable),
        merges_result=merges_result,
        stores_result=bool(result_variable or merges_result or model.mapping),
        propagates_to_caller=has_bpmn_rules,
        splits_candidate_groups=has_bpmn_rules,
        loop_back_edge_id=derived.loop_back_edge_ids_by_split_node_id.get(model.id),
        has_paired_join=source_id in paired_ids,
        paired_split_id=origin_split_id or getattr(model, "split_node_id", None),
        max_loop_iterations=model.max_loop_iterations if isinstance(model, GatewayXORSplitNode) else None,
        interrupts=isinstance(model, EventNode) and model.interrupts,
        throws=isinstance(model, EventNode) and model.throw,
    )


def _link_nodes(plan: Plan) -> None:
    """Resolve the references between nodes that are not edges."""
    start_events: defaultdict[str | None, list[PlanNode]] = defaultdict(list)
    for node in plan.nodes.values():
        model = node.model
        if isinstance(model, ScopeNode):
            node.start_events = start_events[node.id]
        if isinstance(model, StartNode) and model.parent_node_id:
            plan.nodes[model.parent_node_id].inner_start_id = node.id
        elif isinstance(model, StartNode):
            plan.start_nodes.append(model)
            node.start_events = start_events[None]
        elif isinstance(model, EventNode) and model.attached_to_node_id:
            activity = plan.nodes[model.attached_to_node_id]
            if is_event_subprocess(activity.model):
                activity.inner_start_id = node.id
                start_events[activity.model.parent_node_id].append(node)
            else:
                activity.boundary_events.append(node)
                activity.completion_hooks = [Step.close_boundary_subscriptions]
        plan.has_message_subscriptions |= isinstance(model, MessageEventNode)


def _mark_loop_entries(nodes: Mapping[str, PlanNode]) -> None:
    """Mark the edges that reset the count of a limited loop: those that enter its header from outside its body."""
    incoming: defaultdict[str, list[tuple[PlanNode, PlanEdge]]] = defaultdict(list)
    for node in nodes.values():
        for edge in node.edges:
            incoming[edge.destination_id].append((node, edge))

    def find_loop_body(header_id: str, split: PlanNode) -> set[str]:
        body_ids, pending = {header_id, split.id}, [split] if split.id != header_id else []
        while pending:
            node = pending.pop()
            activity_id = getattr(node.model, "attached_to_node_id", None)
            for source in [nodes[activity_id]] if activity_id else [source for source, _ in incoming[node.id]]:
                if source.id not in body_ids:
                    body_ids.add(source.id)
                    pending.append(source)
        return body_ids

    for split in nodes.values():
        if split.max_loop_iterations is None or split.loop_back_edge_id is None:
            continue
        header_id = next(edge.destination_id for edge in split.edges if edge.id == split.loop_back_edge_id)
        back_edge_count = sum(source.loop_back_edge_id == edge.id for source, edge in incoming[header_id])
        # Only loops that share a header need the body, to distinguish the inner loop from the outer one.
        body_ids = find_loop_body(header_id, split) if back_edge_count > 1 else {split.id}
        for source, edge in incoming[header_id]:
            if source.loop_back_edge_id != edge.id or source.id not in body_ids:
                edge.restarts_loops |= {split.id}


def _find_capabilities(plan: Plan, needs_custom_evaluator: bool) -> Iterator[tuple[str, bool]]:
    """Yield each capability that a step may use, and whether this process has it."""
    for node in plan.nodes.values():
        if (is_missing := isinstance(node.handler, UnregisteredNodeHandler)) or isinstance(node.model, CustomNode):
            yield name_node_type(_get_handler_key(node.model)), not is_missing
        for effect in node.model.effects:
            if isinstance(effect, str):
                yield name_effect(effect), effect in plan.execution_config.effects
    if needs_custom_evaluator:
        yield CUSTOM_EVALUATOR, plan.execution_config.has_custom_evaluator
