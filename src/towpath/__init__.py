"""Towpath: a durable BPMN-style workflow engine.

Each public name is imported on first use, so that a command pays only for the parts it runs.
"""

from typing import TYPE_CHECKING

lazy from towpath._util.errors import (
    InvalidValue as InvalidValue,
    NotFound as NotFound,
    StoreError as StoreError,
    TowpathError as TowpathError,
)
lazy from towpath._util.json_documents import InvalidDocument as InvalidDocument
lazy from towpath._util.limits import Limits as Limits
lazy from towpath._util.time import Slot as Slot
lazy from towpath.app.app import App as App
lazy from towpath.app.inbox import InboxItem as InboxItem
lazy from towpath.app.jobs import LeasedJob as LeasedJob
lazy from towpath.app.outbox import AppOutbox as AppOutbox
lazy from towpath.app.run import (
    Run as Run,
    RunBlocked as RunBlocked,
    RunCancelled as RunCancelled,
    RunError as RunError,
    RunFailed as RunFailed,
)
lazy from towpath.blocks.activities import (
    Activity as Activity,
    action as action,
    child as child,
    children as children,
    custom as custom,
    human as human,
    on_event as on_event,
    subprocess as subprocess,
    task as task,
    wait as wait,
)
lazy from towpath.blocks.base import Block as Block, assign as assign, effect as effect, steps as steps
lazy from towpath.blocks.building import workflow as workflow
lazy from towpath.blocks.control_flow import (
    again as again,
    inclusive as inclusive,
    loop as loop,
    parallel as parallel,
    race as race,
    when as when,
)
lazy from towpath.blocks.errors import InvalidBlock as InvalidBlock
lazy from towpath.blocks.events import (
    broadcast as broadcast,
    end as end,
    error as error,
    escalate as escalate,
    escalation as escalation,
    fail as fail,
    message as message,
    report_error as report_error,
    send as send,
    signal as signal,
    start as start,
    timer as timer,
)
lazy from towpath.blocks.expressions import Expr as Expr, var as var
lazy from towpath.core.changes import EventNodeDepartureReason as EventNodeDepartureReason, OutboxEvent as OutboxEvent
lazy from towpath.core.faults import (
    EngineFault as EngineFault,
    EngineFaultType as EngineFaultType,
    Fault as Fault,
    FaultPolicy as FaultPolicy,
    Refused as Refused,
    StaleTrigger as StaleTrigger,
)
lazy from towpath.core.handlers import (
    InMemoryNodeHandlerRegistry as InMemoryNodeHandlerRegistry,
    NodeHandler as NodeHandler,
    NodeHandlerRegistry as NodeHandlerRegistry,
)
lazy from towpath.core.history import (
    ActivityLogEntry as ActivityLogEntry,
    ActivityLogEntryType as ActivityLogEntryType,
    TokenRecord as TokenRecord,
)
lazy from towpath.core.instance import WorkflowError as WorkflowError, WorkflowState as WorkflowState
lazy from towpath.core.plan import MissingCapability as MissingCapability, PlanNode as PlanNode
lazy from towpath.core.step import Step as Step
lazy from towpath.core.tokens import (
    NewTokenPerIterationStrategy as NewTokenPerIterationStrategy,
    ReuseTokenStrategy as ReuseTokenStrategy,
    Token as Token,
    TokenStrategy as TokenStrategy,
)
lazy from towpath.core.triggers import (
    AlreadyStarted as AlreadyStarted,
    TicketTrigger as TicketTrigger,
    TimerFired as TimerFired,
)
lazy from towpath.core.view import OpenIncident as OpenIncident, WorkflowInstance as WorkflowInstance
lazy from towpath.engine.notifications import (
    EngineBusEventType as EngineBusEventType,
    EngineBusInstanceTransitionedPayload as EngineBusInstanceTransitionedPayload,
    EngineBusTaskDispatchedPayload as EngineBusTaskDispatchedPayload,
    EngineErrorHandler as EngineErrorHandler,
    EngineNotifier as EngineNotifier,
)
lazy from towpath.expressions.jsonlogic import (
    ConditionEvaluator as ConditionEvaluator,
    EvaluationError as EvaluationError,
    InvalidRule as InvalidRule,
    JsonLogicEvaluator as JsonLogicEvaluator,
)
lazy from towpath.expressions.jsonlogic.formatting import humanize_json_logic as humanize_json_logic
lazy from towpath.expressions.translation import (
    Untranslatable as Untranslatable,
    translate_feel as translate_feel,
    translate_juel as translate_juel,
)
lazy from towpath.formats.bpmn.importer import import_bpmn as import_bpmn
lazy from towpath.formats.loading import (
    draw as draw,
    export_to_bpmn as export_to_bpmn,
    load_definition as load_definition,
    read_draft as read_draft,
    validate_workflow_definition as validate_workflow_definition,
)
lazy from towpath.formats.schema import definition_schema as definition_schema
lazy from towpath.formats.writing import (
    definition_digest as definition_digest,
    definition_to_dict as definition_to_dict,
    definition_to_json as definition_to_json,
    definition_to_yaml as definition_to_yaml,
)
lazy from towpath.inputs.errors import InvalidInput as InvalidInput
lazy from towpath.model.base import Configurable as Configurable, Described as Described
lazy from towpath.model.configs import (
    ChildSpec as ChildSpec,
    EndConfig as EndConfig,
    ErrorEventConfig as ErrorEventConfig,
    EscalationEventConfig as EscalationEventConfig,
    MessageEventConfig as MessageEventConfig,
    MultiInstance as MultiInstance,
    SignalEventConfig as SignalEventConfig,
    StartConfig as StartConfig,
    StateConfig as StateConfig,
    SubprocessConfig as SubprocessConfig,
    TaskConfig as TaskConfig,
    TimerEventConfig as TimerEventConfig,
    TriggerType as TriggerType,
    VariableMapping as VariableMapping,
    WaitConfig as WaitConfig,
)
lazy from towpath.model.definition import (
    WorkflowDefinition as WorkflowDefinition,
    WorkflowDefinitionDerivedData as WorkflowDefinitionDerivedData,
    WorkflowDefinitionDraft as WorkflowDefinitionDraft,
    WorkflowEdge as WorkflowEdge,
)
lazy from towpath.model.diagnostics import (
    InvalidDefinition as InvalidDefinition,
    ValidationError as ValidationError,
    ValidationErrorCode as ValidationErrorCode,
)
lazy from towpath.model.nodes import (
    CustomNode as CustomNode,
    EndNode as EndNode,
    ErrorEventNode as ErrorEventNode,
    EscalationEventNode as EscalationEventNode,
    EventNode as EventNode,
    EventType as EventType,
    GatewayANDJoinNode as GatewayANDJoinNode,
    GatewayANDSplitNode as GatewayANDSplitNode,
    GatewayDiscriminatorNode as GatewayDiscriminatorNode,
    GatewayEventSplitNode as GatewayEventSplitNode,
    GatewayMode as GatewayMode,
    GatewayNode as GatewayNode,
    GatewayORJoinNode as GatewayORJoinNode,
    GatewayORSplitNode as GatewayORSplitNode,
    GatewayType as GatewayType,
    GatewayXORJoinNode as GatewayXORJoinNode,
    GatewayXORSplitNode as GatewayXORSplitNode,
    MessageEventNode as MessageEventNode,
    NodeType as NodeType,
    ScopeNode as ScopeNode,
    SetEffect as SetEffect,
    SignalEventNode as SignalEventNode,
    StartNode as StartNode,
    StateNode as StateNode,
    SubprocessNode as SubprocessNode,
    TaskNode as TaskNode,
    TimerEventNode as TimerEventNode,
    WaitNode as WaitNode,
    WorkflowNode as WorkflowNode,
)
lazy from towpath.nodes.activities.subprocess import resume_action_for as resume_action_for
lazy from towpath.nodes.activities.user_task import ActionRefused as ActionRefused, VariablesChanged as VariablesChanged
lazy from towpath.nodes.registration import (
    register_advanced_handlers as register_advanced_handlers,
    register_generic_handlers as register_generic_handlers,
    subprocess_node_handler as subprocess_node_handler,
    wait_node_handler as wait_node_handler,
)
lazy from towpath.ports.adapters.distributed_locks import (
    PostgresLockAdapter as PostgresLockAdapter,
    RedisLockAdapter as RedisLockAdapter,
)
lazy from towpath.ports.adapters.locks import (
    DistributedInstanceLock as DistributedInstanceLock,
    InProcessInstanceLock as InProcessInstanceLock,
    LockRenewalError as LockRenewalError,
)
lazy from towpath.ports.adapters.memory import (
    InMemActivityLogStorage as InMemActivityLogStorage,
    InMemStateStorage as InMemStateStorage,
    InMemWorkflowRegistry as InMemWorkflowRegistry,
    TappingActivityLogStorage as TappingActivityLogStorage,
)
lazy from towpath.ports.adapters.notifiers import (
    BlinkerEventBus as BlinkerEventBus,
    InMemEventBus as InMemEventBus,
    LoggingEngineErrorHandler as LoggingEngineErrorHandler,
    LoggingEngineNotifier as LoggingEngineNotifier,
    LoggingEventNodeLifecycleHook as LoggingEventNodeLifecycleHook,
    combine_engine_notifiers as combine_engine_notifiers,
    create_event_bus_engine_notifier as create_event_bus_engine_notifier,
)
lazy from towpath.ports.adapters.retry import (
    ExponentialBackoffRetryPolicy as ExponentialBackoffRetryPolicy,
    ExponentialBackoffRetryPolicyOptions as ExponentialBackoffRetryPolicyOptions,
    FixedDelayRetryPolicy as FixedDelayRetryPolicy,
    FixedDelayRetryPolicyOptions as FixedDelayRetryPolicyOptions,
)
lazy from towpath.ports.adapters.timers import (
    ArmedTimerKind as ArmedTimerKind,
    ArmedTimerRecord as ArmedTimerRecord,
    InProcessTimerScheduler as InProcessTimerScheduler,
    TimerScheduler as TimerScheduler,
    TimerSchedulerEventNodeLifecycleHook as TimerSchedulerEventNodeLifecycleHook,
    TimerSchedulerRuntime as TimerSchedulerRuntime,
    TimerSchedulerSnapshot as TimerSchedulerSnapshot,
    rearm_timers_from_storage as rearm_timers_from_storage,
)
lazy from towpath.ports.builder import WorkflowEngineBuilder as WorkflowEngineBuilder
lazy from towpath.ports.definitions import DefinitionReplaced as DefinitionReplaced
lazy from towpath.ports.protocols import (
    ActivityLogStorage as ActivityLogStorage,
    DistributedLockAdapter as DistributedLockAdapter,
    DistributedLockHandle as DistributedLockHandle,
    EventBus as EventBus,
    EventNodeEnteredContext as EventNodeEnteredContext,
    EventNodeLeftContext as EventNodeLeftContext,
    EventNodeLifecycleHook as EventNodeLifecycleHook,
    InstanceIDPage as InstanceIDPage,
    InstanceLock as InstanceLock,
    Outbox as Outbox,
    RetryPolicy as RetryPolicy,
    StateStorage as StateStorage,
    TaskDispatcher as TaskDispatcher,
    VersionConflictError as VersionConflictError,
    WorkflowDefinitionRegistry as WorkflowDefinitionRegistry,
)
lazy from towpath.ports.workflow_engine import (
    BasicWorkflowEngine as BasicWorkflowEngine,
    WorkflowEngine as WorkflowEngine,
)
lazy from towpath.server.access import Identity as Identity
lazy from towpath.server.asgi import Server as Server, create_server as create_server
lazy from towpath.services.jobs.handlers import Job as Job, Retry as Retry, TaskError as TaskError
lazy from towpath.services.jobs.queue import LeaseLost as LeaseLost
lazy from towpath.services.messaging.router import (
    AmbiguousMessage as AmbiguousMessage,
    SendOutcome as SendOutcome,
    Sent as Sent,
    Undeliverable as Undeliverable,
)
lazy from towpath.services.outbox.signing import InvalidSignature as InvalidSignature, OutboxSigner as OutboxSigner
lazy from towpath.services.retention import PruneReport as PruneReport, Retention as Retention
lazy from towpath.storage.definitions import Deployment as Deployment
lazy from towpath.storage.instances import Pruned as Pruned
lazy from towpath.storage.listings import (
    InstanceSummary as InstanceSummary,
    JobStatus as JobStatus,
    KeptMessage as KeptMessage,
    Page as Page,
    UnclaimedJobs as UnclaimedJobs,
)
lazy from towpath.storage.message_ids import (
    DuplicateMessage as DuplicateMessage,
    MessageIdConflict as MessageIdConflict,
)
lazy from towpath.storage.outbox import ReceiverStatus as ReceiverStatus, UndeliveredEvent as UndeliveredEvent
lazy from towpath.storage.overview import (
    DefinitionOverview as DefinitionOverview,
    IncidentGroup as IncidentGroup,
    Lags as Lags,
    VersionOverview as VersionOverview,
)
lazy from towpath.storage.search.filters import InstanceFilter as InstanceFilter
lazy from towpath.validation import ValidationResult as ValidationResult

if not TYPE_CHECKING:
    # A type checker cannot evaluate this, and it takes the imports above as the public names.
    __all__ = [name for name in dir() if not name.startswith("_") and name != "TYPE_CHECKING"]
