"""A workflow definition, before and after validation."""

import pkgutil
from typing import Annotated, Any, Literal

from towpath.model.base import Described, Identifier, Name, Record, describe
from towpath.model.nodes import WorkflowNode

MessageCorrelation = Literal["native", "camunda7", "camunda8"]


class WorkflowEdge(Described, frozen=True, kw_only=True):
    """A sequence flow from one node to another."""

    id: Annotated[str, describe("Default: `source->destination`, with `#2`, `#3` on repeats.")]
    source_node_id: Annotated[Name, describe("The id of the node that the edge leaves.")]
    destination_node_id: Annotated[Name, describe("The id of the node that the edge enters.")]
    condition: Annotated[Any, describe("JSONLogic that must be true for the edge to be taken.")] = None
    is_default: Annotated[bool, describe("Taken from an XOR or OR split if no condition is true.")] = False
    is_loop_escalation: Annotated[bool, describe("Replaces the back edge after `maxLoopIterations`.")] = False
    action: Annotated[Name | None, describe("The name by which a STATE, WAIT or SUBPROCESS selects it.")] = None


class ModelSchema(dict[str, Any]):
    """An `input_schema` that was generated from a Python class. Only the schema is stored, compared and digested."""

    def __init__(self, schema: dict[str, Any], model: Any) -> None:
        super().__init__(schema)
        self.model = model


class WorkflowDefinitionDraft(Described, frozen=True, kw_only=True):
    """A definition whose fields have the right types, but whose graph has not been validated."""

    id: Annotated[Identifier, describe("The name under which the definition is deployed and started.")]
    nodes: Annotated[dict[str, WorkflowNode], describe("The nodes by id. Boundary events subscribe in this order.")]
    edges: Annotated[tuple[WorkflowEdge, ...], describe("The edges. A split evaluates them in this order.")]
    rules: Annotated[Literal["wflib", "bpmn"], describe("`bpmn` allows BPMN's graphs and semantics.")] = "wflib"
    message_correlation: Annotated[MessageCorrelation, describe("Selects the correlation rules.")] = "native"
    input_schema: Annotated[dict[str, Any] | None, describe("The JSON Schema of the start variables.")] = None
    labels: Annotated[dict[str, Any] | None, describe("Labels of each instance: constants, or JSONLogic.")] = None

    def _repr_svg_(self) -> str:
        """Return the diagram that Jupyter displays."""
        # The renderer depends on the model, so the model looks it up by its public name instead of importing it.
        svg: str = pkgutil.resolve_name("towpath:draw")(self)
        return svg


class WorkflowDefinitionDerivedData(Record, frozen=True, kw_only=True):
    """The results of the validator's graph analysis, stored so that the core need not repeat it."""

    loop_back_edge_ids_by_split_node_id: dict[str, str]
    origin_split_node_ids_by_discriminator_node_id: dict[str, str] = {}  # noqa: RUF012 - msgspec copies it
    """The EVENT split of each discriminator that has one, whether declared or inferred."""
    or_join_node_ids_by_split_node_id: dict[str, str] = {}  # noqa: RUF012
    """Set only under the `bpmn` rules, where a split and its join need not reference each other."""
    has_explicit_null_defaults: bool = False
    """Set under the `bpmn` rules. It is false in 0.1.0's FEEL translations, which read an absent variable as null."""


class WorkflowDefinition(WorkflowDefinitionDraft, frozen=True, kw_only=True):
    """A definition that passed validation."""

    derived: WorkflowDefinitionDerivedData
