import asyncio
import base64
import json
import logging
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

import towpath as tp
from tests.support.certificates import create_self_signed_certificate
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_until
from tests.support.processes import read_records
from tests.support.webhook_sink import Sink, run_crashing_subscriber, run_outbox_relay
from towpath.cli import main
from towpath.testing.driver import AppDriver

QUICK = tp.Retry(attempts=10_000, delay=0.01, max_delay=0.02)
ONCE = tp.Retry(attempts=1, delay=0)
OLD, NEW = tp.OutboxSigner.new_secret(), tp.OutboxSigner.new_secret()


@pytest.fixture(autouse=True)
def no_configured_secret(monkeypatch):
    monkeypatch.delenv("TOWPATH_OUTBOX_SECRET", raising=False)


@pytest.fixture
async def sinks():
    made = [Sink(), Sink()]
    yield made
    for sink in made:
        sink.close()


@pytest.fixture
async def sink(sinks):
    return await sinks[0].listen()


async def complete_instances(app, count=1, prefix="i"):
    await app.deploy(build_sequence())
    ids = [f"{prefix}{number}" for number in range(count)]
    await asyncio.gather(*(app.start("flow", id=id) for id in ids))
    return sorted(ids)


async def wait_for_events(app, condition, receiver=None, **filters):
    async def check():
        items = (await app.outbox.events(receiver, **filters)).items
        return condition(items) and [items]

    return (await wait_until(check))[0]


async def wait_until_delivered(app, receiver=None):
    await wait_for_events(app, lambda items: not items, receiver)


def get_instance_ids(events):
    return sorted(event["data"]["instanceID"] for event in events)


async def test_receiver_that_was_down_gets_and_verifies_every_event(app, sinks, caplog):
    caplog.set_level(logging.DEBUG)
    sink = sinks[0]
    app.outbox.post_to("crm", sink.url.replace("//", "//user:hunter%402@") + "?key=hunter3", retry=QUICK)
    async with app:
        ids = await complete_instances(app, 30)
        waiting = await wait_for_events(app, lambda items: any(item.error for item in items))
        assert {item.error for item in waiting} - {None} == {"ConnectError: Connection refused"}
        await sink.listen()
        await wait_until_delivered(app)
        events = sink.verify_accepted(*await app.outbox.secrets())
        assert "hunter" not in f"{caplog.text}{waiting}{await app.outbox.receivers()}{app.settings}"
    assert get_instance_ids(events) == ids
    assert events[0]["id"] == sink.accepted[0].headers["webhook-id"] and events[0]["type"] == "instance.completed"
    assert sink.accepted[0].target == "/hook?key=hunter3"
    assert sink.accepted[0].headers["authorization"] == "Basic " + base64.b64encode(b"user:hunter@2").decode()


async def test_both_secrets_verify_during_a_rotation(db_url, rows, sink, monkeypatch):
    monkeypatch.setenv("TOWPATH_OUTBOX_SECRET", f"{NEW}, {OLD}")
    app = tp.App(db_url)
    app.outbox.post_to("crm", sink.url)
    async with app:
        await complete_instances(app)  # Closing delivers it.
    assert get_instance_ids(sink.verify_accepted(OLD)) == get_instance_ids(sink.verify_accepted(NEW)) == ["i0"]
    assert rows.count("outbox") == 0
    assert rows("SELECT name, secret FROM tp.secrets") == [("outbox owner", "crm")]


def test_signer_verifies_with_any_secret_and_nothing_else():
    signer, now = tp.OutboxSigner(NEW, OLD), datetime.now(UTC)
    signature = Webhook(OLD).sign("a", now, "text")
    headers = {"Webhook-Id": "a", "Webhook-Timestamp": str(int(now.timestamp())), "Webhook-Signature": signature}
    assert signer.verify(b"text", headers) == "a"
    for body, bad in [
        (b"other", headers),
        (b"text", {}),
        (b"text", headers | {"Webhook-Signature": "v1,\ud800"}),
        (b"text", headers | {"Webhook-Timestamp": "nan"}),
        (b"text", signer.sign("a", b"text", now - timedelta(minutes=6))),
        (b"text", tp.OutboxSigner(tp.OutboxSigner.new_secret()).sign("a", b"text")),
    ]:
        with pytest.raises(tp.InvalidSignature):
            signer.verify(body, bad)
    assert repr(signer) == "OutboxSigner(<2 hidden>)"


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "a long pass phrase that is not base64!", None])
def test_weak_secret_is_rejected_and_not_echoed(secret):
    with pytest.raises(tp.InvalidValue, match="secret 2 must be") as refusal:
        tp.OutboxSigner(NEW, secret)
    assert str(secret) not in str(refusal.value)


