"""The ports that `App` shares with the builder."""

import asyncio

import pytest

import towpath as tp
from tests.support.builder_driver import EngineHarness, Spy
from tests.support.custom_evaluator import LOOP_DEFINITION, KeywordEvaluator
from tests.support.flows import (
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)


def create_notifying_app(db_url, *words, **options):
    app, said = tp.App(db_url, **options), iter(words)
    app.task("work")(lambda: next(said))
    return app


async def test_every_notifier_receives_each_commit_although_one_raises(db_url):
    broken, harness = EngineHarness(), EngineHarness()
    broken.raise_in("on_instance_transitioned", OSError())
    async with create_notifying_app(db_url, 1, notifiers=[Spy(broken), Spy(harness)]) as app:
        await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task())))
    assert harness.order == ["on_task_dispatched", *["on_instance_transitioned"] * 2, "on_instance_completed"]
    transitions = harness.calls["on_instance_transitioned"]
    assert [(p.state, p.target_version) for p in transitions] == [("WAITING", 1), ("SUCCEEDED", 2)]


async def test_notifier_may_call_the_app(db_url):
    harness = EngineHarness()
    async with tp.App(db_url, notifiers=[Spy(harness)]) as app:
        harness.on["on_task_dispatched"] = lambda payload: app.run(payload.instance_id).cancel()
        await deploy_and_start(app, build_sequence(a=build_task()))
        assert (await wait_until(lambda: harness.calls["on_instance_completed"]))[0].state == "CANCELLED"


async def test_hanging_notifier_blocks_neither_work_nor_shutdown(db_url, caplog):
    harness = EngineHarness()
    harness.on["on_task_dispatched"] = lambda _: asyncio.Event().wait()
    async with create_notifying_app(db_url, 1, notifiers=[Spy(harness)], shutdown_grace="PT0.05S") as app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task(result="r")))) == {"r": 1}
    assert "dropped the notifications of 2 commits" in caplog.text


async def test_error_handler_gets_the_cause_of_an_incident(db_url):
    harness = EngineHarness()
    async with create_notifying_app(
        db_url, "perhaps", error_handler=Spy(harness), condition_evaluator=KeywordEvaluator()
    ) as app:
        run = await deploy_and_start(app, LOOP_DEFINITION)
        (fault,) = await wait_until(lambda: harness.calls["on_fault"])
    assert (fault.type, fault.instance_id, type(fault.error)) == ("CONDITION_EVALUATION_FAILED", run.id, KeyError)


@pytest.mark.parametrize(("strategy", "token_count"), [(None, 2), (tp.ReuseTokenStrategy(), 1)])
async def test_app_takes_an_evaluator_and_a_strategy(db_url, strategy, token_count):
    async with create_notifying_app(
        db_url, "again", "enough", condition_evaluator=KeywordEvaluator(), token_strategy=strategy
    ) as app:
        run = await deploy_and_start(app, LOOP_DEFINITION)
        assert await wait_for_context(run) == {"said": "enough"}
        assert len({entry.token_id for entry in await list_history_entries(run, "TASK_DISPATCHED")}) == token_count
