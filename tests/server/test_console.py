import pytest
from lxml import html

import towpath as tp
from tests.support.event_subprocesses import add_event_subprocess
from tests.support.flows import (
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)

UNSAFE_TEXT = "<script>x</script>\"'&/..?#%2F"


@pytest.fixture
def app(sqlite_url):
    app = tp.App(sqlite_url)
    app.received = []

    @app.task(retry=tp.Retry(attempts=1))
    async def work(code):
        if code:
            raise tp.TaskError(code, code)

    @app.on("instance.completed", name="ledger", retry=tp.Retry(attempts=1))
    async def fail_once(event):
        app.received.append(event.id)
        if len(app.received) == 1:
            raise ValueError(UNSAFE_TEXT)

    return app


def build_review(assignee, **fields):
    definition = build_sequence("claim", build_review={"nodeType": "STATE", "config": {"assignee": assignee}, **fields})
    definition["edges"][1]["action"] = "approve"
    return definition


def parse_page(response, status=200):
    assert response.status_code == status, response.text
    return html.fromstring(response.text)


async def start_blocked_run(app, definition, code, id):
    run = await deploy_and_start(app, definition, {"code": code}, id=id)
    with pytest.raises(tp.RunBlocked):
        await wait_for_context(run)
    return run


async def create_dead_lettered_event(app):
    await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task()), {"code": None}))

    async def list_events():
        return (await app.outbox.events(given_up=True)).items

    return await wait_until(list_events)


async def test_every_link_works_and_user_text_is_escaped(app, client):
    await start_blocked_run(
        app, build_sequence(UNSAFE_TEXT, a=build_task() | {"name": UNSAFE_TEXT}), UNSAFE_TEXT, UNSAFE_TEXT
    )
    await deploy_and_start(
        app, build_review(UNSAFE_TEXT, name=UNSAFE_TEXT), {UNSAFE_TEXT: UNSAFE_TEXT}, id="..", requester=UNSAFE_TEXT
    )
    await deploy_and_start(app, build_sequence("remote", a=build_task(UNSAFE_TEXT)))
    await app.send(UNSAFE_TEXT, key=UNSAFE_TEXT, payload=UNSAFE_TEXT, ttl="PT0.001S")
    await create_dead_lettered_event(app)
    pending_urls, texts = ["/"], {}
    while pending_urls:
        if (url := pending_urls.pop()) not in texts:
            response = await client.get(url)
            assert response.status_code == 200, url
            texts[url] = ""
            if "json" not in response.headers["content-type"]:
                page = html.fromstring(response.text)
                assert page.xpath("//script[not(@src)] | //*[@style] | //style") == [], url
                texts[url] = page.text_content()
                pending_urls += [link.partition("#")[0] for link in page.xpath("//a/@href") if link.startswith("/")]
    for url in "/", "/stuck", "/stuck/messages", "/stuck/events", "/instances", "/instances/@..", "/inbox":
        assert UNSAFE_TEXT in texts[url], url


async def test_rejected_form_keeps_its_input(app, client):
    run = await deploy_and_start(app, build_review("manager"), id="one")
    for text, reason in [
        ('{"a": </textarea>', "not JSON"),
        ("[" * 100_000, "deeper than the limit"),
        ('{"a": 1, "a": 2}', 'key "a"'),
        ('{"a": 12345678901234567.89}', "would be rounded"),
    ]:
        page = parse_page(await client.post("/instances/one", data={"form": "set", "do": "set", "text": text}), 400)
        assert reason in page.xpath("string(//*[@role='alert'])")
        assert page.xpath("//details[@open]//textarea")[0].value == text
    await client.post("/instances/one", data={"do": "set", "text": '{"a": 1}'})
    await client.post("/instances/one", data={"do": "cancel"})
    instance = await run.instance()
    assert (instance.state, instance.context) == ("CANCELLED", {"a": 1})
    page = parse_page(await client.post("/instances/one", data={"form": "set", "do": "set", "text": '{"a": 2}'}), 409)
    assert page.xpath("string(//*[@role='alert']/pre)") == '{"a": 2}'
    statuses = {
        "/instances/two": 404,
        "/instances?parent=two": 404,
        "/instances?cursor=x": 400,
        "/stuck/incidents": 400,
    }
    for url, status in statuses.items():
        assert parse_page(await client.get(url), status).xpath("//*[@role='alert']")


async def test_incident_group_is_retried_and_event_is_resent(app, client):
    [event] = await create_dead_lettered_event(app)
    await client.post("/stuck", data={"receiver": "ledger", "event": event.id})
    await wait_until(lambda: app.received == [event.id] * 2)
    runs = [await start_blocked_run(app, build_sequence(a=build_task()), "LATE", id) for id in "xy"]
    url = "/stuck/incidents?definition=flow&node=a&code=LATE"
    assert "none was retried" in parse_page(await client.post(url, data={"count": "1"}), 409).text_content()
    page = parse_page(await client.post(url, data={"text": '{"code": null}'}, follow_redirects=True))
    assert "Retried 2 incidents." in page.text_content()
    assert [await wait_for_context(run) for run in runs] == [{"code": None}] * 2


async def test_host_identity_cannot_act_as_another_user(app, serve):
    served = await serve(tp.create_server(app, authenticate=lambda request: request.headers["x-user"]))
    run = await deploy_and_start(app, build_review("manager"))
    form = {"instance": run.id, "ticket": (await app.inbox()).items[0].ticket, "action": "approve"}
    async with served.client(token=False) as client:
        page = parse_page(await client.post("/inbox?as=manager", data=form, headers={"x-user": "clerk"}), 409)
        assert page.xpath("//article") == []
        await client.post("/inbox?as=clerk", data=form, headers={"x-user": "manager"})
    await wait_for_context(run)
    assert "manager" in [
        (entry.detail or {}).get("actor") for entry in await list_history_entries(run, "NODE_COMPLETED")
    ]


async def test_page_size_is_bounded_for_large_instance(app, client):
    await deploy_and_start(
        app, build_parallel(**{f"t{n}": build_task("remote") for n in range(400)}), {"big": "x" * 1_000_000}, id="wide"
    )
    response = await client.get("/instances/wide")
    assert len(response.content) < 50_000
    assert "and 350 more" in response.text
    assert len((await client.get("/instances/wide/variables.json")).json()["big"]) == 1_000_000


@pytest.mark.parametrize("name", ["none", "console.css/x", "x" * 300, "%2e%2e/context.py"], ids=range(4))
async def test_invalid_static_file_name_is_not_found(client, name):
    response = await client.get(f"/static/{name}")
    assert (response.status_code, response.json()["detail"]) == (404, "Not Found")


async def test_instance_page_names_event_subprocess_of_subscription(app, client):
    definition = build_sequence(a=build_task("remote"))
    add_event_subprocess(definition, "abort", "MESSAGE", interrupting=True)
    await deploy_and_start(app, definition, id="one")
    text = parse_page(await client.get("/instances/one")).xpath("normalize-space(//*[@id='waiting'])")
    assert "message abort · starts interrupting event subprocess abort" in text
