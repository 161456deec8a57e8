"""Random definitions in file form: well formed by construction, and mutants of them that may or may not be valid.

Conditions read only the results of tasks, with a default, so random boolean results steer a run, and every run of a
well-formed definition can end. A mutant that is valid cannot deadlock, but its conditions may keep it in a loop.
"""

import copy
import random

WAITING_EVENTS = ("MESSAGE", "SIGNAL", "TIMER")
EVENTS = (*WAITING_EVENTS, "ERROR", "ESCALATION")
ACTIVITIES = ("TASK", "STATE", "WAIT", "SUBPROCESS")


def generate_workflow(rng: random.Random, *, size: int = 8, advanced: bool = False) -> dict:
    """About ``size`` blocks of some four nodes each. ``advanced`` adds STATE, WAIT and SUBPROCESS (of "child")."""
    builder = _Builder(rng, advanced)
    start = builder.add_node("START")
    builder.add_edge(builder.add_sequence(start, size, frozenset()), builder.add_node("END"))
    return {"id": "random", "nodes": builder.nodes, "edges": builder.edges}


class _Builder:
    """Each block is appended to a node that lacks an outgoing edge, and returns a node that still needs one.

    ``enclosing`` has the kinds of the enclosing blocks: "loop", "fork", both or neither.
    """

    def __init__(self, rng, advanced):
        self.rng, self.advanced = rng, advanced
        self.nodes, self.edges, self.variables = {}, [], []

    def add_node(self, node_type, **fields):
        label = fields.get("gatewayType") or fields.get("eventType") or node_type
        node_id = f"{label.lower()}{len(self.nodes)}"
        self.nodes[node_id] = {"nodeType": node_type, **fields}
        if self.rng.random() < 0.1:
            counter = f"visits_{node_id}"
            self.nodes[node_id]["effects"] = [{"set": {counter: {"+": [{"var": [counter, 0]}, 1]}}}]
        return node_id

    def add_edge(self, source, destination, **fields):
        self.edges.append({"sourceNodeID": source, "destinationNodeID": destination, **fields})
        return destination

    def add_gateway(self, gateway_type, mode, **fields):
        return self.add_node("GATEWAY", gatewayType=gateway_type, mode=mode, **fields)

    def add_task(self):
        self.variables.append(f"v{len(self.nodes)}")
        return self.add_node("TASK", config={"taskType": "work", "resultVariable": self.variables[-1]})

    def add_event(self, event_type, **fields):
        name = f"{event_type.lower()}{len(self.nodes)}"
        config = {
            "MESSAGE": {"messageName": name},
            "SIGNAL": {"signalName": name},
            "TIMER": self.rng.choice(
                [{"timerDuration": "PT1H"}, {"timerDuration": "PT5M"}, {"timerCycle": "R2/PT20M"}]
            ),
            "ERROR": {"errorCode": name},
            "ESCALATION": {"escalationCode": name},
        }[event_type]
        return self.add_node("EVENT", eventType=event_type, config=config, **fields)

    def build_condition(self):
        """Needs a task before it."""
        rule = {"var": [self.rng.choice(self.variables[-3:]), False]}
        return rule if self.rng.random() < 0.7 else {"!": [rule]}

    def partition_size(self, size, count):
        owners = [self.rng.randrange(count) for _ in range(size)]
        return [owners.count(part) for part in range(count)]

    def add_sequence(self, last, size, enclosing, **first_edge):
        """A sequence of blocks. Its first edge gets the fields in ``first_edge``."""
        first = len(self.edges)
        blocks = [
            self.add_step,
            self.add_step,
            self.add_task_with_boundaries,
            self.add_task_with_boundaries,
            self.add_choice,
            self.add_fork,
            self.add_fork,
            self.add_race,
        ]
        blocks += [self.add_loop, self.add_retry, self.add_early_exit]
        if self.advanced:
            blocks += [self.add_action_choice] * 6
        if size == 0:
            last = self.add_step(last, 0, enclosing)
        while size > 0:
            inner = self.rng.randrange(size)
            block = self.rng.choice(blocks)
            size -= 1 if block == self.add_step else inner + 1
            last = block(last, inner, enclosing)
        self.edges[first].update(first_edge)
        return last

    def add_branches(self, split, join, edge_fields, size, enclosing):
        for fields, part_size in zip(edge_fields, self.partition_size(size, len(edge_fields)), strict=True):
            if part_size == 0 and self.rng.random() < 0.2:
                self.add_edge(split, join, **fields)
            else:
                self.add_edge(self.add_sequence(split, part_size, enclosing, **fields), join)
        return join

    def build_conditional_edges(self):
        fields = [{"condition": self.build_condition()} for _ in range(self.rng.randint(1, 2))]
        fields.insert(self.rng.randint(0, len(fields)), {"isDefault": True})
        return fields

    def add_step(self, last, size, enclosing):
        kind = self.rng.choice(["TASK"] * 6 + [*EVENTS, "throw"])
        if kind == "throw":
            return self.add_edge(last, self.add_event(self.rng.choice(["MESSAGE", "SIGNAL"]), throw=True))
        return self.add_edge(last, self.add_task() if kind == "TASK" else self.add_event(kind))

    def add_choice(self, last, size, enclosing):
        split = self.add_edge(self.add_edge(last, self.add_task()), self.add_gateway("XOR", "SPLIT"))
        return self.add_branches(
            split, self.add_gateway("XOR", "JOIN"), self.build_conditional_edges(), size, enclosing
        )

    def add_fork(self, last, size, enclosing):
        kind = self.rng.choice(["AND", "OR"])
        if kind == "OR":
            last = self.add_edge(last, self.add_task())
        split = self.add_edge(last, self.add_gateway(kind, "SPLIT"))
        join = self.nodes[split]["joinNodeID"] = self.add_gateway(kind, "JOIN", splitNodeID=split)
        edge_fields = self.build_conditional_edges() if kind == "OR" else [{}] * self.rng.choice([1, 2, 2, 2, 3])
        return self.add_branches(split, join, edge_fields, size, enclosing | {"fork"})

    def add_race(self, last, size, enclosing):
        split = self.add_edge(last, self.add_gateway("EVENT", "SPLIT"))
        ending = "named" if "loop" in enclosing else self.rng.choice(["named", "unnamed", "merge"])
        origin = {"originSplitNodeID": split} if ending == "named" else {}
        join = self.add_gateway("XOR" if ending == "merge" else "DISCRIMINATOR", "JOIN", **origin)
        for part_size in self.partition_size(size, self.rng.randint(2, 3)):
            if ending == "merge" or self.rng.random() < 0.5:
                first = self.add_edge(split, self.add_event(self.rng.choice(WAITING_EVENTS)))
            else:
                first = split
            self.add_edge(self.add_sequence(first, part_size, enclosing | {"fork"}), join)
        return join

    def add_loop_header(self, last):
        return self.add_edge(last, self.add_gateway("XOR", "JOIN") if self.rng.random() < 0.5 else self.add_task())

    def add_loop(self, last, size, enclosing):
        header = self.add_loop_header(last)
        body_size, escalation_size = self.partition_size(size, 2) if self.rng.random() < 0.5 else (size, None)
        deciding_task = self.add_edge(self.add_sequence(header, body_size, enclosing | {"loop"}), self.add_task())
        split = self.add_edge(deciding_task, self.add_gateway("XOR", "SPLIT"))
        self.add_edge(split, header, condition={"var": [self.variables[-1], False]})
        after = self.add_edge(split, self.add_gateway("XOR", "JOIN"), isDefault=True)
        if escalation_size is not None:
            self.nodes[split]["maxLoopIterations"] = self.rng.randint(1, 3)
            self.add_edge(self.add_sequence(split, escalation_size, enclosing, isLoopEscalation=True), after)
        return after

    def add_retry(self, last, size, enclosing):
        """A boundary event that loops back. Outside forks it may be non-interrupting, which adds tokens."""
        header = self.add_loop_header(last)
        activity = self.add_edge(header, self.add_task())
        after = self.add_edge(activity, self.add_gateway("XOR", "JOIN"))
        interrupts = "fork" in enclosing or self.rng.random() < 0.7
        boundary = self.add_event("MESSAGE", attachedToNodeID=activity, cancelActivity=interrupts)
        split = self.add_gateway("XOR", "SPLIT", maxLoopIterations=self.rng.randint(1, 2))
        self.add_edge(self.add_sequence(boundary, size, enclosing | {"loop"}), split)
        self.add_edge(split, header, isDefault=True)
        return self.add_edge(split, after, isLoopEscalation=True)

    def add_early_exit(self, last, size, enclosing):
        """A choice to end the instance early or, outside forks, just this token."""
        split = self.add_edge(self.add_edge(last, self.add_task()), self.add_gateway("XOR", "SPLIT"))
        rarely = {"and": [self.build_condition(), self.build_condition()]}
        self.add_end(self.add_sequence(split, size, enclosing, condition=rarely), may_be_plain="fork" not in enclosing)
        return self.add_edge(split, self.add_gateway("XOR", "JOIN"), isDefault=True)

    def add_end(self, last, may_be_plain):
        configs = [{"terminate": True}, {"errorCode": "GAVE_UP"}] + [{}] * (8 if may_be_plain else 0)
        self.add_edge(last, self.add_node("END", config=self.rng.choice(configs)))

    def add_task_with_boundaries(self, last, size, enclosing):
        activity = self.add_edge(last, self.add_task())
        return self.add_boundaries(
            activity, self.add_edge(activity, self.add_gateway("XOR", "JOIN")), EVENTS, size, enclosing
        )

    def add_boundaries(self, activity, after, event_types, size, enclosing):
        for part_size in self.partition_size(size, self.rng.randint(1, 2)):
            event_type = self.rng.choice(event_types)
            interrupts = event_type == "ERROR" or self.rng.random() < 0.5
            boundary = self.add_event(event_type, attachedToNodeID=activity, cancelActivity=interrupts)
            if interrupts:
                self.add_edge(self.add_sequence(boundary, part_size, enclosing), after)
            else:
                self.add_end(self.add_sequence(boundary, part_size, frozenset()), may_be_plain=True)
        return after

    def add_action_choice(self, last, size, enclosing):
        kind = self.rng.choice(["STATE", "WAIT", "SUBPROCESS", "SUBPROCESS"])
        config = {
            "STATE": {},
            "WAIT": {"timeout": "PT2H", "onResolve": "yes", "onTimeout": "no"},
            "SUBPROCESS": {
                "children": [{"definitionID": "child"} for _ in range(self.rng.randint(0, 3))],
                "join": self.rng.choice(["all", "any", "none", "settled", 2]),
                "resumeAction": "yes",
                "onUnmet": "no",
            },
        }[kind]
        if config.get("join") == "none":
            return self.add_edge(last, self.add_node(kind, config={"children": config["children"], "join": "none"}))
        if kind == "SUBPROCESS":
            config |= {"maxParallel": self.rng.choice([None, 1, 2]), "cancelRemaining": self.rng.random() < 0.5}
            config["resultVariable"] = f"results{len(self.nodes)}"
        node = self.add_edge(last, self.add_node(kind, config=config))
        branch_size, boundary_size = self.partition_size(size, 2)
        actions = [{"action": "yes"}, {"action": "no"}]
        after = self.add_branches(node, self.add_gateway("XOR", "JOIN"), actions, branch_size, enclosing)
        if self.rng.random() < 0.5:
            self.add_boundaries(
                node, after, EVENTS if kind == "SUBPROCESS" else WAITING_EVENTS, boundary_size, enclosing
            )
        return after