async def test_redirected_event_is_dead_lettered_and_can_be_resent(app, sink, sinks):
    elsewhere = await sinks[1].listen()
    sink.get_status, sink.location = lambda request: 307, elsewhere.url
    app.outbox.post_to("crm", sink.url, retry=tp.Retry(attempts=2, delay=0))
    async with app:
        await complete_instances(app, 3)
        first, second, third = await wait_for_events(app, lambda items: len(items) == 3, given_up=True)
        assert (first.attempts, first.due_ms, first.error) == (2, None, "HTTP 307: redirects are not followed")
        page = await app.outbox.events(limit=2)
        assert (await app.outbox.events(cursor=page.next_cursor)).items == [third]
        sink.get_status = lambda request: 200
        assert await app.outbox.discard("crm", id=second.id) == 1
        assert await app.outbox.resend(id=third.id) == 1
        await wait_for_events(app, lambda items: items == [first])
        assert await app.outbox.resend("crm") == 1
        await wait_until_delivered(app)
    assert [request.headers["webhook-id"] for request in sink.accepted] == [third.id, first.id]
    assert not elsewhere.requests


async def test_hanging_receiver_blocks_no_other_and_close_releases_its_events(db_url, rows, sink, sinks):
    hanging, app = await sinks[1].listen(), tp.App(db_url, shutdown_grace=0)
    hanging.get_status = lambda request: None
    app.outbox.post_to("hanging", hanging.url, timeout=600)
    app.outbox.post_to("live", sink.url)
    async with app:
        await complete_instances(app, 20)
        await wait_until(lambda: hanging.requests)
        await wait_until_delivered(app, "live")
    assert len(sink.accepted) == 20 and len(hanging.requests) <= 4
    assert rows.count("outbox") == rows.count("outbox", "claim IS NULL AND attempts = 0 AND due_ms <= at_ms") == 20


async def test_missing_response_times_out_and_an_endless_body_is_not_read(sink, sinks):
    silent, app = await sinks[1].listen(), tp.App("memory://")
    silent.get_status, sink.endless = lambda request: None, True
    app.outbox.post_to("silent", silent.url, timeout=0.05, retry=ONCE)
    app.outbox.post_to("endless", sink.url, timeout=600)
    async with app:
        await complete_instances(app)
        [left] = await wait_for_events(app, lambda items: len(items) == 1 and items[0].error)
    assert (left.receiver, left.error) == ("silent", "timed out after 0.05 s")


def start_relay(processes, db_url, sink, name, ready, **options):
    return processes.start(run_outbox_relay, db_url, sink.url, name, ready, options)


async def test_two_processes_share_one_secret_and_post_each_event_once(app, db_url, sink, processes, tmp_path):
    for name in "ab":
        start_relay(processes, db_url, sink, name, tmp_path / "ready")
    await wait_until(lambda: len(read_records(tmp_path / "ready")) == 2)
    async with app:  # It has no receiver configured.
        ids = []
        while len({request.headers["x-process"] for request in sink.accepted}) < 2:
            ids += await complete_instances(app, 5, f"{len(ids)}-")
        await wait_until_delivered(app)
    [secret] = set(read_records(tmp_path / "ready"))
    assert get_instance_ids(sink.verify_accepted(secret)) == sorted(ids)


async def test_killed_process_has_its_events_taken_over(app, db_url, sink, processes, tmp_path):
    sink.get_status = lambda request: None if "x-process" in request.headers else 200
    doomed = start_relay(processes, db_url, sink, "a", tmp_path / "ready", lease=0.2, timeout=0.5, retry=QUICK)
    await wait_until(lambda: read_records(tmp_path / "ready"))
    async with app:
        ids = await complete_instances(app, 10)
    await wait_until(lambda: sink.requests)
    doomed.kill()
    app.outbox.post_to("crm", sink.url)
    async with app:
        await wait_until_delivered(app)
        assert get_instance_ids(sink.verify_accepted(*await app.outbox.secrets())) == ids


