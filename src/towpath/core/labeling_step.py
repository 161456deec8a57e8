"""The `Step` of a definition that has `labels`. It is a subclass, so that other definitions pay nothing for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towpath._util.errors import TowpathError
from towpath._util.labels import normalize_label
from towpath.core.faults import Fault
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.paths import get_variable
from towpath.core.plan import Plan
from towpath.core.step import Step
from towpath.core.tokens import Token
from towpath.expressions.jsonlogic.reads import find_read_variables
from towpath.model.base import find_read_paths


class LabelResult(NamedTuple):
    """`value` is None if the label is not set, and `error` is the reason if that is not an absent or null variable."""

    value: str | None
    error: str | None = None


class LabelRule(NamedTuple):
    compute: Callable[[dict[str, Any]], LabelResult]
    """It never raises, because a label must not stop an instance."""
    variable_names: frozenset[str] | None
    """The variables that `compute` can read. None means all of them."""

    def select_inputs(self, context: dict[str, Any]) -> dict[str, Any]:
        if self.variable_names is None:
            return context.copy()
        return {name: context[name] for name in self.variable_names if name in context}


def compile_labels(plan: Plan, labels: dict[str, Any]) -> dict[str, LabelRule]:
    return {name: _compile_label(plan, name, expression) for name, expression in labels.items()}


def record_label_error(step: Step, token: Token | None, error: str) -> None:
    step.record_fault(token, Fault(f"{error}; the label is not set", code="INVALID_LABEL"))


def _compile_label(plan: Plan, name: str, expression: Any) -> LabelRule:
    evaluate, read_paths = plan.compile_value(expression), set(find_read_paths(expression))

    def compute_label(variables: dict[str, Any]) -> LabelResult:
        try:
            value = evaluate(variables)
        except TowpathError as error:
            is_input_missing = any(get_variable(variables, path, None) is None for path in read_paths)
            return LabelResult(None, None if is_input_missing else f"label {name!r} cannot be computed: {error}")
        try:
            return LabelResult(None if value is None else normalize_label(name, value)[1])
        except TowpathError as error:
            return LabelResult(None, str(error))

    is_opaque = plan.execution_config.has_custom_evaluator
    return LabelRule(compute_label, None if is_opaque else find_read_variables(expression))


@dataclass(slots=True, eq=False)
class LabelingStep(Step):
    """Writes a computed label whenever its result changes. A value that was set explicitly stays until then."""

    label_rules: dict[str, LabelRule] = field(kw_only=True)
    _has_initial_labels: bool = False
    _unlogged_names: dict[str, None] = field(default_factory=dict)
    _unlogged_errors: dict[str, str] = field(default_factory=dict)

    def set(self, token: Token | None, updates: dict[str, Any]) -> None:
        instance = self.instance
        if not (instance.version or self._has_initial_labels):
            super().set(token, updates)
            self._has_initial_labels = True
            for name, rule in self.label_rules.items():
                # At the start, the definition overrides inherited labels, but not those that the caller has passed.
                if instance.origin.parent or name not in instance.labels:
                    self._update_label(name, LabelResult(None), rule.compute(instance.context))
            return
        old_inputs = {name: rule.select_inputs(instance.context) for name, rule in self.label_rules.items()}
        super().set(token, updates)
        for name, rule in self.label_rules.items():
            old, new = old_inputs[name], rule.select_inputs(instance.context)
            # A write replaces a variable's value and never mutates it, so a comparison by identity is sufficient.
            if len(old) != len(new) or any(value is not new[variable] for variable, value in old.items()):
                self._update_label(name, rule.compute(old), rule.compute(new))

    def _update_label(self, name: str, old: LabelResult, new: LabelResult) -> None:
        if new == old:
            return
        if not (self._unlogged_names or self._unlogged_errors):
            # An entry at this point would take the variables that belong to the node's own entry.
            self.defer(self._log_labels)
        if new.value != old.value:
            self.changes.update_labels({name: new.value})
            self._unlogged_names[name] = None
        if new.error:
            self._unlogged_errors[name] = new.error
        else:
            self._unlogged_errors.pop(name, None)

    def _log_labels(self) -> None:
        names, errors = self._unlogged_names, self._unlogged_errors
        self._unlogged_names, self._unlogged_errors = {}, {}
        if self._unlogged_variables:
            self.log(Log.VARIABLES_SET, None)
        if names:
            self.log(Log.LABELS_SET, None, values={"labels": {name: self.instance.labels.get(name) for name in names}})
        for error in errors.values():
            record_label_error(self, None, error)