def mutate_workflow(rng: random.Random, definition: dict) -> dict:
    """A copy with one change. Nodes that the change cuts off are dropped, so that more mutants are valid."""
    mutant = copy.deepcopy(definition)
    mutations = [_rewire, _rewire, _add_edge, _add_choice, _add_choice, _remove_edge, _swap_destinations, _add_boundary]
    mutations += [_retarget_boundary, _toggle_interrupting, _swap_gateway_type, _change_end, _change_origin, _add_start]
    mutations += [_add_discriminator]
    while mutant == definition:
        rng.choice(mutations)(rng, mutant["nodes"], mutant["edges"])
    _drop_unreachable(mutant)
    return mutant


def _find_ids(nodes, **fields):
    return [key for key, node in nodes.items() if all(node.get(name) in values for name, values in fields.items())]


def _find_boundary_ids(nodes):
    return [key for key, node in nodes.items() if "attachedToNodeID" in node]


def _choose_destination(rng, nodes):
    entered = [key for key, node in nodes.items() if node["nodeType"] != "START" and "attachedToNodeID" not in node]
    return rng.choice(entered or list(nodes))


def _add_node(nodes, node):
    key = next(key for number in range(len(nodes) + 1) if (key := f"added{number}") not in nodes)
    nodes[key] = node
    return key