async def test_event_that_crashes_its_subscriber_is_dead_lettered_and_the_others_arrive(
    app, db_url, processes, tmp_path
):
    app.on("instance.completed", name="archive")(print)
    await app.open(work=False)
    ids = await complete_instances(app, 10)
    deaths = 0
    while await processes.wait_for_exit_code(
        processes.start(run_crashing_subscriber, db_url, "i4", tmp_path / "heard")
    ):
        deaths += 1
        assert deaths <= 4
    [left] = (await app.outbox.events()).items
    await app.close()
    assert (deaths, left.instance_id, left.due_ms) == (4, "i4", None)
    assert "died or stalled 4 times" in left.error
    assert set(read_records(tmp_path / "heard")) == set(ids) - {"i4"}


async def test_certificate_must_be_trusted(sinks, tmp_path, monkeypatch):
    certificate, key = create_self_signed_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    sink, app = await sinks[0].listen(tls), tp.App(f"sqlite:///{tmp_path}/events.db")
    app.outbox.post_to("crm", sink.url.replace("http:", "https:"), retry=ONCE)
    async with app:
        ids = await complete_instances(app)
        [refused] = await wait_for_events(app, bool, given_up=True)
    assert (refused.error, sink.requests) == ("ConnectError: TLS CERTIFICATE_VERIFY_FAILED", [])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with app:
        await app.outbox.resend()
        await wait_until_delivered(app)
        assert get_instance_ids(sink.verify_accepted(*await app.outbox.secrets())) == ids


async def test_subscribers_get_their_types_and_are_retried(app):
    plain, awaited, failures = [], [], [ValueError("not yet"), asyncio.CancelledError(), SystemExit()]

    @app.on("instance.completed")
    def archive(event):
        plain.append((event.data["state"], app.sync.run(event.instance_id).instance().state))

    @app.on("*", "incident.opened", retry=QUICK)
    async def audit(event):
        if failures:
            raise failures.pop()
        awaited.append(event.type)

    @app.task
    async def work():
        raise tp.TaskError("NO")

    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task()))
        await wait_until(lambda: awaited)
        await run.cancel()
        await wait_until_delivered(app)
    assert plain == [("CANCELLED", "CANCELLED")] and awaited == ["incident.opened", "instance.completed"]


async def test_receiver_or_type_that_is_no_longer_configured_loses_nothing(db_url, rows, caplog):
    before, after = tp.App(db_url, work=False), tp.App(db_url)
    before.on("instance.completed", name="gone")(lambda event: None)
    before.on("instance.completed", name="narrowed")(lambda event: None)
    after.on("incident.opened", name="narrowed", retry=ONCE)(lambda event: None)
    async with before:
        rows("UPDATE tp.receivers SET seen_ms = 0")
    async with after:
        assert "kept for 'gone'" in caplog.text
        await complete_instances(after)
        [unwanted] = await wait_for_events(after, bool, given_up=True)
        assert "not configured for this type" in unwanted.error
        counts = [(each.name, each.waiting, each.given_up) for each in await after.outbox.receivers()]
        assert counts == [("gone", 1, 0), ("narrowed", 0, 1)]
        with pytest.raises(tp.InvalidValue, match="undelivered"):
            await after.outbox.forget("gone")
        with pytest.raises(tp.InvalidValue, match="configured"):
            await after.outbox.forget("narrowed", discard=True)
        await complete_instances(after, prefix="kept")
        assert await after.outbox.forget("gone", discard=True) == 2
        assert await after.outbox.forget("narrowed", type="instance.completed", discard=True) == 2
        await complete_instances(after, prefix="unheard")
        assert [each.types for each in await after.outbox.receivers()] == [["incident.opened"]]
        with pytest.raises(tp.NotFound, match="no receiver 'gone'"):
            await after.outbox.resend("gone")
    assert rows.count("outbox") == 0


