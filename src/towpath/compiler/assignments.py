"""Compiles expressions, effects and mappings to functions of the visible variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from towpath._util.annotations import resolve_result_type
from towpath._util.stored_json import TypedCopies, has_typed_text
from towpath._util.values import copy_value, to_json_value, to_variables
from towpath.core.faults import EngineFaultType, Fault
from towpath.core.paths import (
    Target,
    WriteKind,
    apply_updates,
    expand_updates,
    get_segments,
    parse_target,
    paths_overlap,
    write_target,
)
from towpath.core.plan import Assignments, ExecutionConfig, ResultMapper
from towpath.expressions.jsonlogic import Rule, compile_rule, create_portable_rule
from towpath.expressions.jsonlogic.rules import evaluator_copies
from towpath.model.base import find_read_paths
from towpath.model.nodes import ErrorEventNode, SetEffect, WorkflowNode


@dataclass
class ExpressionCompiler:
    execution_config: ExecutionConfig
    is_strict: bool
    """Reading an absent variable that has no default is an error instead of null."""
    needs_custom_evaluator: bool
    classifies_writes: bool
    """Gives each write a `WriteKind`. Only concurrent iterations need it, and it takes writes off the fast path."""
    has_compiled_rules: bool = False

    def compile_rule(self, rule: Any) -> Rule:
        evaluator, limits = self.execution_config.evaluator, self.execution_config.limits
        self.has_compiled_rules = True
        # A rule for another evaluator may not compile as JSONLogic, and the plan must still be readable.
        if not (self.execution_config.has_custom_evaluator or self.needs_custom_evaluator):
            return compile_rule(rule, limits, strict=self.is_strict)
        rule = create_portable_rule(rule, strict=self.is_strict)

        def evaluate(data: Any) -> Any:
            # Libraries such as msgspec and PyYAML reject a subclass of `str`.
            copies: TypedCopies = {}
            untyped = copy_value(data, copies) if has_typed_text(data) else data
            try:
                with evaluator_copies.set(copies):
                    return to_json_value(evaluator.evaluate(rule, untyped), "the evaluator's result", limits, copies)
            except Exception as error:
                raise Fault(str(error), EngineFaultType.CONDITION_EVALUATION_FAILED) from error

        return evaluate

    def compile_effect(self, effect: str | SetEffect) -> Assignments:
        return partial(self._run_effect, effect) if isinstance(effect, str) else self._compile_set(effect.set)

    def compile_inputs(self, node: WorkflowNode) -> Assignments | None:
        assign = self._compile_sequence(node.mapping.inputs) if node.mapping else None
        return assign and (lambda variables: expand_updates(variables, assign(variables)))

    def compile_outputs(self, node: WorkflowNode, result_variable: str | None) -> ResultMapper | None:
        if not (mapping := node.mapping):
            return None
        assign_outputs = self._compile_sequence(mapping.outputs)
        extract = None if mapping.from_result is None else self._compile_set(mapping.from_result)
        input_names = {name.partition(".")[0] for name in mapping.inputs or ()}
        # An input stays local to the node, even if the result has a member with its name.
        discarded_names = input_names - {node.multi_instance.output_variable} if node.multi_instance else input_names

        def map_result(result: Any, updates: dict[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
            members = result if isinstance(result, dict) else {}
            extracted = extract(members) if extract else {}
            # Outputs can read the members of a result even where those do not become variables.
            readable = updates if result_variable or isinstance(node, ErrorEventNode) else members
            visible = extracted if extract and mapping.isolated else _merge_updates(readable, extracted)
            outputs = assign_outputs(apply_updates(variables, visible)) if assign_outputs else {}
            local_names = input_names.union(get_segments(name)[0] for name in visible)
            mapped = {_classify_output(name, local_names): value for name, value in (extracted | outputs).items()}
            if discarded_names and not result_variable:
                updates = {name: value for name, value in updates.items() if name not in discarded_names}
            return mapped if mapping.isolated else _merge_updates(updates, mapped)

        return map_result

    def parse_result_variable(self, name: str | None) -> str | None:
        return name and (Target(name, WriteKind.RESULT) if self.classifies_writes else parse_target(name))

    def _compile_set(self, rules: Mapping[str, Any]) -> Assignments:
        """Each expression reads the variables as they were before the first assignment."""
        compiled = [(self._parse_target(name, rule), self.compile_rule(rule)) for name, rule in rules.items()]
        limits = self.execution_config.limits
        return lambda variables: {name: to_json_value(rule(variables), name, limits) for name, rule in compiled}

    def _compile_sequence(self, rules: Mapping[str, Any] | None) -> Assignments | None:
        """Each expression sees the assignments before it."""
        assignments = [self._compile_set({name: rule}) for name, rule in (rules or {}).items()]

        def assign(variables: dict[str, Any]) -> dict[str, Any]:
            visible, updates = dict(variables), {}
            for assignment in assignments:
                for name, value in assignment(visible).items():
                    write_target(visible, name, value)
                    updates[name] = value
            return updates

        return assign if assignments else None

    def _parse_target(self, name: str, rule: Any) -> str:
        if not self.classifies_writes:
            return parse_target(name)
        reads_target = any(paths_overlap(name, path) for path in find_read_paths(rule))
        return Target(name, WriteKind.ACCUMULATION if reads_target else WriteKind.ASSIGNMENT)

    def _run_effect(self, name: str, variables: dict[str, Any]) -> dict[str, Any]:
        if (effect := self.execution_config.effects.get(name)) is None:
            raise Fault(f"no effect named {name!r} is registered", code="UNKNOWN_EFFECT")
        copies: TypedCopies = {}
        untyped, limits = copy_value(variables, copies), self.execution_config.limits
        result_type = resolve_result_type(effect)
        if not self.classifies_writes:
            return to_variables(effect(untyped), limits, copies, result_type)
        recorder = _ReadRecorder(untyped)
        return {
            Target(name, WriteKind.ACCUMULATION, is_path=False) if name in recorder.read_names else name: value
            for name, value in to_variables(effect(recorder), limits, copies, result_type).items()
        }


def _classify_output(name: str, local_names: set[str]) -> str:
    """An output is a result, unless it accumulates in a variable from outside its node."""
    if type(name) is not Target or (name.kind is WriteKind.ACCUMULATION and name.segments[0] not in local_names):
        return name
    return Target(name, WriteKind.RESULT)


def _merge_updates(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Unlike `|`, this keeps the keys of `later` and their order, which matters where paths overlap."""
    return {name: value for name, value in earlier.items() if name not in later} | later


class _ReadRecorder(dict[str, Any]):
    """The argument of a registered effect. A write of a variable that the effect has read is an accumulation."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        super().__init__(variables)
        self.read_names: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self.read_names.add(name)
        return super().get(name, default)

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        self.read_names.add(name)
        return super().setdefault(name, default)
