"""GATEWAY: exclusive, parallel, inclusive and event-based splits, and the joins that are paired with them."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from towpath._util.values import encode_json
from towpath.core.faults import EngineFaultType, Fault
from towpath.core.handlers import NodeHandler
from towpath.core.history import ActivityLogEntryType as Log
from towpath.core.plan import Plan, PlanEdge, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Scope, Token
from towpath.expressions.jsonlogic import is_truthy


class _SplitEdges(Struct):
    candidates: list[PlanEdge]
    default: PlanEdge | None
    back: PlanEdge | None
    escalation: PlanEdge | None


type _SplitNode = PlanNode[Any, _SplitEdges]


class _ConditionalSplitHandler(NodeHandler[Any, _SplitEdges]):
    def prepare(self, node: _SplitNode, plan: Plan) -> _SplitEdges:
        return _SplitEdges(
            [edge for edge in node.edges if not edge.model.is_default and not edge.model.is_loop_escalation],
            next((edge for edge in node.edges if edge.model.is_default), None),
            next((edge for edge in node.edges if edge.id == node.loop_back_edge_id), None),
            next((edge for edge in node.edges if edge.model.is_loop_escalation), None),
        )

    @staticmethod
    def _get_default_edge(node: _SplitNode) -> PlanEdge:
        if node.prepared.default is None:
            raise Fault(f"no condition holds at {node.id!r}, and it has no default edge", code="NO_MATCHING_EDGE")
        return node.prepared.default


class XorSplitHandler(_ConditionalSplitHandler):
    node_type = "GATEWAY/XOR/SPLIT"

    def enter(self, step: Step, token: Token, node: _SplitNode) -> None:
        split_edges = node.prepared
        variables = step.variables(token)
        for edge in split_edges.candidates:
            if edge.condition is None or is_truthy(edge.condition(variables)):
                break
        else:
            edge = self._get_default_edge(node)
        if edge is not split_edges.back:
            step.take(token, edge)
            return
        limit = node.max_loop_iterations
        detail: dict[str, object] = {}
        if limit is not None:
            loop_counts = token.loop_counts or {}
            iteration_count = loop_counts.get(node.id, 0)
            if iteration_count >= limit and split_edges.escalation:
                step.take(token, split_edges.escalation)
                return
            token.loop_counts = {**loop_counts, node.id: iteration_count + 1}
            detail["iteration"] = iteration_count + 1
        successor = step.execution_config.strategy.next_iteration(token, node.id, edge.destination_id)
        step.complete_node(token)
        _adopt_identity(token, successor, detail)
        step.log(Log.LOOP_ITERATED, token, detail)
        step.schedule_tokens((step.create_successor_token(token, edge),))


def _adopt_identity(token: Token, successor: Token, detail: dict[str, object]) -> None:
    """Give `token` the ID that the token strategy chose for `successor`, and add its parent to the history `detail`."""
    if successor.id != token.id:
        token.id, token.parent_token_id = successor.id, successor.parent_token_id
        detail["parent_token_id"] = successor.parent_token_id


class XorJoinHandler(NodeHandler):
    node_type = "GATEWAY/XOR/JOIN"

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        step.take(token, node.edges[0])


def fork_token(
    step: Step, token: Token, edges: Sequence[PlanEdge], is_race: bool = False, opens_scope: bool = True
) -> None:
    """Schedule one token for each of `edges`. With `opens_scope`, they are in a new scope that a join can count."""
    children = step.execution_config.strategy.fork(token, [edge.destination_id for edge in edges])
    scope_id = step.derive_id(token.ticket, "scope") if opens_scope else token.scope
    branches = []
    for child, edge in zip(children, edges, strict=True):
        branch = step.create_successor_token(token, edge)
        branch.id, branch.parent_token_id, branch.scope = child.id, child.parent_token_id, scope_id
        branch.is_racing = is_race
        branches.append(branch)
    if opens_scope and scope_id:
        step.save_scope(Scope(scope_id, token.position_node_id, len(edges), token.scope, token.locals))
    step.complete_node(token)
    step.log(Log.TOKEN_FORKED, token, {"children": {branch.id: branch.position_node_id for branch in branches}})
    step.schedule_tokens(branches)


class AndSplitHandler(NodeHandler):
    node_type = "GATEWAY/AND/SPLIT"

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        fork_token(step, token, node.edges)


class OrSplitHandler(_ConditionalSplitHandler):
    node_type = "GATEWAY/OR/SPLIT"

    def enter(self, step: Step, token: Token, node: _SplitNode) -> None:
        variables = step.variables(token)
        edges = [e for e in node.prepared.candidates if e.condition is None or is_truthy(e.condition(variables))]
        self.take_edges(step, token, node, edges or [self._get_default_edge(node)])

    def take_edges(self, step: Step, token: Token, node: _SplitNode, edges: Sequence[PlanEdge]) -> None:
        fork_token(step, token, edges)


class EventSplitHandler(NodeHandler):
    node_type = "GATEWAY/EVENT/SPLIT"

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        fork_token(step, token, node.edges, is_race=True)


def win_race(step: Step, token: Token) -> Token:
    """Cancel the other branches of the EVENT split that directly precedes `token`, and return the winning token."""
    assert token.scope is not None
    scope = step.instance.scopes[token.scope]
    step.remove_waiting_token(token)
    has_discriminator = step.nodes[scope.split_node_id].has_paired_join
    step.cancel_scope(scope, keep_open=has_discriminator)
    return token if has_discriminator else replace(token, scope=scope.parent)


def leave_fork(step: Step, token: Token, scope: Scope) -> None:
    """Pass a join that has fired. The next ticket derives from `scope`, so the order of arrival does not affect it."""
    token.scope, token.ticket, token.first_ticket = scope.parent, step.derive_id(scope.id, "joined"), None
    step.pass_through(token)


def _merge_paired_locals(initial_locals: dict[str, Any], arrivals: Sequence[Token]) -> dict[str, Any]:
    """Return `initial_locals` with the changes of each branch. The last arrival takes precedence."""
    return initial_locals | {
        name: value
        for arrival in arrivals
        for name, value in (arrival.locals or {}).items()
        if name in initial_locals and encode_json(value) != encode_json(initial_locals[name])
    }


def merge_unpaired_locals(arrivals: Sequence[Token]) -> dict[str, Any] | None:
    """Return the locals on which `arrivals` agree. For the others, the context has the value that was written last."""
    merged: dict[str, Any] = {}
    conflicting_names = set()
    for arrival in arrivals:
        for name, value in (arrival.locals or {}).items():
            if encode_json(merged.setdefault(name, value)) != encode_json(value):
                conflicting_names.add(name)
    return {name: value for name, value in merged.items() if name not in conflicting_names} or None


class AndJoinHandler(NodeHandler):
    node_type = "GATEWAY/AND/JOIN"
    effects_on_entry = False

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        scope = step.instance.scopes.get(token.scope or "")
        if scope is None or scope.split_node_id != node.paired_split_id:
            raise Fault(f"a token reached join {node.id!r} from outside its fork", EngineFaultType.INVARIANT_VIOLATION)
        if scope.pending_branch_count > 1:
            scope.pending_branch_count -= 1
            step.save_scope(scope)
            step.add_waiting_token(token)
            return
        _, arrivals = step.instance.list_descendants(scope)
        survivor = step.execution_config.strategy.merge(token, [arrival.id for arrival in arrivals])
        if scope.locals:
            token.locals = _merge_paired_locals(scope.locals, [*arrivals, token])
        step.cancel_scope(scope)
        detail: dict[str, object] = {}
        _adopt_identity(token, survivor, detail)
        if detail:
            step.log(Log.NODE_ENTERED, token, detail)
        leave_fork(step, token, scope)


class OrJoinHandler(AndJoinHandler):
    node_type = "GATEWAY/OR/JOIN"


class DiscriminatorHandler(NodeHandler):
    node_type = "GATEWAY/DISCRIMINATOR/JOIN"
    effects_on_entry = False

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        scope = step.instance.scopes.get(token.scope or "")
        if scope is None or scope.split_node_id != node.paired_split_id:
            step.pass_through(token)
        else:
            step.cancel_scope(scope)
            leave_fork(step, token, scope)
