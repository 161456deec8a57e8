"""A Petri-net-style token game over every choice and interleaving. It shares no code with the validator or the core.

A state is one thread: a `Token`, or a `Scope` with the threads inside it. A non-interrupting branch belongs to no scope
and affects other threads only by ending the instance, so each is explored separately.
"""

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import networkx as nx

FINISHED, TERMINATED = "finished", "terminated"


class Unsound(AssertionError):
    pass


class Token(NamedTuple):
    node: str
    follows_event_split: bool = False


class Scope(NamedTuple):
    split: str
    awaited: int
    threads: tuple


def find_origins_with_networkx(definition):
    """Return the EVENT split of each discriminator that has one."""
    nodes, root = definition["nodes"], object()
    graph = nx.DiGraph((edge["sourceNodeID"], edge["destinationNodeID"]) for edge in definition["edges"])
    graph.add_edges_from((node["attachedToNodeID"], key) for key, node in nodes.items() if "attachedToNodeID" in node)
    graph.add_edges_from((root, key) for key, node in nodes.items() if node["nodeType"] == "START")
    dominators = nx.immediate_dominators(graph, root)
    origins = {}
    for key, node in nodes.items():
        if node.get("gatewayType") == "DISCRIMINATOR":
            origin = node.get("originSplitNodeID") or key
            while origin is not root and nodes[origin].get("gatewayType") != "EVENT":
                origin = dominators[origin]
            if origin is not root:
                origins[key] = origin
    return origins


class TokenGame:
    def __init__(self, definition):
        self.nodes = definition["nodes"]
        self.origins = find_origins_with_networkx(definition)
        self.successor_ids, self.interrupting, self.non_interrupting = (
            defaultdict(list),
            defaultdict(list),
            defaultdict(list),
        )
        for edge in definition["edges"]:
            self.successor_ids[edge["sourceNodeID"]].append(edge["destinationNodeID"])
        for key, node in self.nodes.items():
            if activity_id := node.get("attachedToNodeID"):
                interrupts = node.get("cancelActivity") or node["eventType"] == "ERROR"
                (self.interrupting if interrupts else self.non_interrupting)[activity_id].append(Token(key))

    def explore(self, max_states):
        """Return whether every state was explored, or raise `Unsound`."""
        pending = [Token(key) for key, node in self.nodes.items() if node["nodeType"] == "START"]
        seen, predecessors, activity_states = {*pending, FINISHED, TERMINATED}, defaultdict(list), defaultdict(list)
        while pending:
            if len(seen) > max_states:
                return False
            state = pending.pop()
            successors = [FINISHED if after is None else after for after in self.list_moves(state, None)]
            if not successors:
                raise Unsound(f"stuck in {state}")
            side_tokens = [side for token in self.list_tokens(state) for side in self.non_interrupting[token.node]]
            for after in successors:
                predecessors[after].append(state)
            for side in side_tokens:
                activity_states[side].append(state)
            for after in successors + side_tokens:
                if after not in seen:
                    seen.add(after)
                    pending.append(after)
        if (
            livelocked := seen
            - _find_ancestors(FINISHED, predecessors)
            - _find_ancestors(TERMINATED, predecessors, activity_states)
        ):
            raise Unsound(f"no way to finish from {min(livelocked, key=repr)}")
        return True

    def list_tokens(self, thread):
        return (
            [thread] if isinstance(thread, Token) else [t for inner in thread.threads for t in self.list_tokens(inner)]
        )

    def list_moves(self, thread, split, depth=0):
        """Yield the successors of a `thread` directly inside a scope of `split`. None means that the thread ends."""
        if depth > len(self.nodes):
            raise Unsound(f"scopes of {split} pile up")
        if isinstance(thread, Token):
            yield from self.list_token_moves(thread.node, split)
            return
        for index, inner in enumerate(thread.threads):
            others = thread.threads[:index] + thread.threads[index + 1 :]
            node = self.nodes[inner.node] if isinstance(inner, Token) else {}
            next_token = Token(self.successor_ids[inner.node][0]) if node and self.successor_ids[inner.node] else None
            if node.get("splitNodeID") == thread.split:
                yield next_token if thread.awaited == 1 else Scope(thread.split, thread.awaited - 1, others)
            elif node and self.origins.get(inner.node) == thread.split:
                yield next_token
            elif (
                node.get("eventType") in ("MESSAGE", "SIGNAL", "TIMER")
                and inner.follows_event_split
                and not node.get("throw")
            ):
                yield Scope(thread.split, 1, (next_token,)) if thread.split in self.origins.values() else next_token
            else:
                for after in self.list_moves(inner, thread.split, depth + 1):
                    threads = others if after is None else (*others, after)
                    yield after if after == TERMINATED else _build_scope(thread.split, thread.awaited, threads)

    def list_token_moves(self, key, split):
        node, successor_ids = self.nodes[key], self.successor_ids[key]
        kind = node.get("gatewayType")
        if node["nodeType"] == "END":
            yield TERMINATED if node.get("config") else None
        elif "splitNodeID" in node:
            raise Unsound(f"{key} reached in the scope of {split}")
        elif kind in ("AND", "OR", "EVENT"):
            for count in range(1 if kind == "OR" else len(successor_ids), len(successor_ids) + 1):
                for chosen in combinations(successor_ids, count):
                    yield _build_scope(key, count, [Token(first, kind == "EVENT") for first in chosen])
        else:
            yield from map(Token, successor_ids)
            yield from self.interrupting[key]


def _build_scope(split, awaited, threads):
    return Scope(split, awaited, tuple(sorted(threads, key=lambda thread: (len(thread), hash(thread)))))


def _find_ancestors(goal, *sources_by_state):
    found, pending = set(), [goal]
    while pending:
        if (state := pending.pop()) not in found:
            found.add(state)
            pending += [source for sources in sources_by_state for source in sources[state]]
    return found
