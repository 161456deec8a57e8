import pytest
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import towpath as tp
from tests.support.flows import build_event, build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from towpath.server.metrics import render


async def scrape_metrics(app):
    """Return sample values, keyed by the unprefixed metric name and the label values in label name order."""
    return {
        (sample.name.removeprefix("towpath_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families((await render(app)).decode())
        for sample in family.samples
    }


async def test_instance_counts_are_per_database_and_step_counts_per_process(app, db_url):
    app.task("work")(lambda: None)
    async with app, tp.App(db_url, work=False) as idle_app:
        for _ in range(2):
            await wait_for_context(await deploy_and_start(app, build_sequence(step=build_task())))
        waiting_definition = build_sequence("waits", step=build_event("MESSAGE", messageName="never"))
        await deploy_and_start(app, waiting_definition)
        await (await deploy_and_start(app, waiting_definition)).cancel()
        samples = await scrape_metrics(app)
        assert {key: value for key, value in samples.items() if value} == {
            ("steps_total",): 7,
            ("instances_started_total", "flow"): 2,
            ("instances_started_total", "waits"): 2,
            ("instances_ended_total", "flow", "SUCCEEDED"): 2,
            ("instances_ended_total", "waits", "CANCELLED"): 1,
            ("instances_live", "waits", "WAITING"): 1,
        }
        assert samples["instances_ended_total", "flow", "FAILED"] == samples.pop(("queue_age_seconds", "work")) == 0
        assert await scrape_metrics(idle_app) == samples | {("steps_total",): 0}

        async def prune_and_check():
            await app.prune(0)
            return len((await app.instances()).items) == 1

        await wait_until(prune_and_check)
        assert await scrape_metrics(idle_app) == samples | {("steps_total",): 0}


async def test_queue_age_and_timer_lag_are_in_seconds(db_url):
    app, now_ms = tp.App(db_url, work=False), [1_800_000_000_000]
    app.settings.clock_ms = lambda: now_ms[0]
    async with app:
        await deploy_and_start(app, build_sequence("job", step=build_task("ship")))
        await deploy_and_start(app, build_sequence("timer", step=build_event("TIMER", timerDuration="PT1M")))
        assert (await scrape_metrics(app))["timer_lag_seconds",] == 0
        now_ms[0] += 90_500
        samples = await scrape_metrics(app)
    assert (samples["queue_age_seconds", "ship"], samples["timer_lag_seconds",]) == (90.5, 30.5)


async def test_user_text_is_escaped_in_labels(app):
    text = 'a"} 1 \\n\\ é{x="'

    @app.task(text)
    def work():
        raise tp.TaskError(text)

    async with app:
        run = await deploy_and_start(app, build_sequence(text, **{text: build_task(text)}))
        with pytest.raises(tp.RunBlocked):
            await wait_for_context(run)
        samples = await scrape_metrics(app)
        assert (samples["incidents_open", text, text, text], samples["queue_age_seconds", text]) == (1, 0)
        await run.cancel()
        assert not [key for key in await scrape_metrics(app) if key[0] == "incidents_open"]


async def test_undelivered_events_are_counted_as_pending_then_dead_lettered(db_url):
    app = tp.App(db_url, work=False)

    @app.on("instance.completed", retry=tp.Retry(attempts=1))
    def mailer(event):
        raise ConnectionError

    async def count_undelivered():
        samples = await scrape_metrics(app)
        return [samples["events_undelivered", "mailer", status] for status in ("waiting", "given_up")]

    async def is_dead_lettered():
        return await count_undelivered() == [0, 1]

    async with app:
        await deploy_and_start(app, build_sequence())
        assert await count_undelivered() == [1, 0]
        app.session().start_work()
        await wait_until(is_dead_lettered)


async def test_counters_have_counter_type_and_global_registry_is_unchanged():
    async with tp.App("memory://") as app:
        families = list(text_string_to_metric_families((await render(app)).decode()))
    counters = [family.name for family in families if family.type == "counter"]
    assert counters == ["towpath_steps", "towpath_instances_started", "towpath_instances_ended"]
    assert b"towpath" not in generate_latest(REGISTRY)
