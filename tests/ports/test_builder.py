import logging

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness, Spy
from tests.support.custom_evaluator import LOOP_DEFINITION, KeywordEvaluator
from tests.support.flows import build_event, build_sequence, build_task


def test_build_error_lists_all_missing_ports():
    with pytest.raises(tp.InvalidValue) as raised:
        tp.WorkflowEngineBuilder().with_state_storage(tp.InMemStateStorage()).build()
    assert str(raised.value).endswith(
        "call with_task_dispatcher, with_engine_notifier, with_in_process_lock or with_distributed_lock, "
        "with_error_handler, with_activity_log_storage, with_definition_registry, with_condition_evaluator"
    )


def test_build_rejects_two_kinds_of_lock():
    harness = EngineHarness()
    with pytest.raises(tp.InvalidValue, match="only one of"):
        harness.builder.with_distributed_lock(Spy(harness)).build()


async def test_default_hook_only_logs(caplog):
    caplog.set_level(logging.DEBUG, "towpath")
    harness = await EngineHarness(
        build_sequence(m=build_event("MESSAGE", messageName="m")), event_node_lifecycle_hook=None
    ).begin()
    assert harness.id in caplog.text
    assert (await harness.instance()).external_data == {}


async def test_default_save_retry_policy_makes_five_attempts():
    harness = await EngineHarness(build_sequence(a=build_task()), save_retry_policy=None).begin()
    harness.raise_in("save", tp.VersionConflictError(harness.id))
    with pytest.raises(tp.VersionConflictError):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"))
    assert len(harness.calls["save"]) == 5


@pytest.mark.parametrize(("strategy", "token_count"), [(None, 2), (tp.ReuseTokenStrategy(), 1)])
async def test_custom_evaluator_and_token_strategy_are_used(strategy, token_count):
    harness = await EngineHarness(
        LOOP_DEFINITION, condition_evaluator=KeywordEvaluator(), token_strategy=strategy
    ).begin()
    for result in ("again", "enough"):
        await harness.engine.on_task_completed(*await harness.get_trigger_target("a"), result)
    assert (await harness.instance()).state == "SUCCEEDED"
    assert len(await harness.engine.tokens(harness.id)) == token_count