def _build_edge(source, destination, **fields):
    return {"sourceNodeID": source, "destinationNodeID": destination, **fields}


def _sample_one(rng, items):
    """One of the items, as a list that is empty if there is none."""
    return rng.sample(items, min(1, len(items)))


def _build_condition(rng, nodes):
    variables = [nodes[key]["config"]["resultVariable"] for key in _find_ids(nodes, nodeType=["TASK"])]
    return {"var": [rng.choice(variables or ["unset"]), False]}


def _insert(rng, nodes, edges, node, **onward_fields):
    key = _add_node(nodes, node)
    for edge in _sample_one(rng, edges):
        edges.append(_build_edge(key, edge["destinationNodeID"], **onward_fields))
        edge["destinationNodeID"] = key
    return key


def _rewire(rng, nodes, edges):
    for edge in _sample_one(rng, edges):
        edge["destinationNodeID"] = _choose_destination(rng, nodes)


def _swap_destinations(rng, nodes, edges):
    for one, other in zip(_sample_one(rng, edges), _sample_one(rng, edges), strict=True):
        one["destinationNodeID"], other["destinationNodeID"] = other["destinationNodeID"], one["destinationNodeID"]


def _add_edge(rng, nodes, edges):
    source = rng.choice(_find_ids(nodes, mode=["SPLIT"]) or list(nodes))
    fields = {"condition": _build_condition(rng, nodes)} if nodes[source].get("gatewayType") in ("XOR", "OR") else {}
    edges.append(_build_edge(source, _choose_destination(rng, nodes), **fields))


