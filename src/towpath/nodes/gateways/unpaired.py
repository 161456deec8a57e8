"""The splits and joins of the bpmn rules, which a definition does not declare as pairs."""

from collections.abc import Sequence

from towpath.core.faults import EngineFaultType, Fault
from towpath.core.handlers import HandlerState, NodeHandler
from towpath.core.plan import GeneratedNodeType, PlanEdge, PlanNode
from towpath.core.step import Step
from towpath.core.tokens import Token
from towpath.nodes.gateways.paired import OrSplitHandler, fork_token, merge_unpaired_locals
from towpath.nodes.scopes.lifecycle import schedule_completion_check

_QUEUE = HandlerState[list[str]]("join {} {}")
"""By scope and entry node: the tickets of the tokens that wait at that entry of a parallel join."""
_OCCUPIED_ENTRY_COUNT = HandlerState[int]("join {} {}")
"""By scope and join node: the number of its entries whose queue is not empty."""


class SplitHandler(OrSplitHandler):
    """Takes every edge whose condition is true. It opens a scope only if an OR join waits for its branches."""

    node_type = GeneratedNodeType.SPLIT

    def take_edges(self, step: Step, token: Token, node: PlanNode, edges: Sequence[PlanEdge]) -> None:
        if node.has_paired_join or len(edges) > 1:
            fork_token(step, token, edges, opens_scope=node.has_paired_join)
        else:
            step.take(token, edges[0])


class OrJoinHandler(NodeHandler):
    """Fires when every token in the scope of its split has arrived or ended."""

    node_type = GeneratedNodeType.OR_JOIN

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        scope = step.instance.scopes.get(token.scope or "")
        if scope is None or scope.owner_ticket:
            raise Fault(f"a token reached join {node.id!r} from outside its fork", EngineFaultType.INVARIANT_VIOLATION)
        scope.arrived_count += 1
        step.save_scope(scope)
        step.add_waiting_token(token)
        schedule_completion_check(step, scope.id)


class AndEntryHandler(NodeHandler):
    """One incoming edge of a parallel join. The join consumes one token from each such entry, within one scope."""

    node_type = GeneratedNodeType.AND_ENTRY

    def enter(self, step: Step, token: Token, node: PlanNode) -> None:
        instance, entry_ids = step.instance, node.config["entries"]
        queue = _QUEUE.find(instance, token.scope, node.id) or []
        occupied_count = _OCCUPIED_ENTRY_COUNT.find(instance, token.scope, node.edges[0].destination_id) or 0
        if queue or occupied_count + 1 < len(entry_ids):
            step.add_waiting_token(token)
            _set_queue(step, token, node, [*queue, token.ticket])
            return
        others = [instance.tokens[_QUEUE.get(instance, token.scope, id)[0]] for id in entry_ids if id != node.id]
        for other in others:
            step.cancel_token(other)
        token.locals = merge_unpaired_locals([*others, token])
        step.take(token, node.edges[0])

    def withdraw(self, step: Step, token: Token, node: PlanNode) -> None:
        queue = _QUEUE.find(step.instance, token.scope, node.id) or []
        _set_queue(step, token, node, [ticket for ticket in queue if ticket != token.ticket])


def _set_queue(step: Step, token: Token, entry: PlanNode, queue: list[str]) -> None:
    join_id, was_occupied = entry.edges[0].destination_id, bool(_QUEUE.find(step.instance, token.scope, entry.id))
    occupied_count = (_OCCUPIED_ENTRY_COUNT.find(step.instance, token.scope, join_id) or 0) + bool(queue) - was_occupied
    _OCCUPIED_ENTRY_COUNT.set(step, occupied_count or None, token.scope, join_id)
    _QUEUE.set(step, queue or None, token.scope, entry.id)
