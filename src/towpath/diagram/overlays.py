"""Instance state, history and validation errors that are drawn on top of a diagram."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from towpath.compiler.lowering import get_source_node_id, lower_definition
from towpath.core.history import ActivityLogEntry
from towpath.core.view import WorkflowInstance
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.diagnostics import ValidationError
from towpath.model.nodes import EventNode, GatewayANDSplitNode, convert_start_event


class Overlays:
    """The node and edge IDs to highlight, and the counts and errors to show on them."""

    def __init__(self, draft: WorkflowDefinitionDraft) -> None:
        self._draft = draft
        self.visited: set[str] = set()
        self.taken: set[str] = set()
        self.tokens: Counter[str] = Counter()
        self.incidents: Counter[str] = Counter()
        self.incident_causes: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.errors: list[ValidationError] = []
        self.node_errors: defaultdict[str, list[int]] = defaultdict(list)
        """The 1-based indexes into `errors`, by node ID."""
        self.edge_errors: defaultdict[str, list[int]] = defaultdict(list)

    def add_instance(self, instance: WorkflowInstance) -> None:
        """Count tokens and incidents. Tokens of subscriptions and of multi-instance bodies are not counted."""
        for token in instance.tokens.values():
            node_id = get_source_node_id(self._draft, token.position_node_id)
            if token.incident:
                self.incidents[node_id] += 1
                self.incident_causes[node_id][f"{token.incident.code}: {token.incident.message}"] = None
            elif token.subscription_owner_id is None and token.position_node_id != f"{node_id}#rounds":
                self.tokens[node_id] += 1

    def add_counts(self, tokens: Mapping[str, int], incidents: Mapping[str, int]) -> None:
        for totals, counts in (self.tokens, tokens), (self.incidents, incidents):
            for node_id, count in counts.items():
                totals[get_source_node_id(self._draft, node_id)] += count

    def add_errors(self, errors: Iterable[ValidationError]) -> None:
        for error in errors:
            self.errors.append(error)
            if error.edge_id is not None:
                self.edge_errors[error.edge_id].append(len(self.errors))
            if error.node_id is not None:
                self.node_errors[get_source_node_id(self._draft, error.node_id)].append(len(self.errors))

    def add_history(self, history: Iterable[ActivityLogEntry]) -> None:
        """Mark visited nodes. History has no edge IDs, so edges are inferred from consecutive entries of a token."""
        departures: dict[str | None, tuple[str, object]] = {}
        transitions: set[tuple[str, str, object]] = set()
        for entry in history:
            if entry.node_id is None:
                continue
            detail = entry.detail or {}
            if entry.type in ("NODE_COMPLETED", "LOOP_ITERATED"):
                action = detail.get("action")
                departures[entry.token_id] = entry.node_id, action if isinstance(action, str) else None
            elif entry.type == "TOKEN_FORKED" and not detail.get("watchers"):
                departures.update(dict.fromkeys(detail["children"], (entry.node_id, None)))
            elif entry.type == "NODE_ENTERED":
                node_id = get_source_node_id(self._draft, entry.node_id)
                node = convert_start_event(self._draft.nodes.get(node_id))
                if detail.get("fired") or not (isinstance(node, EventNode) and node.attached_to_node_id):
                    self.visited.add(node_id)
                if departure := departures.pop(entry.token_id, None):
                    transitions.add((departure[0], entry.node_id, departure[1]))
        if transitions:
            self._mark_taken_edges(transitions)

    def _mark_taken_edges(self, transitions: set[tuple[str, str, object]]) -> None:
        edges_by_endpoints: defaultdict[tuple[str, str], list[WorkflowEdge]] = defaultdict(list)
        nodes, lowered_edges = lower_definition(self._draft)
        for edge in lowered_edges:
            edges_by_endpoints[edge.source_node_id, edge.destination_node_id].append(edge)
        for source, destination, action in transitions:
            edges = edges_by_endpoints[source, destination]
            candidates = [edge for edge in edges if action and edge.action == action] or edges
            # Marking every candidate would show a condition as true that was false.
            if len(candidates) == 1 or isinstance(nodes.get(source), GatewayANDSplitNode):
                self.taken.update(edge.id for edge in candidates)