async def test_circuit_breaker_limits_attempts_to_a_failing_receiver_and_a_simulation_posts_nothing(db_url, sink):
    model, calls, up = tp.App("memory://"), [], False
    model.outbox.post_to("crm", sink.url)

    @model.on("*", retry=tp.Retry(jitter=False))
    async def flaky(event):
        calls.append(event.instance_id)
        if not up or event.instance_id == "poison0":
            raise ConnectionError

    driver = AppDriver(model, db_url, False)
    await driver.open()
    try:
        ids = await complete_instances(driver.app, 100)
        times = []
        for _ in range(6):
            driver.now_ms = await driver.run_until_idle()
            times.append(driver.now_ms // 1000)
        assert times == [1, 3, 7, 15, 25, 35] and len(calls) == 3 + 5
        up = True
        calls.clear()
        assert await driver.run_until_idle() is None and sorted(calls) == ids
        await complete_instances(driver.app, prefix="poison")
        while due_ms := await driver.run_until_idle():
            driver.now_ms = due_ms
        assert [(e.instance_id, e.attempts) for e in (await driver.app.outbox.events()).items] == [("poison0", 10)]
    finally:
        await driver.close()
    assert not sink.requests


async def test_simulation_rejects_a_database_with_a_real_receiver(app, db_url, sink):
    app.outbox.post_to("crm", sink.url)
    async with app:
        pass
    with pytest.raises(tp.InvalidValue, match=r"'crm'.*database of their own"):
        await AppDriver(None, db_url, False).open()


async def test_no_receiver_means_no_row_no_secret_and_no_task(app, rows):
    async with app:
        await complete_instances(app)
        assert "towpath-relay" not in {each.get_name() for each in asyncio.all_tasks()}
        with pytest.raises(tp.TowpathError, match="before the app is opened"):
            app.on("*")(lambda event: None)
    assert rows.count("outbox") == rows.count("secrets") == 0


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda outbox: outbox.post_to("a", "ftp://u:hunter@localhost"), "valid http"),
        (lambda outbox: outbox.post_to("a", "http://u:hunter/x@localhost"), "valid http"),
        (lambda outbox: outbox.post_to("http://u:hunter@localhost", "a"), "name first"),
        (lambda outbox: outbox.post_to("a", "http://localhost", headers={"x": "hunter\r\ny: z"}), "one line"),
        (lambda outbox: outbox.post_to("a", "http://localhost", types=[]), "needs an event type"),
        (lambda outbox: outbox.on("instance.complete")(lambda event: None), "did you mean 'instance.completed'"),
        (lambda outbox: outbox.on("case.*")(lambda event: None), "alone"),
        (lambda outbox: outbox.on("*")(lambda: None), "one argument"),
        (lambda outbox: outbox.on(lambda event: None), "name the event types"),
        (lambda outbox: [outbox.on("*")(lambda event: None) for _ in "ab"], "already registered"),
    ],
)
def test_invalid_settings_are_rejected(configure, message):
    with pytest.raises(tp.InvalidValue, match=message) as refusal:
        configure(tp.App("memory://").outbox)
    assert "hunter" not in str(refusal.value)


def test_blocking_calls_and_commands(app, db_url, capsys):
    def towpath(*arguments):
        assert main([*arguments, "--db", db_url]) == 0
        return capsys.readouterr().out

    @app.on("*", retry=ONCE)
    def broken(event):
        raise ValueError("bad\x1b[2J\0")

    with app.sync:
        app.sync.deploy(build_sequence())
        app.sync.start("flow")
        secrets = app.sync.outbox.secrets()
    assert towpath("secret").split() == secrets != towpath("secret", "--new").split()
    shown = towpath("events", "--given-up")
    assert "ValueError: bad" in shown and "\x1b" not in shown
    assert json.loads(towpath("receivers", "--json"))[0]["givenUp"] == 1
    assert json.loads(towpath("resend", "broken", "--json")) == {"resent": 1}
    assert json.loads(towpath("events", "--json"))["items"][0]["attempts"] == 0
    assert json.loads(towpath("discard", "broken", "--json")) == {"discarded": 0}
    assert "broken" in towpath("receivers")
    assert json.loads(towpath("forget", "broken", "--discard", "--json")) == {"discarded": 1}
