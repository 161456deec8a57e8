"""The `config` of each type of node.

Required fields have defaults here, so that a draft can omit them and the validator can report each omission.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal

from towpath.model.base import Count, Expression, Identifier, Name, PositiveCount, Record, describe


class TriggerType(StrEnum):
    """The kind of event that a START waits for. ERROR and ESCALATION start only event subprocesses."""

    MANUAL = "MANUAL"
    MESSAGE = "MESSAGE"
    SIGNAL = "SIGNAL"
    TIMER = "TIMER"
    ERROR = "ERROR"
    ESCALATION = "ESCALATION"


class StartConfig(Record, frozen=True, kw_only=True):
    """The settings of a START."""

    trigger_type: Annotated[TriggerType, describe("The kind of event that starts here.")] = TriggerType.MANUAL
    message_name: Annotated[Name | None, describe("The name of the starting message.")] = None
    signal_name: Annotated[Name | None, describe("The name of the starting signal.")] = None
    timer_date: Annotated[str | Expression | None, describe("An ISO 8601 date and time.")] = None
    timer_cycle: Annotated[str | None, describe("`R/PT1H`, `R3/PT1H` or a cron expression.")] = None
    time_zone: Annotated[str | None, describe("An IANA time zone. Default: UTC.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the trigger's payload.")] = None
    interrupting: Annotated[bool, describe("Whether an event subprocess cancels its enclosing scope.")] = True
    correlation_key: Annotated[str | None, describe("The variable path of an event subprocess's key.")] = None
    timer_duration: Annotated[str | Expression | None, describe("An event subprocess's delay.")] = None
    error_code: Annotated[Name | None, describe("The error that an event subprocess catches, or `*`.")] = None
    escalation_code: Annotated[Name | None, describe("The escalation that an event subprocess catches.")] = None


class EndConfig(Record, frozen=True, kw_only=True):
    """The settings of an END."""

    terminate: Annotated[bool, describe("Cancels all other tokens and ends the instance as SUCCEEDED.")] = False
    error_code: Annotated[Identifier | None, describe("Ends the instance as FAILED with this code.")] = None
    error_message: Annotated[str | None, describe("The message that accompanies `errorCode`.")] = None


class TaskConfig(Record, frozen=True, kw_only=True):
    """The settings of a TASK."""

    task_type: Annotated[Name, describe("Required. Selects the task handler.")] = ""
    payload_variables: Annotated[tuple[str, ...] | None, describe("The variables passed to the handler.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the handler's result.")] = None


class MessageEventConfig(Record, frozen=True, kw_only=True):
    """The settings of a MESSAGE event."""

    message_name: Annotated[Name, describe("Required. The name of the message.")] = ""
    correlation_key: Annotated[str | None, describe("The path of the variable that holds the key.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the payload.")] = None
    payload_variables: Annotated[tuple[str, ...] | None, describe("The variables to send when throwing.")] = None


class SignalEventConfig(Record, frozen=True, kw_only=True):
    """The settings of a SIGNAL event."""

    signal_name: Annotated[Name, describe("Required. The name of the signal.")] = ""
    result_variable: Annotated[str | None, describe("The variable that receives the payload.")] = None
    payload_variables: Annotated[tuple[str, ...] | None, describe("The variables to send when throwing.")] = None


class TimerEventConfig(Record, frozen=True, kw_only=True):
    """The settings of a TIMER event, which needs exactly one of a date, a duration and a cycle."""

    timer_date: Annotated[str | Expression | None, describe("An ISO 8601 date and time, or JSONLogic.")] = None
    timer_duration: Annotated[str | Expression | None, describe("An ISO 8601 duration, or JSONLogic.")] = None
    timer_cycle: Annotated[str | None, describe("`R/PT1H`, `R3/PT1H` or a cron expression.")] = None
    time_zone: Annotated[str | None, describe("An IANA time zone. Default: UTC.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the time of firing.")] = None


class ErrorEventConfig(Record, frozen=True, kw_only=True):
    """The settings of an ERROR event."""

    error_code: Annotated[Name, describe("Required. On a boundary event, `*` catches all other codes.")] = ""
    error_message: Annotated[str | None, describe("The message that accompanies the code.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the caught error.")] = None


class EscalationEventConfig(Record, frozen=True, kw_only=True):
    """The settings of an ESCALATION event."""

    escalation_code: Annotated[Name, describe("Required. The code to catch or throw.")] = ""
    escalation_message: Annotated[str | None, describe("The message that accompanies the code.")] = None


class StateConfig(Record, frozen=True, kw_only=True):
    """The settings of a STATE, which is a user task."""

    assignee: Annotated[str | Expression | None, describe("The user who may act, or JSONLogic.")] = None
    candidate_groups: Annotated[tuple[str, ...] | Expression | None, describe("The groups that may act.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the action's data.")] = None


class WaitConfig(Record, frozen=True, kw_only=True):
    """The settings of a WAIT."""

    timeout: Annotated[str | Expression | None, describe("An ISO 8601 duration, or JSONLogic.")] = None
    on_resolve: Annotated[Name | None, describe("The callback's action. Default: the first edge.")] = None
    on_timeout: Annotated[Name | None, describe("The action taken on the timeout.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the callback's payload.")] = None


class ChildSpec(Record, frozen=True, kw_only=True):
    """A child instance that a SUBPROCESS starts."""

    definition_id: Annotated[Name, describe("The definition to start.")]
    start_node_id: Annotated[Identifier | None, describe("The START to use, if there are several.")] = None
    form_map: Annotated[dict[str, str] | None, describe("Maps child variables to parent variable paths.")] = None
    inherit: Annotated[bool, describe("Copies all variables of the parent. `formMap` takes precedence.")] = False
    inherit_business_key: Annotated[bool, describe("Correlates messages by the parent's business key or ID.")] = False
    auto_submit: Annotated[bool, describe("If false, the child stays in the DRAFT state.")] = True
    for_each: Annotated[str | None, describe("A list variable. One child starts for each item.")] = None
    item_variable: Annotated[str, describe("The child's variable that receives the item.")] = "item"
    output: Annotated[str | None, describe("The child's result variable. Default: its whole context.")] = None
    require_output: Annotated[bool, describe("An absent `output` is a fault in the child, instead of null.")] = False
    labels: Annotated[dict[str, Any] | None, describe("More labels: constants, or JSONLogic on the parent.")] = None


class SubprocessConfig(Record, frozen=True, kw_only=True):
    """The settings of a SUBPROCESS."""

    children: Annotated[tuple[ChildSpec, ...], describe("The instances to start.")] = ()
    join: Annotated[
        Literal["all", "any", "none", "settled"] | PositiveCount,
        describe("Which children to wait for, or the required number of successes."),
    ] = "all"
    resume_action: Annotated[Name | None, describe("The action on success. Default: the first edge.")] = None
    on_unmet: Annotated[Name | None, describe("The action taken when the join can no longer be met.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the list of results.")] = None
    max_parallel: Annotated[PositiveCount | None, describe("The limit on concurrent children.")] = None
    cancel_remaining: Annotated[bool, describe("Cancels the unfinished children when the join is met.")] = False


class VariableMapping(Record, frozen=True, kw_only=True):
    """The input and output mappings of a node. Each maps variable names to JSONLogic."""

    inputs: Annotated[dict[str, Any] | None, describe("Local variables, from JSONLogic run on entry.")] = None
    outputs: Annotated[dict[str, Any] | None, describe("Variables to set, from JSONLogic run on exit.")] = None
    isolated: Annotated[bool, describe("Writes only `outputs`, and discards the result itself.")] = False
    from_result: Annotated[dict[str, Any] | None, describe("Variables computed from the result alone.")] = None


class MultiInstance(Record, frozen=True, kw_only=True):
    """The settings of a multi-instance activity."""

    for_each: Annotated[Expression | None, describe("JSONLogic for the list to iterate over.")] = None
    count: Annotated[Count | Expression | None, describe("The number of iterations, or JSONLogic.")] = None
    item_variable: Annotated[str | None, describe("The local variable for the iteration's item.")] = None
    index_variable: Annotated[str | None, describe("The local variable for the zero-based index.")] = None
    sequential: Annotated[bool, describe("Runs one iteration at a time.")] = False
    until: Annotated[Any, describe("JSONLogic run after each iteration. True cancels the remaining ones.")] = None
    output: Annotated[Any, describe("JSONLogic run after each iteration, for an item of `resultVariable`.")] = None
    result_variable: Annotated[str | None, describe("The variable that receives the list of outputs.")] = None
    shared_variables: Annotated[bool, describe("Lets concurrent iterations read each other's writes.")] = False

    @property
    def isolates_writes(self) -> bool:
        """Whether each iteration reads its own writes, regardless of what concurrent iterations write."""
        return not (self.sequential or self.shared_variables)

    @property
    def output_variable(self) -> str | None:
        """The variable that `output` reads. It is local to each iteration, so that others cannot overwrite it."""
        return self.output_path and self.output_path.partition(".")[0]

    @property
    def output_path(self) -> str | None:
        """The dotted path that `output` reads, or None if `output` is not a variable reference."""
        rule = self.output.get("require", self.output) if isinstance(self.output, dict) else None
        path = rule.get("var") if isinstance(rule, dict) else None
        path = path[0] if path and isinstance(path, list) else path
        return path if path and isinstance(path, str) else None

    @property
    def distinguishes_absent_output(self) -> bool:
        """Whether `output` requires `output_variable` or has a default for it, so it must not start as null."""
        if not self.output_path:
            return False
        arguments = self.output.get("var")
        return arguments is None or (isinstance(arguments, list) and arguments[1:] not in ([], [None]))

    @property
    def copies_output_variable(self) -> bool:
        """Whether `output_variable` starts as a copy of the enclosing scope's value instead of as null."""
        reads_member = self.output_path != self.output_variable
        return self.distinguishes_absent_output or (reads_member and not self.shared_variables)
