"""A reference model for the flat graphs of `random_bpmn`. It explores every interleaving, and uses no engine code.

A state is a sorted tuple of tokens. A token is the edge that it lies on, the firings of OR splits that it is inside,
and the non-interrupting boundary events that have fired in its node instance.
"""

from collections import Counter, deque
from itertools import combinations, count

from tests.support.random_bpmn import get_node_kind


class StateSpaceTooLarge(Exception):
    pass


class ReferenceModel:
    def __init__(self, definition):
        self.names, self.edges = list(definition["nodes"]), definition["edges"]
        self.destinations = [edge["destinationNodeID"] for edge in self.edges]
        self.incoming = {
            name: [n for n, destinations in enumerate(self.destinations) if destinations == name] for name in self.names
        }
        self.outgoing = {
            name: [n for n, e in enumerate(self.edges) if e["sourceNodeID"] == name] for name in self.names
        }
        self.boundary_events = {
            name: [each for each in self.names if each.partition("_")[2] == name] for name in self.names
        }
        self.start = next(name for name in self.names if get_node_kind(name) == "start")
        self.or_joins = [name for name in self.names if get_node_kind(name) == "or" and len(self.incoming[name]) > 1]
        self.or_splits = {self._find_immediate_dominator(join): join for join in self.or_joins}

    def find_shortest_deadlock(self, max_states=3000):
        """Return the length of the shortest path to a deadlock, or None."""
        queue, visited = deque([(0, None)]), set()
        while queue:
            length, state = queue.popleft()
            if state in visited:
                continue
            visited.add(state)
            if len(visited) > max_states or len(state or ()) > 12:
                raise StateSpaceTooLarge
            iterate_transitions = list(self.iterate_transitions(state))
            if state and not iterate_transitions:
                return length
            for label, successor in iterate_transitions:
                queue.append((length + 1, successor)) if label else queue.appendleft((length, successor))
        return None

    def ends_in_deadlock(self, labels):
        states = {None}
        for expected_label in labels:
            states = {
                after
                for state in self._follow_silent_transitions(states)
                for label, after in self.iterate_transitions(state)
                if label == expected_label
            }
        return any(
            state and not list(self.iterate_transitions(state)) for state in self._follow_silent_transitions(states)
        )

    def _follow_silent_transitions(self, states):
        reached = list(states)
        for state in reached:
            reached += {after for label, after in self.iterate_transitions(state) if not label} - set(reached)
        return reached

    def iterate_transitions(self, state):
        """Yield each label and successor. Ends, plain merges and event gateways are silent: they have no label."""
        if state is None:
            yield from self._leave(self.start, (), [])
        for token in set(state or ()):
            edge, inside, fired = token
            name, rest = self.destinations[edge], _remove_tokens(state, [token])
            kind = get_node_kind(name)
            if kind in ("end", "kill", "fail"):
                yield None, tuple(rest) if kind == "end" else ()
            elif kind == "and":
                if all((each, inside, ()) in state for each in self.incoming[name]):
                    yield from self._leave(
                        name, inside, _remove_tokens(state, [(e, inside, ()) for e in self.incoming[name]])
                    )
            elif name in self.or_joins:
                siblings = [each for each in state if each[1][: len(inside)] == inside]
                if all(self.destinations[each[0]] == name for each in siblings):
                    yield from self._leave(name, inside[:-1], _remove_tokens(state, siblings))
            elif kind == "race" and self.outgoing[name]:
                for branch in self.outgoing[name]:
                    yield from self._leave(self.destinations[branch], inside, rest)
            else:
                yield from self._leave(name, inside, rest)
                for boundary in self.boundary_events[name]:
                    if get_node_kind(boundary) == "stop":
                        yield from self._leave(boundary, inside, rest)
                    elif fired.count(boundary) < 2:
                        yield from self._leave(boundary, (), [*rest, (edge, inside, tuple(sorted([*fired, boundary])))])

    def _leave(self, name, inside, rest):
        outgoing, kind = self.outgoing[name], get_node_kind(name)
        branches = len(outgoing) > 1 or any("condition" in self.edges[edge] for edge in outgoing)
        if name in self.or_splits:
            inside += (next(n for n in count() if all(n not in token[1] for token in rest)),)
        for edges in self._list_edge_choices(name):
            label = (
                f"{name!r} to {', '.join(repr(self.destinations[edge]) for edge in edges)}"
                if len(outgoing) > 1
                else repr(name)
            )
            if kind in ("side", "stop") and not branches:
                label += " fires"
            silent = kind in ("m", "race") and not branches
            yield None if silent else label, tuple(sorted([*rest, *((edge, inside, ()) for edge in edges)]))

    def _list_edge_choices(self, name):
        outgoing = self.outgoing[name]
        if get_node_kind(name) == "and" or not outgoing:
            return [outgoing]
        conditional = [edge for edge in outgoing if "condition" in self.edges[edge]]
        default = [edge for edge in outgoing if "isDefault" in self.edges[edge]]
        always = [edge for edge in outgoing if edge not in conditional + default]
        truths = [[*always, *true] for n in range(len(conditional) + 1) for true in combinations(conditional, n)]
        if get_node_kind(name) in ("x", "m"):
            truths = [sorted(true)[:1] for true in truths]
        return [true or default for true in truths if true or default]

    def _find_immediate_dominator(self, join):
        needed = [name for name in self.names if name != join and join not in self._find_reachable_without(name)]
        return max(needed, key=lambda name: len(self._find_reachable_without(name)))

    def _find_reachable_without(self, removed):
        reached = [self.start] if removed != self.start else []
        for name in reached:
            reached += {*(self.destinations[edge] for edge in self.outgoing[name]), *self.boundary_events[name]} - {
                removed,
                *reached,
            }
        return reached


def _remove_tokens(state, tokens):
    return sorted((Counter(state) - Counter(tokens)).elements())
