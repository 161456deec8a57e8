"""Checks a valid definition that declares its input against the handlers that an application has registered."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from towpath.model.conversion import find_nearest_name
from towpath.model.definition import WorkflowDefinition
from towpath.model.diagnostics import ValidationError, ValidationErrorCode as Code, report_node
from towpath.model.nodes import TaskNode
lazy from towpath.validation.variables import MAX_ERRORS, check_variables


class RegisteredTask(Protocol):
    def list_required_parameters(self) -> Collection[str]: ...


def check_handlers(
    definitions: Iterable[WorkflowDefinition], tasks: Mapping[str, RegisteredTask]
) -> tuple[list[ValidationError], list[ValidationError]]:
    """Return errors and warnings. A missing handler is a warning, because another process may serve its task type."""
    errors, warnings = list[ValidationError](), list[ValidationError]()
    for definition in definitions:
        if definition.input_schema is None:
            continue
        nodes = {node.config.task_type: node for node in definition.nodes.values() if isinstance(node, TaskNode)}
        if parameters := {name: tasks[name].list_required_parameters() for name in nodes if name in tasks}:
            # The validator has already checked the expressions, or exempted them.
            errors += _check_payloads(definition, parameters) or check_variables(
                definition, parameters, checks_expressions=False
            )
        for index, name in enumerate(name for name in nodes if name not in tasks):
            nearest = find_nearest_name(name, list(tasks)) if index < MAX_ERRORS else None
            advice = f"Did you mean {nearest!r}?" if nearest else "Register one, unless another process serves it."
            message = f"has the task type {name!r}, for which this app has no handler. {advice}"
            warnings.append(report_node(Code.MISSING_HANDLER, nodes[name], message))
    return errors, warnings


def _check_payloads(definition: WorkflowDefinition, parameters: Mapping[str, Collection[str]]) -> list[ValidationError]:
    errors = []
    for node in definition.nodes.values():
        if isinstance(node, TaskNode) and (payload_names := node.config.payload_variables) is not None:
            for name in parameters.get(task_type := node.config.task_type, ()):
                if name not in payload_names:
                    message = f"omits {name!r} from config.payloadVariables, but the handler of {task_type!r} needs it."
                    errors.append(
                        report_node(Code.UNDEFINED_VARIABLE, node, f"{message} Add it, or give it a default.")
                    )
    return errors[:MAX_ERRORS]