def _add_choice(rng, nodes, edges):
    split = _insert(rng, nodes, edges, {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}, isDefault=True)
    edges.append(_build_edge(split, _choose_destination(rng, nodes), condition=_build_condition(rng, nodes)))


def _add_discriminator(rng, nodes, edges):
    _insert(rng, nodes, edges, {"nodeType": "GATEWAY", "gatewayType": "DISCRIMINATOR", "mode": "JOIN"})


def _remove_edge(rng, nodes, edges):
    for edge in _sample_one(rng, edges):
        edges.remove(edge)


def _add_start(rng, nodes, edges):
    """Not MANUAL, so the first start stays the default."""
    start = {"nodeType": "START", "config": {"triggerType": "SIGNAL", "signalName": "another start"}}
    edges.append(_build_edge(_add_node(nodes, start), _choose_destination(rng, nodes)))


def _add_boundary(rng, nodes, edges):
    for activity in _sample_one(rng, _find_ids(nodes, nodeType=ACTIVITIES)):
        boundary = {"nodeType": "EVENT", "eventType": "MESSAGE", "config": {"messageName": f"added{len(nodes)}"}}
        boundary |= {"attachedToNodeID": activity, "cancelActivity": rng.random() < 0.5}
        edges.append(_build_edge(_add_node(nodes, boundary), _choose_destination(rng, nodes)))


def _retarget_boundary(rng, nodes, edges):
    for boundary in _sample_one(rng, _find_boundary_ids(nodes)):
        nodes[boundary]["attachedToNodeID"] = rng.choice(_find_ids(nodes, nodeType=ACTIVITIES))


def _toggle_interrupting(rng, nodes, edges):
    for boundary in _sample_one(rng, _find_boundary_ids(nodes)):
        nodes[boundary]["cancelActivity"] = not nodes[boundary].get("cancelActivity")


def _change_end(rng, nodes, edges):
    for end in _sample_one(rng, _find_ids(nodes, nodeType=["END"])):
        nodes[end]["config"] = rng.choice([{}, {"terminate": True}, {"errorCode": "GAVE_UP"}])


def _change_origin(rng, nodes, edges):
    for discriminator in _sample_one(rng, _find_ids(nodes, gatewayType=["DISCRIMINATOR"])):
        nodes[discriminator]["originSplitNodeID"] = rng.choice([None, *_find_ids(nodes, gatewayType=["EVENT"])])


def _swap_gateway_type(rng, nodes, edges):
    """Turn a split, and its own join or else any join, into a pair of another type."""
    for split in _sample_one(rng, _find_ids(nodes, mode=["SPLIT"])):
        own_joins = _find_ids(nodes, splitNodeID=[split]) + _find_ids(nodes, originSplitNodeID=[split])
        kind = rng.choice(["XOR", "AND", "OR", "EVENT"])
        nodes[split] = {"nodeType": "GATEWAY", "gatewayType": kind, "mode": "SPLIT"}
        for join in _sample_one(
            rng, own_joins or _find_ids(nodes, gatewayType=["XOR", "DISCRIMINATOR"], mode=["JOIN"])
        ):
            nodes[join] = {"nodeType": "GATEWAY", "gatewayType": kind, "mode": "JOIN"}
            if kind == "EVENT":
                nodes[join] |= {"gatewayType": "DISCRIMINATOR", "originSplitNodeID": split}
            elif kind != "XOR":
                nodes[split]["joinNodeID"], nodes[join]["splitNodeID"] = join, split
        for position, edge in enumerate([edge for edge in edges if edge["sourceNodeID"] == split]):
            for field in ("condition", "isDefault", "isLoopEscalation"):
                edge.pop(field, None)
            if kind in ("XOR", "OR"):
                edge.update({"condition": _build_condition(rng, nodes)} if position else {"isDefault": True})


def _drop_unreachable(definition):
    nodes, edges = definition["nodes"], definition["edges"]
    successors = {key: [] for key in nodes}
    for edge in edges:
        successors[edge["sourceNodeID"]].append(edge["destinationNodeID"])
    for boundary in _find_boundary_ids(nodes):
        successors[nodes[boundary]["attachedToNodeID"]].append(boundary)
    reached, pending = set(), _find_ids(nodes, nodeType=["START"])
    while pending:
        if (key := pending.pop()) not in reached:
            reached.add(key)
            pending += successors[key]
    definition["nodes"] = {key: node for key, node in nodes.items() if key in reached}
    definition["edges"] = [edge for edge in edges if edge["sourceNodeID"] in reached]
