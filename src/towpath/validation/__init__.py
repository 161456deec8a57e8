"""Static checks that a definition is well formed and cannot deadlock.

They run in six phases. An error in phase 1 skips the others, which assume valid references.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict, replace

from towpath._util.limits import Limits
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDerivedData, WorkflowDefinitionDraft
from towpath.model.diagnostics import ValidationError
from towpath.validation.bpmn.structure import check_structure
from towpath.validation.configs import NodeRules, check_configs, check_custom_nodes, check_expressions
from towpath.validation.edges import (
    OutgoingEdges,
    check_default_edges,
    check_edges,
    find_warnings,
    group_outgoing_edges,
)
from towpath.validation.forks import Forks, check_regions
from towpath.validation.graph import Graph, check_reachable_from_start, check_reaches_end
from towpath.validation.loops import check_loops, get_loop_back_edge_ids
from towpath.validation.references import check_references, check_scopes, split_by_scope
lazy from towpath.validation.variables import check_variables

__all__ = ["NodeRules", "ValidationResult", "validate_draft"]


class ValidationResult(Struct, frozen=True, kw_only=True):
    """The errors and warnings of one definition."""

    errors: list[ValidationError] = []
    warnings: list[ValidationError] = []
    result: WorkflowDefinition | None = None
    """The validated definition, or None if there are errors."""


def validate_draft(
    draft: WorkflowDefinitionDraft,
    node_types: Mapping[str, NodeRules],
    limits: Limits,
    has_custom_evaluator: bool = False,
) -> ValidationResult:
    outgoing = group_outgoing_edges(draft)
    # A misspelled node type is reported first, because it can cause other errors, such as a missing START.
    errors = [*check_custom_nodes(draft, outgoing, node_types), *check_references(draft), *check_configs(draft)]
    errors += check_scopes(draft)
    if errors:
        return ValidationResult(errors=errors)

    errors = [*check_edges(draft, outgoing), *check_expressions(draft, limits)]
    if draft.rules == "bpmn":
        derived = replace(check_structure(draft, outgoing, errors, limits), has_explicit_null_defaults=True)
    else:
        derived = _check_structured_rules(draft, outgoing, errors)
    definition = WorkflowDefinition(**{**asdict(draft), "derived": derived})
    if draft.input_schema is not None and not errors:
        # A custom evaluator can supply variables of its own.
        errors += check_variables(definition, {}, checks_expressions=not has_custom_evaluator)
    warnings = list(find_warnings(draft, outgoing))
    if errors:
        return ValidationResult(errors=errors, warnings=warnings)
    return ValidationResult(warnings=warnings, result=definition)


def _check_structured_rules(
    draft: WorkflowDefinitionDraft, outgoing: OutgoingEdges, errors: list[ValidationError]
) -> WorkflowDefinitionDerivedData:
    derived = WorkflowDefinitionDerivedData(loop_back_edge_ids_by_split_node_id={})
    for level in split_by_scope(draft):
        graph = Graph(level)
        forks = Forks(graph)
        errors += [
            *check_reachable_from_start(graph),
            *check_loops(graph, forks),
            *check_reaches_end(graph),
            *check_default_edges(level, outgoing),
            *check_regions(graph, forks),
        ]
        derived.loop_back_edge_ids_by_split_node_id.update(get_loop_back_edge_ids(graph))
        derived.origin_split_node_ids_by_discriminator_node_id.update(forks.origin_ids)
    return derived
