from types import SimpleNamespace

import towpath as tp


def test_each_call_logs_one_line_with_user_text_escaped(caplog):
    caplog.set_level("DEBUG", "towpath")
    text = "a\n\x1b[2J%s"
    notifier, hook = tp.LoggingEngineNotifier(), tp.LoggingEventNodeLifecycleHook()
    transition = tp.EngineBusInstanceTransitionedPayload(text, tp.WorkflowState.FAILED, 2)
    token_fields = {"instance_id": text, "token_id": text, "ticket": "k", "node": SimpleNamespace(id=text)}

    fault = tp.EngineFault(type=tp.EngineFaultType.UNKNOWN, instance_id=text, node_id=text, error=OSError(text))
    tp.LoggingEngineErrorHandler().on_fault(fault)
    notifier.on_instance_completed(transition)
    notifier.on_instance_transitioned(transition)
    notifier.on_task_dispatched(tp.EngineBusTaskDispatchedPayload(text, "t", "k", text, text, 1))
    hook.on_event_node_entered(tp.EventNodeEnteredContext(**token_fields, context={}))
    hook.on_event_node_left(tp.EventNodeLeftContext(**token_fields, reason=tp.EventNodeDepartureReason.RESOLVED))

    assert [record.levelname for record in caplog.records] == ["ERROR", "INFO", *["DEBUG"] * 4]
    assert all(line.isprintable() and repr(text) in line for line in caplog.messages)
