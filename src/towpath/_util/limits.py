"""The limits on the size of input and on the work of one instance."""

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    """Upper bounds. Input that exceeds one is rejected, and an instance that exceeds one gets a fault.

    Attributes:
        definition_bytes: The size of a definition file.
        definition_nodes: The number of nodes in a definition.
        value_bytes: The size of a context, result or payload, as JSON.
        nesting: The depth of a value or rule.
        moves_without_trigger: The number of nodes that tokens may enter without an external trigger.
        children: The number of children of one SUBPROCESS node, or of iterations of one multi-instance node.
        child_depth: The depth of an instance tree.
        local_bytes: The size of an instance's local variables, payloads and uncollected outputs together.
        tokens: The number of tokens or variable scopes in one instance above which no iteration starts.
        explored_states: The number of states that the deadlock search visits under the `bpmn` rules.
    """

    definition_bytes: int = 20_000_000
    definition_nodes: int = 50_000
    value_bytes: int = 8_000_000
    nesting: int = 100
    moves_without_trigger: int = 100_000
    children: int = 100_000
    child_depth: int = 100
    local_bytes: int = 64_000_000
    tokens: int = 500_000
    explored_states: int = 20_000


DEFAULT_LIMITS = Limits()
