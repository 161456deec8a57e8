import asyncio

import pytest

import towpath as tp
from tests.support.activities import build_action_choice, build_activity, find_token
from tests.support.flows import deploy_and_start, wait_for_context, wait_until

TIMEOUT_CONFIG = {"onResolve": "called", "onTimeout": "late", "resultVariable": "got"}


async def start_wait(app, *actions, context=None, **config):
    run = await deploy_and_start(app, build_action_choice(build_activity("WAIT", **config), *actions), context)
    return run, (await find_token(run)).wait.key


async def test_only_one_of_concurrent_callbacks_is_applied(app, db_url, rows):
    async with app, tp.App(db_url) as other:
        run, token = await start_wait(app, "late", "called", timeout="P1D", **TIMEOUT_CONFIG)
        calls = [each.resume_from_external(token, n) for n, each in enumerate([app, other] * 5)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        [winner] = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, tp.StaleTrigger)]
        assert outcomes[winner].id == run.id
        assert await wait_for_context(run) == {"got": winner, "left": "called"}
        with pytest.raises(tp.StaleTrigger):
            await app.expire_external_wait(token)
    assert rows.count_remaining_work() == {}


async def test_duplicate_id_is_distinguished_from_closed_wait(app):
    async with app:
        run, token = await start_wait(app, "first", "second", timeout="P1D", onTimeout="second")
        await app.resume_from_external(token, id="delivery")
        with pytest.raises(tp.DuplicateMessage):
            await app.resume_from_external(token, id="delivery")
        with pytest.raises(tp.StaleTrigger):
            await app.resume_from_external(token, id="another")
        assert await wait_for_context(run) == {"left": "first"}


async def test_timeout_or_expiry_closes_wait(app):
    async with app:
        run, token = await start_wait(app, "called", "late", timeout="P1D", **TIMEOUT_CONFIG)
        await app.expire_external_wait(token)
        assert await wait_for_context(run) == {"left": "late"}
        with pytest.raises(tp.StaleTrigger):
            await app.resume_from_external(token)
        definition = build_action_choice(
            build_activity("WAIT", timeout={"var": "timeout"}, **TIMEOUT_CONFIG), "called", "late"
        )
        assert (await wait_for_context(await deploy_and_start(app, definition, {"timeout": "PT0.01S"})))[
            "left"
        ] == "late"


async def test_wait_stays_open_without_on_timeout(app, rows):
    async with app:
        run, token = await start_wait(app, "called", timeout="PT0.01S")
        await wait_until(lambda: not rows.count("timers"))
        await app.expire_external_wait(token)
        await app.resume_from_external(token)
        assert await wait_for_context(run) == {"left": "called"}


async def test_oversized_payload_is_rejected_and_wait_stays_open():
    async with tp.App("memory://", limits=tp.Limits(value_bytes=1000)) as app:
        run, token = await start_wait(app, "called", context={"padding": "x" * 600}, resultVariable="got")
        with pytest.raises(tp.Refused, match="past its limit"):
            await app.resume_from_external(token, "x" * 600, id="delivery")
        await app.resume_from_external(token, "small", id="delivery")
        assert (await wait_for_context(run))["got"] == "small"


async def test_malformed_or_mismatched_token_is_rejected(app):
    async with app:
        (run, token), (_, other) = await start_wait(app, "called"), await start_wait(app, "called")
        ticket, instance = token.split(".")
        crossed = f"{other.split('.')[0]}.{instance}"
        for invalid_token in [
            "",
            ".",
            ticket,
            f"{ticket}.",
            f"{ticket}.é",
            f"{ticket}.AA",
            f"{ticket}.YQ",
            crossed,
            None,
        ]:
            with pytest.raises(tp.StaleTrigger, match="external wait has this token"):
                await app.resume_from_external(invalid_token)
        with pytest.raises(tp.StaleTrigger):
            await run.act(ticket, "called")
        assert (await find_token(run)).wait.key == token
