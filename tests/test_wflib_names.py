"""Every name in wflib's manual, as docs/wflib.md spells it in Python."""

import inspect

import pytest

import towpath as tp

BUS = "emit on on_any wait_for"
SCHEDULER = "schedule cancel cancel_all"

# Each name, with the fields, methods, members or parameters that wflib gives it.
NAMES = {
    "WorkflowDefinitionDraft": "id nodes edges name description",
    "WorkflowDefinition": "derived",
    "WorkflowDefinitionDerivedData": "loop_back_edge_ids_by_split_node_id",
    "WorkflowInstance": "state context tokens engine_data external_data error version",
    "WorkflowState": "STARTING RUNNING WAITING SUCCEEDED FAILED",
    "WorkflowError": "",
    "Token": "id position_node_id active parent_token_id",
    "TokenRecord": "sibling_token_ids",
    "Described": "name description",
    "Configurable": "config",
    "WorkflowEdge": "id condition is_default is_loop_escalation name description",
    "WorkflowNode": "id name description",
    "StartNode": "node_type config",
    "StartConfig": "trigger_type message_name signal_name timer_date timer_cycle",
    "TriggerType": "MANUAL MESSAGE SIGNAL TIMER",
    "EndNode": "node_type",
    "TaskNode": "node_type config",
    "TaskConfig": "task_type payload_variables result_variable",
    "GatewayNode": "node_type",
    "GatewayType": "XOR AND OR EVENT DISCRIMINATOR",
    "GatewayMode": "SPLIT JOIN",
    "GatewayXORSplitNode": "gateway_type mode max_loop_iterations",
    "GatewayANDSplitNode": "join_node_id",
    "GatewayANDJoinNode": "split_node_id",
    "GatewayORSplitNode": "join_node_id",
    "GatewayORJoinNode": "split_node_id",
    "GatewayDiscriminatorNode": "origin_split_node_id",
    "EventNode": "attached_to_node_id cancel_activity",
    "EventType": "MESSAGE SIGNAL TIMER ERROR ESCALATION",
    "MessageEventConfig": "message_name correlation_key result_variable",
    "SignalEventConfig": "signal_name result_variable",
    "TimerEventConfig": "timer_date timer_duration timer_cycle result_variable",
    "ErrorEventConfig": "error_code error_message",
    "EscalationEventConfig": "escalation_code escalation_message",
    "validate_workflow_definition": "",
    "ValidationResult": "errors result",
    "ValidationError": "code message node_id edge_id",
    "ValidationErrorCode": """
        NO_START_NODE NO_END_NODE NODE_ID_KEY_MISMATCH DANGLING_EDGE_SOURCE DANGLING_EDGE_DESTINATION DUPLICATE_EDGE_ID
        CROSS_REFERENCE_NOT_FOUND CROSS_REFERENCE_WRONG_TYPE GATEWAY_PAIR_NOT_MUTUAL UNREACHABLE_FROM_START
        LOOP_BACK_EDGE_NOT_FROM_XOR_SPLIT LOOP_CONTAINS_UNSUPPORTED_GATEWAY LOOP_HAS_MULTIPLE_ENTRIES
        LOOP_SPLIT_CLOSES_MULTIPLE_LOOPS LOOPS_PARTIALLY_OVERLAP LOOP_PARTIALLY_OVERLAPS_GATEWAY_REGION
        LOOP_MAX_ITERATIONS_WITHOUT_ESCALATION_EDGE LOOP_MAX_ITERATIONS_ON_NON_LOOP_SPLIT CANNOT_REACH_END
        SPLIT_WITHOUT_DEFAULT_EDGE GATEWAY_SPLIT_BYPASSES_JOIN GATEWAY_JOIN_BYPASSED_BY_START GATEWAY_REGIONS_OVERLAP
        MISSING_REQUIRED_CONFIG_FIELD CONFLICTING_TIMER_FIELDS""",
    "TokenStrategy": "fork cancel next_iteration merge",
    "ReuseTokenStrategy": "",
    "NewTokenPerIterationStrategy": "",
    "WorkflowEngine": "start on_task_completed on_message_received on_signal_received on_timer_fired",
    "BasicWorkflowEngine": "start on_task_completed on_message_received on_signal_received on_timer_fired",
    "WorkflowEngineBuilder": """
        with_state_storage with_task_dispatcher with_engine_notifier with_in_process_lock with_distributed_lock
        with_error_handler with_activity_log_storage with_definition_registry with_condition_evaluator
        with_token_strategy with_save_retry_policy with_event_node_lifecycle_hook build""",
    "RetryPolicy": "next_delay_ms",
    "ExponentialBackoffRetryPolicy": "max_attempts base_delay_ms max_delay_ms jitter",
    "ExponentialBackoffRetryPolicyOptions": "max_attempts base_delay_ms max_delay_ms jitter",
    "FixedDelayRetryPolicy": "max_attempts delay_ms",
    "FixedDelayRetryPolicyOptions": "max_attempts delay_ms",
    "VersionConflictError": "",
    "EngineFaultType": "UNEXPECTED_TOKEN_STATE CONDITION_EVALUATION_FAILED INVARIANT_VIOLATION UNKNOWN",
    "EngineFault": "type instance_id token_id node_id error",
    "EngineErrorHandler": "on_fault",
    "EngineNotifier": "on_task_dispatched on_instance_transitioned on_instance_completed",
    "EngineBusTaskDispatchedPayload": "instance_id token_id node_id task_type target_version",
    "EngineBusInstanceTransitionedPayload": "instance_id state target_version",
    "EngineBusEventType": "TASK_DISPATCHED INSTANCE_TRANSITIONED INSTANCE_COMPLETED",
    "create_event_bus_engine_notifier": "",
    "combine_engine_notifiers": "",
    "EventBus": "emit",
    "InMemEventBus": f"{BUS} on_subscriber_error",
    "BlinkerEventBus": f"{BUS} on_subscriber_error",
    "InstanceLock": "with_lock",
    "InProcessInstanceLock": "with_lock",
    "DistributedInstanceLock": "with_lock",
    "DistributedLockAdapter": "acquire",
    "DistributedLockHandle": "renew release renew_interval_ms",
    "EventNodeLifecycleHook": "on_event_node_entered on_event_node_left",
    "EventNodeEnteredContext": "",
    "EventNodeLeftContext": "reason data",
    "EventNodeDepartureReason": "RESOLVED CANCELLED FAILED",
    "LoggingEventNodeLifecycleHook": "",
    "LoggingEngineErrorHandler": "",
    "LoggingEngineNotifier": "",
    "TaskDispatcher": "dispatch",
    "ConditionEvaluator": "",
    "StateStorage": "load create save list_instance_ids_by_state",
    "InstanceIDPage": "ids next_cursor",
    "InMemStateStorage": "to_json from_json",
    "WorkflowDefinitionRegistry": "load",
    "InMemWorkflowRegistry": "load add remove has list to_json from_json",
    "ActivityLogStorage": "append list_for_instance",
    "TappingActivityLogStorage": "append list_for_instance",
    "ActivityLogEntry": "id instance_id type token_id node_id timestamp detail",
    "ActivityLogEntryType": """
        NODE_ENTERED NODE_COMPLETED TASK_DISPATCHED TOKEN_FORKED TOKEN_CANCELED LOOP_ITERATED FAULT EVENT_NODE_ARMED
        EVENT_NODE_DISARMED""",
    "TimerScheduler": SCHEDULER,
    "InProcessTimerScheduler": f"{SCHEDULER} to_json from_json on_fire max_catch_up_fires once_retry_policy",
    "TimerSchedulerSnapshot": "",
    "ArmedTimerRecord": "kind fire_at",
    "ArmedTimerKind": "ONCE CYCLE",
    "TimerSchedulerEventNodeLifecycleHook": "on_event_node_entered on_event_node_left",
    "rearm_timers_from_storage": "state_storage definition_registry scheduler states",
    "TimerSchedulerRuntime": "start stop",
    "export_to_bpmn": "definition is_executable target_namespace",
    "humanize_json_logic": "",
}


@pytest.mark.parametrize("name", NAMES)
def test_name_is_public_and_has_its_members(name):
    assert name in tp.__all__
    public_object = getattr(tp, name)
    members = {*dir(public_object), *getattr(public_object, "__annotations__", ())}
    if inspect.isfunction(function := public_object.__init__ if inspect.isclass(public_object) else public_object):
        members.update(inspect.signature(function).parameters)
    assert set(NAMES[name].split()) - members == set()
