"""The observable state after a simulation step, and its comparison with an expectation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from towpath._util.json_documents import join_path
from towpath._util.labels import normalize_label_updates
from towpath.compiler.lowering import get_source_node_id
from towpath.core.instance import WorkflowState
from towpath.core.tokens import Token, WaitKind
from towpath.core.view import WorkflowInstance
from towpath.expressions.jsonlogic import compile_rule
from towpath.model.base import Record
from towpath.model.definition import WorkflowDefinition


class Observation(Struct, frozen=True):
    """The state of the started instance and its descendants after a step."""

    state: WorkflowState
    waiting: list[str]
    """The node of each waiting token, sorted. A node of a child instance is written `definitionID/nodeID`."""
    incidents: list[str]
    context: dict[str, Any]
    rejected: bool
    """Whether the engine rejected the step, which then changed nothing."""
    labels: dict[str, str] = {}

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object, which has `labels` only if there are any."""
        fields = asdict(self) | {"state": self.state.value}
        if not self.labels:
            del fields["labels"]
        return fields


class Expectation(Record, frozen=True, kw_only=True):
    state: WorkflowState | None = None
    waiting: list[str] | None = None
    incidents: list[str] | None = None
    context: dict[str, Any] = field(default_factory=dict)
    rejected: bool | None = None
    labels: dict[str, Any] = field(default_factory=dict)

    def list_differences(self, observed: Observation) -> list[str]:
        differences = []
        for name in ("state", "waiting", "incidents", "rejected"):
            expected, actual = getattr(self, name), getattr(observed, name)
            if expected is not None and (sorted(expected) if isinstance(expected, list) else expected) != actual:
                differences.append(f"{name}: expected {_format_json(expected)}, got {_format_json(actual)}")
        # Unlike Python's ==, this distinguishes true from 1 at any depth.
        is_equal = compile_rule({"===": [{"var": "expected"}, {"var": "actual"}]})
        for name, expected in self.context.items():
            if name not in observed.context:
                differences.append(f"{join_path('context', name)}: expected {_format_json(expected)}, but it is absent")
            elif not is_equal({"expected": expected, "actual": (actual := observed.context[name])}):
                differences.append(
                    f"{join_path('context', name)}: expected {_format_json(expected)}, got {_format_json(actual)}"
                )
        for name, text in normalize_label_updates(self.labels).items():
            if text != (actual := observed.labels.get(name)):
                location = join_path("labels", name)
                differences.append(f"{location}: expected {_format_json(text)}, got {_format_json(actual)}")
        return differences


def list_named_tokens(
    tree: Sequence[WorkflowInstance], definitions: Mapping[str, WorkflowDefinition] = MappingProxyType({})
) -> Iterator[tuple[str, WorkflowInstance, Token]]:
    """Yield the live tokens, oldest first, each with the name of its node in a scenario.

    Tokens that only wait for a scope or its iterations to complete are omitted, because no step applies to them.
    """
    for instance in tree:
        prefix = "" if instance is tree[0] else f"{instance.definition_id}/"
        definition = definitions.get(instance.definition_id)
        for token in instance.tokens.values():
            if not (token.wait and token.wait.kind is WaitKind.SCOPE):
                node = token.position_node_id
                yield prefix + (get_source_node_id(definition, node) if definition else node), instance, token


def build_observation(
    tree: Sequence[WorkflowInstance], definitions: Mapping[str, WorkflowDefinition], rejected: bool
) -> Observation:
    named_tokens = list(list_named_tokens(tree, definitions))
    waiting = sorted(node for node, _, token in named_tokens if token.wait)
    incidents = sorted(node for node, _, token in named_tokens if token.incident)
    return Observation(tree[0].state, waiting, incidents, tree[0].context, rejected, tree[0].labels)


def _format_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
