"""What Standard Webhooks asks of a sender: a secret for each receiver, and respect for its status codes."""

import time
from email.utils import formatdate

import httpx
import pytest
from standardwebhooks import WebhookVerificationError

import towpath as tp
from tests.outbox.test_outbox import QUICK, complete_instances, get_instance_ids, wait_for_events, wait_until_delivered
from tests.support.flows import wait_until
from tests.support.webhook_sink import Sink
from towpath.services.outbox.signing import InvalidSignature


@pytest.fixture
async def sinks(monkeypatch):
    for name in ("TOWPATH_OUTBOX_SECRET", "TOWPATH_INBOUND_SECRET"):
        monkeypatch.delenv(name, raising=False)
    sinks = [await Sink().listen() for _ in range(3)]
    yield sinks
    for sink in sinks:
        sink.close()


async def test_each_receiver_and_inbound_webhooks_have_their_own_secret(db_url, sinks):
    async with tp.App(db_url) as app:
        [early_secret] = await app.outbox.secrets()
    app, configured_secret = tp.App(db_url), tp.OutboxSigner.new_secret()
    app.outbox.post_to("crm", sinks[0].url)
    app.outbox.post_to("billing", sinks[1].url)
    app.outbox.post_to("audit", sinks[2].url, signer=tp.OutboxSigner(configured_secret))
    async with app:
        await complete_instances(app)
    async with tp.App(db_url) as other_process:
        [crm], [billing] = [await other_process.outbox.secrets(name) for name in ("crm", "billing")]
        [inbound] = await other_process.outbox.secrets(inbound=True)
        with pytest.raises(tp.InvalidValue, match="name one of 'audit', 'billing', 'crm'"):
            await other_process.outbox.secrets()
    assert crm == early_secret
    for sink, own_secret in zip(sinks, (crm, billing, configured_secret), strict=True):
        assert get_instance_ids(sink.verify_accepted(own_secret)) == ["i0"]
        for other_secret in {crm, billing, configured_secret, inbound} - {own_secret}:
            with pytest.raises(WebhookVerificationError):
                sink.verify_accepted(other_secret)


async def test_default_secret_admits_inbound_calls_only_until_a_receiver_holds_it(db_url, sinks):
    signer = tp.OutboxSigner(tp.OutboxSigner.new_secret())
    app, headers = tp.App(db_url, outbox_signer=signer), signer.sign("call-1", b"{}")
    async with app:
        assert await app.session().secrets.verify_inbound(b"{}", headers) == "call-1"
        with_receiver = tp.App(db_url, outbox_signer=signer)
        with_receiver.outbox.post_to("crm", sinks[0].url)
        async with with_receiver:
            await with_receiver.outbox.receivers()
        await app.outbox.forget("crm")
        with pytest.raises(InvalidSignature):
            await app.session().secrets.verify_inbound(b"{}", headers)


async def test_status_410_disables_the_receiver_and_keeps_its_events(app, sinks):
    sink = sinks[0]
    sink.get_status = lambda request: 410
    app.outbox.post_to("crm", sink.url, retry=tp.Retry(attempts=1, delay=0), concurrency=1)
    async with app:
        ids = await complete_instances(app, 3)
        await wait_for_events(app, lambda items: any(item.error == "HTTP 410" for item in items))
    async with app:
        ids += await complete_instances(app, prefix="later")
    async with app:
        [status] = await app.outbox.receivers()
        assert (status.disabled, status.waiting, status.given_up, len(sink.requests)) == (True, 4, 0, 1)
        sink.get_status = lambda request: 200
        await app.outbox.resend("crm")
        await wait_until_delivered(app)
        assert not (await app.outbox.receivers())[0].disabled
        assert get_instance_ids(sink.verify_accepted(*await app.outbox.secrets())) == ids


@pytest.mark.parametrize("header_form", ["seconds", "date"])
async def test_no_request_is_sent_before_retry_after(app, sinks, header_form):
    sink, request_times, allowed_times = sinks[0], [], []

    def answer(request):
        request_times.append(time.time())
        if len(request_times) > 1:
            return 200
        allowed_times.append(time.time() + 1 if header_form == "seconds" else int(time.time()) + 2)
        sink.retry_after = "1" if header_form == "seconds" else formatdate(allowed_times[0], usegmt=True)
        return 429

    sink.get_status = answer
    app.outbox.post_to("crm", sink.url, retry=QUICK, concurrency=1)
    async with app:
        await complete_instances(app, 3)
        await wait_until_delivered(app)
    assert len(request_times) == 4
    assert request_times[1] >= allowed_times[0] - 0.05


@pytest.mark.parametrize(("no_proxy", "uses_proxy"), [("", True), ("example.org,127.0.0.1", False)])
async def test_proxy_variables_apply(sqlite_url, sinks, monkeypatch, no_proxy, uses_proxy):
    receiver, proxy, _ = sinks
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/hook"))
    monkeypatch.setenv("no_proxy", no_proxy)
    app = tp.App(sqlite_url)
    app.outbox.post_to("crm", receiver.url)
    async with app:
        await complete_instances(app)
        await wait_until(lambda: receiver.requests or proxy.requests)
    assert [request.target for request in proxy.requests] == [receiver.url] * uses_proxy
    assert len(receiver.requests) == (not uses_proxy)


async def test_disabled_receiver_is_shown_and_enabled_in_the_console(app, sinks):
    sinks[0].get_status = lambda request: 410
    app.outbox.post_to("crm", sinks[0].url)
    async with app:
        await complete_instances(app)
        await wait_for_events(app, lambda items: any(item.error == "HTTP 410" for item in items))
    transport = httpx.ASGITransport(tp.create_server(app, authenticate=lambda _: tp.Identity("root", roles=["admin"])))
    async with app, httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert 'towpath_receiver_disabled{receiver="crm"} 1.0' in (await client.get("/metrics")).text
        for path in "/stuck", "/stuck/events":
            assert "<strong>crm</strong> answered 410" in (await client.get(path)).text
        sinks[0].get_status = lambda request: 200
        await client.post("/stuck", data={"receiver": "crm"})
        await wait_until_delivered(app)
        assert 'towpath_receiver_disabled{receiver="crm"} 0.0' in (await client.get("/metrics")).text
        assert "answered 410" not in (await client.get("/stuck")).text
