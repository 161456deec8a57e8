"""Checks a definition's `inputSchema`, and that its timer starts can satisfy it."""

from towpath._util.json_documents import InvalidDocument
from towpath.model.configs import TriggerType
from towpath.model.definition import WorkflowDefinitionDraft
from towpath.model.diagnostics import Diagnostics, ValidationError, ValidationErrorCode as Code, report_node
from towpath.model.nodes import StartNode
lazy from towpath.inputs.contract import check_defaults
lazy from towpath.inputs.schema import DEFAULT_FACTORY, CompiledSchema


def check_input_schema(draft: WorkflowDefinitionDraft) -> Diagnostics:
    if draft.input_schema is None:
        return
    try:
        schema = CompiledSchema(draft.input_schema)
        check_defaults(schema)
    except InvalidDocument as error:
        yield ValidationError(code=Code.INVALID_INPUT_SCHEMA, message=str(error))
        return
    conjuncts = schema.list_conjuncts([schema.root])
    names = [
        name
        for name in dict.fromkeys(name for item in conjuncts for name in item.get("required", ()))
        if not any(
            "default" in field or DEFAULT_FACTORY in field
            for field in schema.list_conjuncts(schema.list_member_schemas(conjuncts, name))
        )
    ]
    for node in draft.nodes.values():
        if not isinstance(node, StartNode) or node.parent_node_id or node.mapping or node.effects:
            continue
        missing = [name for name in names if name != (node.config.result_variable or "").partition(".")[0]]
        if node.config.trigger_type is TriggerType.TIMER and missing:
            cause = f"is a timer start, which cannot supply the required input {', '.join(map(repr, missing))}"
            yield report_node(Code.INVALID_INPUT_SCHEMA, node, f"{cause}; declare a default")
