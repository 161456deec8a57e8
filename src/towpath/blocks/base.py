"""The base classes of blocks, sequences and effects, and the builder to which blocks add their nodes and edges."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, Unpack, dataclass_transform

from towpath._util.errors import InvalidValue
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath.blocks.arguments import (
    Fields,
    Labels,
    build_fields,
    build_id_stem,
    build_rules,
    check_labels,
    get_registered_name,
)
from towpath.blocks.errors import InvalidBlock, build_block_error, build_type_error, format_origin, locate_errors
from towpath.model.diagnostics import ValidationErrorCode as Code
from towpath.validation import NodeRules

type Steps = Block | Sequence[Steps]
"""A block, or a list of blocks that run in sequence."""
type Path = tuple[Block, ...]
type Edge = dict[str, Any]
"""An open edge, which has a source but no destination yet."""
type EnclosureKind = Literal["loop", "branch", "non-interrupting branch", "subprocess"]

MAX_DEPTH = 100


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False, field_specifiers=(field,))
class _FrozenDataclass:
    """Makes each subclass a frozen, keyword-only dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)


class Block(_FrozenDataclass, ABC):
    """An immutable part of a workflow. Each method returns a new block, and a block may be used many times."""

    origin: str
    """The call and source line that created the block, for error messages."""
    _stem: str = ""
    _labels: Fields = field(default_factory=dict)
    _effects: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.origin}>"

    @locate_errors
    def then(self, *following: Steps) -> Block:
        """Return a block that runs this block and then the `following` steps."""
        return _Sequence(origin=self.origin, _path=flatten_steps((self, *following)))

    def _build_error(self, text: str, code: Code = Code.INVALID_DOCUMENT) -> InvalidBlock:
        return build_block_error(self.origin, text, code)

    @property
    def _anchor(self) -> str:
        """The name from which a fork or loop that begins with this block derives its id."""
        return str(self._labels.get("id", self._stem))

    @abstractmethod
    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        """Add the block's nodes after `edge`. Return the open outgoing edge, or None if no path continues."""


class NodeBlock(Block):
    """A block that has its own node, and so accepts labels and effects."""

    @locate_errors
    def labelled(self, **labels: Unpack[Labels]) -> Self:
        """Return a copy with another `id`, `name`, `description` or `metadata`."""
        return replace(self, _labels=self._labels | check_labels(labels))

    @locate_errors
    def on_entry(self, *effects: NodeBlock) -> Self:
        """Return a copy that runs `effects`, which are `assign` and `effect` blocks, when a token enters its node."""
        for value in effects:
            if not isinstance(value, EffectBlock):
                raise build_type_error("each argument", "assign(...) or effect(...)", value)
        return replace(self, _effects=self._effects + tuple(item for value in effects for item in value._effects))


class EffectBlock(NodeBlock):
    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge:
        # An XOR join with one incoming edge does nothing but run its effects.
        return graph.open_edge(graph.add_node(self, build_gateway("XOR", "JOIN"), edge))


class _Sequence(Block):
    _path: Path

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        return graph.add_blocks(self._path, edge)


@locate_errors
def steps(*blocks: Steps) -> Block:
    """Return one block that runs `blocks` in sequence, as a list of blocks does."""
    return _Sequence(origin=format_origin("steps"), _path=flatten_steps(blocks))


def flatten_steps(value: Steps, depth: int = 0) -> Path:
    """Flatten nested sequences, so that a long chain of `then` calls does not count as nesting."""
    if isinstance(value, Block):
        return value._path if isinstance(value, _Sequence) else (value,)
    if not isinstance(value, list | tuple):
        hint = " such as task(...)" if callable(value) or isinstance(value, str) else ", or a list of blocks"
        raise build_type_error("a step", f"a block{hint}", value)
    if depth > MAX_DEPTH:
        raise InvalidValue(f"lists of steps may be nested {MAX_DEPTH} deep")
    path: list[Block] = []
    for item in value:
        path += flatten_steps(item, depth + 1)
        if len(path) > DEFAULT_LIMITS.definition_nodes:
            raise InvalidValue(f"a sequence may have {DEFAULT_LIMITS.definition_nodes:,} steps")
    return tuple(path)


def build_identity(call: str, subject: str | None, labels: Labels, *stem: str) -> dict[str, Any]:
    """Return the fields common to all blocks. The id derives from `stem`, or by default from `subject`."""
    return {
        "origin": format_origin(call, labels.get("id") if subject is None else subject),
        "_stem": build_id_stem(*stem or (subject or call,)),
        "_labels": check_labels(labels),
    }


@locate_errors
def assign(values: Mapping[str, object] | None = None, /, **variables: object) -> EffectBlock:
    """Set variables to constants or expressions, all of which read the context as it was before this block.

    Args:
        values: The values by variable name, for names that are not valid keywords, such as dotted paths.
        **variables: The values by variable name.
    """
    rules = (build_rules(values, "the first argument") or {}) | (build_rules(variables, "the arguments") or {})
    if not rules:
        raise InvalidValue("it sets no variable")
    identity = build_identity("assign", ", ".join(rules), {}, "set", *sorted(rules))
    return EffectBlock(**identity, _effects=({"set": rules},))


@locate_errors
def effect(function: str | Callable[..., Any], /, **labels: Unpack[Labels]) -> EffectBlock:
    """Run an effect that is registered with `app.effect`. `function` is the function or its registered name."""
    name = get_registered_name(function, "effect_name", "the effect's name")
    return EffectBlock(**build_identity("effect", name, labels), _effects=(name,))


def build_gateway(gateway_type: str, mode: str, **fields: object) -> Fields:
    return {"nodeType": "GATEWAY", "gatewayType": gateway_type, "mode": mode, **fields}


