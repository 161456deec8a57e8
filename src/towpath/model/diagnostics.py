"""Validation errors and warnings."""

from collections.abc import Iterator, Sequence
from enum import StrEnum, auto

from towpath._util.errors import TowpathError
from towpath.model.base import Record
from towpath.model.definition import WorkflowEdge
from towpath.model.nodes import WorkflowNode


class ValidationErrorCode(StrEnum):
    """The code of a validation error or warning. `docs/validation.md` explains each."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    # Phase 1: the document, its references and its configs.
    INVALID_DOCUMENT = auto()
    NO_START_NODE = auto()
    NO_END_NODE = auto()
    NODE_ID_KEY_MISMATCH = auto()
    DANGLING_EDGE_SOURCE = auto()
    DANGLING_EDGE_DESTINATION = auto()
    DUPLICATE_EDGE_ID = auto()
    CROSS_REFERENCE_NOT_FOUND = auto()
    CROSS_REFERENCE_WRONG_TYPE = auto()
    GATEWAY_PAIR_NOT_MUTUAL = auto()
    MISSING_REQUIRED_CONFIG_FIELD = auto()
    CONFLICTING_TIMER_FIELDS = auto()
    INVALID_TIMER = auto()
    INVALID_INPUT_SCHEMA = auto()

    # Phase 2: the edges of each node, and reachability from a START.
    WRONG_EDGE_COUNT = auto()
    INVALID_CONDITION = auto()
    UNKNOWN_ACTION = auto()
    UNREACHABLE_FROM_START = auto()

    # Phase 3: loops.
    LOOP_BACK_EDGE_NOT_FROM_XOR_SPLIT = auto()
    LOOP_CONTAINS_UNSUPPORTED_GATEWAY = auto()
    LOOP_HAS_MULTIPLE_ENTRIES = auto()
    LOOP_SPLIT_CLOSES_MULTIPLE_LOOPS = auto()
    LOOPS_PARTIALLY_OVERLAP = auto()
    LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION = auto()
    LOOP_MAX_ITERATIONS_WITHOUT_ESCALATION_EDGE = auto()
    LOOP_MAX_ITERATIONS_ON_NON_LOOP_SPLIT = auto()

    # Phases 4 and 5: reachability of an END, and default edges.
    CANNOT_REACH_END = auto()
    SPLIT_WITHOUT_DEFAULT_EDGE = auto()

    # Phase 6: forks and their joins.
    GATEWAY_SPLIT_BYPASSES_JOIN = auto()
    GATEWAY_JOIN_BYPASSED_BY_START = auto()
    GATEWAY_REGIONS_OVERLAP = auto()
    SIDE_PATH_ENTERS_JOIN = auto()
    RACE_WITHOUT_DISCRIMINATOR = auto()

    # Under the bpmn rules, instead of phase 6.
    OR_JOIN_NOT_PAIRED = auto()
    CAN_DEADLOCK = auto()
    TOO_MANY_STATES = auto()

    # With a declared input, after all other checks have passed.
    UNDEFINED_VARIABLE = auto()

    # Warnings, which do not make the definition invalid.
    EDGE_NEVER_TAKEN = auto()
    WATCHER_NEVER_FIRES = auto()
    SETTING_IGNORED = auto()
    MISSING_HANDLER = auto()


class ValidationError(Record, frozen=True, kw_only=True):
    """One validation error or warning, with the node and edge that it concerns, if any."""

    code: ValidationErrorCode
    message: str
    node_id: str | None = None
    edge_id: str | None = None


class InvalidDefinition(TowpathError, ValueError):
    """Raised for a definition that is unreadable or invalid. `errors` lists every `ValidationError`."""

    def __init__(self, errors: Sequence[ValidationError]) -> None:
        self.errors = list(errors)
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        super().__init__(f"{errors[0].code}: {errors[0].message}{more}")


type Diagnostics = Iterator[ValidationError]


def report_node(code: ValidationErrorCode, node: WorkflowNode, message: str) -> ValidationError:
    """Return an error whose text is the node's id followed by `message`."""
    return ValidationError(code=code, message=f"Node {node.id!r} {message}", node_id=node.id)


def report_edge(code: ValidationErrorCode, edge: WorkflowEdge, message: str) -> ValidationError:
    source = edge.source_node_id
    return ValidationError(
        code=code, message=f"Edge {edge.id!r} of node {source!r} {message}", node_id=source, edge_id=edge.id
    )
