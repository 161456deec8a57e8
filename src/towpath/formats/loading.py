"""Reads a definition from any source, by file type, and validates, draws or exports it."""

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from msgspec import Struct
from msgspec.structs import replace

from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath.formats.documents import split_bpmn_path
from towpath.formats.drafts import DefinitionSource, Drafts, parse_draft
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDraft
from towpath.model.diagnostics import InvalidDefinition, ValidationError
from towpath.validation import NodeRules, ValidationResult, validate_draft
lazy from towpath.core.history import ActivityLogEntry
lazy from towpath.core.view import WorkflowInstance
lazy from towpath.diagram.overlays import Overlays
lazy from towpath.diagram.svg import SvgRenderer
lazy from towpath.formats.bpmn.exporter import export_draft
lazy from towpath.formats.bpmn.importer import import_bpmn

DEFAULT_TARGET_NAMESPACE = "urn:towpath:definitions"
_NO_NODE_TYPES: Mapping[str, NodeRules] = MappingProxyType({})


def read_drafts(source: DefinitionSource, limits: Limits = DEFAULT_LIMITS) -> Drafts:
    """Read every definition in `source`, or raise `InvalidDefinition`."""
    if isinstance(source, str | os.PathLike) and split_bpmn_path(source):
        return import_bpmn(source, limits=limits)
    return Drafts(definitions=[parse_draft(source, limits)])


def read_draft(source: DefinitionSource, limits: Limits = DEFAULT_LIMITS) -> WorkflowDefinitionDraft:
    """Read one definition without validating its graph.

    Args:
        source: The path of a JSON, YAML or BPMN file, a mapping, or a draft.
        limits: The limits on the size and depth of the document.

    Returns:
        A draft that shares no mutable value with `source`.

    Raises:
        InvalidDefinition: With one `INVALID_DOCUMENT` error for each malformed node and edge.
    """
    return read_drafts(source, limits).only()


class ValidationResults(Struct, frozen=True, kw_only=True):
    """The result of validating a source that may contain several definitions."""

    errors: list[ValidationError] = []
    warnings: list[ValidationError] = []
    definitions: list[WorkflowDefinition] = []
    """All definitions if there are no errors, and otherwise empty."""


def validate_all(
    source: DefinitionSource,
    *,
    node_types: Mapping[str, NodeRules] = _NO_NODE_TYPES,
    limits: Limits = DEFAULT_LIMITS,
    has_custom_evaluator: bool = False,
) -> ValidationResults:
    try:
        drafts = read_drafts(source, limits)
    except InvalidDefinition as error:
        return ValidationResults(errors=error.errors)
    return validate_drafts(drafts, node_types=node_types, limits=limits, has_custom_evaluator=has_custom_evaluator)


def validate_drafts(
    drafts: Drafts,
    *,
    node_types: Mapping[str, NodeRules] = _NO_NODE_TYPES,
    limits: Limits = DEFAULT_LIMITS,
    has_custom_evaluator: bool = False,
) -> ValidationResults:
    errors, warnings, definitions = [], list(drafts.warnings), []
    for draft in drafts.definitions:
        validation = validate_draft(draft, node_types, limits, has_custom_evaluator)
        prefix = f"in {draft.id!r}: " if len(drafts.definitions) > 1 else ""
        errors += [replace(diagnostic, message=prefix + diagnostic.message) for diagnostic in validation.errors]
        warnings += [replace(diagnostic, message=prefix + diagnostic.message) for diagnostic in validation.warnings]
        definitions += [validation.result] if validation.result else []
    return ValidationResults(errors=errors, warnings=warnings, definitions=[] if errors else definitions)


def validate_workflow_definition(
    source: DefinitionSource,
    *,
    node_types: Mapping[str, NodeRules] = _NO_NODE_TYPES,
    limits: Limits = DEFAULT_LIMITS,
    has_custom_evaluator: bool = False,
) -> ValidationResult:
    """Validate one definition.

    Args:
        source: The path of a JSON, YAML or BPMN file, a mapping, or a draft.
        node_types: The validation rules of custom node types, by `nodeType`.
        limits: The limits on the document and on the search for deadlocks.
        has_custom_evaluator: A custom evaluator can supply variables, so no expression has an `UNDEFINED_VARIABLE`.

    Returns:
        The errors and warnings, and the definition if there are no errors.
    """
    try:
        drafts = read_drafts(source, limits)
        draft = drafts.only()
    except InvalidDefinition as error:
        return ValidationResult(errors=error.errors)
    validation = validate_draft(draft, node_types, limits, has_custom_evaluator)
    return replace(validation, warnings=drafts.warnings + validation.warnings)


def load_definition(
    source: DefinitionSource,
    *,
    node_types: Mapping[str, NodeRules] = _NO_NODE_TYPES,
    limits: Limits = DEFAULT_LIMITS,
    has_custom_evaluator: bool = False,
) -> WorkflowDefinition:
    """Return the validated definition. The arguments are those of `validate_workflow_definition`.

    Raises:
        InvalidDefinition: With every validation error.
    """
    validation = validate_workflow_definition(
        source, node_types=node_types, limits=limits, has_custom_evaluator=has_custom_evaluator
    )
    if validation.result is None:
        raise InvalidDefinition(validation.errors)
    return validation.result


def draw(
    definition: DefinitionSource,
    *,
    instance: WorkflowInstance | None = None,
    history: Iterable[ActivityLogEntry] = (),
    counts: Mapping[str, int] | None = None,
    incident_counts: Mapping[str, int] | None = None,
    errors: Iterable[ValidationError] = (),
) -> str:
    """Return the diagram as an `<svg>` element with no script, style sheet or external reference.

    Args:
        definition: A definition, draft, mapping or path. It need not be valid.
        instance: An instance whose tokens and incidents to highlight.
        history: History entries, to highlight the path that an instance took.
        counts: A number of tokens to show, by node id.
        incident_counts: A number of incidents to show, by node id.
        errors: Validation errors to highlight and to list below the diagram.

    Raises:
        InvalidDefinition: `definition` cannot be read as a draft.
    """
    draft = definition if isinstance(definition, WorkflowDefinitionDraft) else read_draft(definition)
    overlays = Overlays(draft)
    if instance is not None:
        overlays.add_instance(instance)
    overlays.add_history(history)
    overlays.add_counts(counts or {}, incident_counts or {})
    overlays.add_errors(errors)
    return SvgRenderer(draft, overlays).render()


def export_to_bpmn(
    definition: DefinitionSource,
    *,
    is_executable: bool = False,
    target_namespace: str = DEFAULT_TARGET_NAMESPACE,
    layout: bool = True,
) -> str:
    """Export a definition as a BPMN 2.0 document.

    Args:
        definition: A definition, draft, mapping or path. A draft does not have to be valid.
        is_executable: The value of the process's ``isExecutable`` attribute.
        target_namespace: The URI for the document's ``targetNamespace``.
        layout: Whether to include the diagram, which a modeller needs to display the process.

    Returns:
        The XML text, to be saved as UTF-8.

    Raises:
        InvalidDefinition: ``definition`` cannot be read as a draft.
        InvalidValue: The draft refers to a missing node or repeats an edge ID, or ``target_namespace`` is not a URI.
    """
    draft = definition if isinstance(definition, WorkflowDefinition) else read_draft(definition)
    return export_draft(draft, is_executable=is_executable, target_namespace=target_namespace, layout=layout)