@dataclass
class Enclosure:
    """A construct that surrounds the block being added."""

    kind: EnclosureKind
    block: Block
    node_id: str
    back_edges: list[Edge] = field(default_factory=list)
    """For a loop, the open edges of the paths that start another iteration."""


class GraphBuilder:
    """Collects the nodes and edges of a definition in file form, and records which block added each node."""

    def __init__(self, limits: Limits, *, bpmn: bool = False, reserved: Set[str] = frozenset()) -> None:
        self.bpmn = bpmn
        self.nodes: dict[str, Fields] = {}
        self.edges: list[Edge] = []
        self.owners: dict[str, Block] = {}
        self.node_types: dict[str, NodeRules | None] = {}
        self.enclosures: list[Enclosure] = []
        self.scope: str | None = None
        self.explicit_ids: dict[str, Block] = {}
        self.derived_ids: set[str] = set()
        self.ends: dict[tuple[str | None, str], str] = {}
        """The ids of END nodes by scope and content, so that equal ends share one node."""
        self.last_terminating_ends: dict[str | None, str] = {}
        """For each scope, the id of the last added END that cancels all other paths."""
        self.final_scopes: set[str | None] = {None}
        """The scopes whose end is the end of the workflow: the top level and its interrupting event subprocesses."""
        self._limits, self._reserved = limits, reserved
        self._stem_counts: Counter[str] = Counter()
        self._depth = 0

    def add_blocks(self, blocks: Iterable[Block], edge: Edge | None, after: Block | None = None) -> Edge | None:
        """Add `blocks` in sequence after `edge`, which leaves the block `after`. Return the open outgoing edge."""
        for block in blocks:
            if edge is None:
                assert after
                text = f"can never run, because no path continues after {after.origin}. Remove or move it."
                raise block._build_error(text, Code.UNREACHABLE_FROM_START)
            with self.nest(block):
                edge, after = block._emit(self, edge), block
        return edge

    @contextmanager
    def nest(self, block: Block) -> Iterator[None]:
        """Count one level of nesting while `block` is added."""
        if self._depth > MAX_DEPTH:
            raise block._build_error(f"is nested in more than {MAX_DEPTH} blocks, which is the limit.")
        self._depth += 1
        yield
        self._depth -= 1

    def add_node(self, block: Block, node: Fields, *incoming: Edge, stem: str | None = None) -> str:
        """Add the main node of `block`, which carries its labels and effects, and return the node's id."""
        node = {**node, **block._labels, **({"effects": list(block._effects)} if block._effects else {})}
        if (explicit_id := node.pop("id", None)) is None:
            return self.add_auxiliary_node(block, stem or block._stem, node, *incoming)
        if explicit_id in self.explicit_ids:
            text = f"has the id {explicit_id!r}, as has {self.explicit_ids[explicit_id].origin}. Make ids unique."
            raise block._build_error(text)
        self.explicit_ids[explicit_id] = block
        return self._insert_node(block, explicit_id, node, incoming)

    def add_auxiliary_node(self, block: Block, stem: str, node: Fields, *incoming: Edge) -> str:
        node_id = stem
        while node_id in self.nodes or node_id in self._reserved:
            self._stem_counts[stem] += 1
            node_id = f"{stem}:{self._stem_counts[stem] + 1}"
        self.derived_ids.add(node_id)
        return self._insert_node(block, node_id, node, incoming)

    def _insert_node(self, block: Block, node_id: str, node: Fields, incoming: Iterable[Edge]) -> str:
        if len(self.nodes) >= (limit := self._limits.definition_nodes):
            raise block._build_error(f"takes the workflow past {limit:,} nodes (Limits.definition_nodes).")
        self.nodes[node_id] = {**node, "parentNodeID": self.scope} if self.scope else node
        self.owners[node_id] = block
        for edge in incoming:
            self.connect(edge, node_id)
        return node_id

    def open_edge(self, node_id: str, **settings: object) -> Edge:
        """Append an edge without a destination. Its index is fixed now, because a split evaluates edges in order."""
        edge = {"sourceNodeID": node_id} | {key: value for key, value in settings.items() if value is not None}
        self.edges.append(edge)
        return edge

    @staticmethod
    def connect(edge: Edge, node_id: str) -> None:
        edge["destinationNodeID"] = node_id

    def merge(self, block: Block, node_id: str, paths: Iterable[Edge | None]) -> Edge | None:
        """Merge the open `paths` into one edge, because under the bpmn rules a parallel join counts its edges."""
        open_edges = [edge for edge in paths if edge]
        if len(open_edges) < 2:
            return open_edges[0] if open_edges else None
        merge_id = self.add_auxiliary_node(block, f"{node_id}:merge", build_gateway("XOR", "JOIN"), *open_edges)
        return self.open_edge(merge_id)

    def add_end(self, block: Block, stem: str, edge: Edge | None) -> None:
        if edge:
            self.add_auxiliary_node(block, stem, {"nodeType": "END"}, edge)

    def build_result_mapping(self, config: Fields) -> Fields:
        """Return a mapping that discards a result without a variable, which the bpmn rules would otherwise merge."""
        result_variable = config.get("resultVariable") or config.get("result_variable")
        return build_fields(mapping={"isolated": True} if self.bpmn and not result_variable else None)

    @contextmanager
    def enclose(self, kind: EnclosureKind, block: Block, node_id: str) -> Iterator[Enclosure]:
        outer = self.scope
        self.scope = node_id if kind == "subprocess" else outer
        self.enclosures.append(enclosure := Enclosure(kind, block, node_id))
        yield enclosure
        self.enclosures.pop()
        self.scope = outer
