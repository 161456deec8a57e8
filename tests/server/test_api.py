import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_event,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
    wait_until,
)
from tests.support.http_api import API, REVIEW, SIGNING, WORK, read_problem
from tests.support.webhook_sink import Sink
from towpath.server.requests import encode_path_segment


@pytest.fixture
def db_url(sqlite_url):
    """The routes only call `App`. The fuzzing runs on PostgreSQL."""
    return sqlite_url


async def post_json(client, path, status=200, **body):
    response = await client.post(API + path, json=body)
    assert response.status_code == status, response.text
    return response.json() if response.content else None


async def get_json(client, path, **query):
    return (await client.get(API + path, params=query)).raise_for_status().json()


async def test_instance_lifecycle_from_deployment_to_completion(client):
    deployed = await post_json(client, "/definitions", 201, **WORK)
    yaml = tp.definition_to_yaml(tp.read_draft(await get_json(client, "/definitions/work")))
    redeployed = await client.post(f"{API}/definitions", content=yaml, headers={"content-type": "application/yaml"})
    assert (redeployed.status_code, redeployed.json()["version"]) == (200, deployed["version"])

    start = {"definitionID": "work", "id": "order-42", "context": {"snake_case": 1}}
    assert await post_json(client, "/instances", 201, **start) == {"id": "order-42", "created": True}
    assert await post_json(client, "/instances", 200, **start) == {"id": "order-42", "created": False}
    assert (await post_json(client, "/instances", 409, **start | {"context": {}}))["code"] == "AlreadyStarted"
    await post_json(client, "/instances/order-42/variables", 204, variables={"more": 2})
    assert [row["count"] for row in (await get_json(client, "/jobs/unclaimed"))["items"]] == [1]
    diagram = await client.get(f"{API}/instances/order-42/diagram.svg")
    assert diagram.headers["content-type"] == "image/svg+xml" and diagram.text.startswith("<svg")

    [job] = (await post_json(client, "/jobs/lease", taskTypes=["work"]))["jobs"]
    assert (await post_json(client, f"/jobs/{job['token']}/renew", lease="PT1H"))["expiresMs"] > job["expiresMs"]
    await post_json(client, f"/jobs/{job['token']}/fail", 204, code="NO_PAPER")
    [summary] = (await get_json(client, "/instances", incidents=True))["items"]
    await post_json(client, f"/instances/{summary['id']}/retry", 204, context={"paper": True})
    [job] = (await post_json(client, "/jobs/lease", taskTypes=["work"]))["jobs"]
    await post_json(client, f"/jobs/{job['token']}/complete", 204, result=42)
    assert (await post_json(client, f"/jobs/{job['token']}/complete", 409))["code"] == "LeaseLost"

    instance = await get_json(client, "/instances/order-42")
    assert instance["state"] == "SUCCEEDED"
    assert instance["context"] == {"snake_case": 1, "more": 2, "paper": True, "answer": 42}
    assert "a" in {entry["nodeID"] for entry in (await get_json(client, "/instances/order-42/history"))["items"]}
    assert "towpath_" in (await client.get("/metrics")).text


async def test_long_history_is_paginated_and_diagram_shows_whole_path(client, app):
    await post_json(client, "/definitions", 201, **WORK)
    run = await app.start("work", id="long")
    await asyncio.gather(*(run.set_variables({"n": n}) for n in range(2100)))
    [job] = (await post_json(client, "/jobs/lease", taskTypes=["work"]))["jobs"]
    await post_json(client, f"/jobs/{job['token']}/complete", 204, result=42)
    history = await run.history()
    assert [entry.detail["variables"]["n"] for entry in history if entry.type == "VARIABLES_SET"] == [*range(2100)]

    pages = [await get_json(client, "/instances/long/history", limit=900)]
    while cursor := pages[-1]["nextCursor"]:
        pages.append(await get_json(client, "/instances/long/history", limit=900, cursor=cursor))
    assert len(pages) == 3
    assert [entry["id"] for page in pages for entry in page["items"]] == [entry.id for entry in history]
    diagram = await client.get(f"{API}/instances/long/diagram.svg")
    assert diagram.text == tp.draw(await run.definition(), instance=await run.instance(), history=history)


async def test_bpmn_body_is_deployed_and_never_treated_as_file_path(client, tmp_path):
    xml = tp.export_to_bpmn(tp.load_definition(WORK))
    (file := tmp_path / "work.bpmn").write_text(xml)
    for media_type in ("application/xml", "application/yaml", "text/plain"):
        response = await client.post(f"{API}/definitions", content=str(file), headers={"content-type": media_type})
        assert read_problem(response)[0] in (400, 422)
    deployed = await client.post(f"{API}/definitions", content=xml, headers={"content-type": "application/bpmn+xml"})
    assert (deployed.status_code, deployed.json()["id"], deployed.json()["others"]) == (201, "work", [])
    assert (await get_json(client, "/definitions/work"))["nodes"]["a"]["config"]["taskType"] == "work"


async def test_ids_with_special_characters_work_in_paths_and_cursors(app, client):
    await app.deploy(WORK)
    ids = [
        "a/b",
        "a",
        "a/history",
        "/",
        "a//b/",
        "%2F",
        "null",
        "100%",
        "a b?c#d+e",
        "é😀",
        ".",
        "..",
        "@..",
        "a\\b",
        "{id}",
    ]
    for id in ids:
        started = await client.post(f"{API}/instances", json={"definitionID": "work", "id": id})
        assert (await client.get(started.headers["location"])).json()["id"] == id
    await post_json(client, f"/instances/{encode_path_segment('a/b')}/cancel", 204, reason="no")
    assert [item["id"] for item in (await get_json(client, "/instances", state="CANCELLED"))["items"]] == ["a/b"]
    listed_ids, query = [], {}
    while query.get("cursor", True):
        page = await get_json(client, "/instances", limit=1, definitionID="work", **query)
        listed_ids, query = listed_ids + [item["id"] for item in page["items"]], {"cursor": page["nextCursor"]}
    assert sorted(listed_ids) == sorted(ids)
    assert (await get_json(client, "/instances", definitionID="null"))["items"] == []


async def test_message_signal_and_user_task_routes(app, client):
    run = await deploy_and_start(
        app, build_sequence(a=build_event("MESSAGE", messageName="paid"), b=build_event("SIGNAL", signalName="go"))
    )
    assert (await post_json(client, "/messages", name="other", key=7, id="m1"))["outcome"] == "kept"
    assert (await post_json(client, "/messages", 409, name="other", key=7, id="m1"))["code"] == "DuplicateMessage"
    assert (await post_json(client, "/messages", 409, name="other", id="m1"))["code"] == "MessageIdConflict"
    assert [kept["key"] for kept in (await get_json(client, "/messages"))["items"]] == ["7"]
    sent = await post_json(client, f"/instances/{run.id}/messages", name="paid")
    assert sent == {"outcome": "delivered", "instanceIDs": [run.id]}
    await post_json(client, "/signals", name="go")
    await wait_for_context(run)

    run = await deploy_and_start(app, REVIEW)
    assert (await get_json(client, "/inbox", group="sales"))["items"] == []
    [item] = (await get_json(client, "/inbox", group=["sales", "finance"]))["items"]
    action = {"ticket": item["ticket"], "action": "approve", "actor": "clerk"}
    assert (await post_json(client, f"/instances/{run.id}/act", 409, **action))["code"] == "ActionRefused"
    await post_json(client, f"/instances/{run.id}/act", 204, **action, groups=["finance"])
    await wait_for_context(run)


async def test_invalid_request_error_names_its_cause(app, client, tmp_path):
    await app.deploy(WORK)
    (file := tmp_path / "secret.json").write_text(json.dumps(build_sequence("secret")))
    start = '{"definitionID": "work", "context": {"a": %s}}'
    for path, body, status, cause in [
        ("/instances", start % '1, "a": 2', 400, 'duplicate key "a"'),
        ("/instances", start % "NaN", 400, "not a JSON number"),
        ("/instances", start % "1e999", 400, "not a JSON number"),
        ("/instances", start % '"\\ud800"', 400, "surrogate"),
        ("/instances", start % ("[" * 150 + "]" * 150), 400, "nested"),
        ("/instances", "[" * 500_000, 400, "nested"),
        ("/instances", "{", 400, "not JSON"),
        ("/instances", '{"definitionId": "work"}', 400, "definitionID"),
        ("/instances", '{"definitionID": "none"}', 404, "none"),
        ("/jobs/lease", '{"taskTypes": ["work"], "most": "1"}', 400, "most"),
        ("/instances/%ff/cancel", "", 400, "UTF-8"),
        ("/instances/none/submit", "", 404, "none"),
        ("/definitions", json.dumps(str(file)), 400, "the definition itself"),
        ("/definitions", json.dumps(WORK | {"edges": []}), 422, "start"),
        ("/nothing", "", 404, "Not Found"),
        ("/inbox", "", 405, "Not Allowed"),
    ]:
        response = await client.post(API + path, content=body)
        assert read_problem(response)[0] == status and cause in response.text.replace('\\"', '"'), response.text
    for query, cause in [
        ("stat=FAILED", '"stat"'),
        ("state=BORED", "state: "),
        ("definitionID=", "definitionID: "),
        ("limit=0", "limit: "),
        ("limit=1&limit=2", "limit is given more than once"),
        ("cursor=x", "cursor"),
    ]:
        response = await client.get(f"{API}/instances?{query}")
        assert read_problem(response) == (400, "InvalidValue") and cause in response.json()["detail"]
    assert [deployment.id for deployment in await app.deployments()] == ["work"]
    assert (await app.instances()).items == []


@pytest.mark.parametrize(
    "request_tail",
    [b"content-length: 9000000000\r\n\r\n", b"transfer-encoding: chunked\r\n\r\nfffffff\r\n" + b" " * 70_000],
    ids=["declared", "chunked"],
)
async def test_oversized_body_is_rejected_before_it_is_fully_received(serve, token, request_tail):
    served = await serve(tp.create_server(tp.App("memory://", limits=tp.Limits(value_bytes=1000)), token=token))
    reader, writer = await asyncio.open_connection(*served.url.removeprefix("http://").split(":"))
    writer.write(
        f"POST {API}/instances HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\n".encode() + request_tail
    )
    assert (await reader.readline()).startswith(b"HTTP/1.1 413")
    writer.close()


async def test_database_failure_returns_503(app, client, rows):
    await app.deploy(WORK)
    with rows.fail_commits():
        assert read_problem(await client.post(f"{API}/instances", json={"definitionID": "work"})) == (503, "StoreError")


async def test_long_poll_ends_on_disconnect_or_shutdown(app, serve, token, monkeypatch):
    server, polls, lease = tp.create_server(app, token=token), [], app.jobs.lease

    async def record_lease(*args, **options):
        polls.append(asyncio.current_task())
        return await lease(*args, **options)

    monkeypatch.setattr(app.jobs, "lease", record_lease)
    async with (await serve(server)).client() as client:
        disconnected_poll = asyncio.create_task(post_json(client, "/jobs/lease", taskTypes=["work"], wait=TIMEOUT_S))
        await wait_until(lambda: polls)
        disconnected_poll.cancel()
        await wait_until(polls[0].cancelled)
        await deploy_and_start(app, build_sequence(a=build_task()))
        assert len(await lease("work")) == 1

        drained_poll = asyncio.create_task(post_json(client, "/jobs/lease", taskTypes=["work"], wait=TIMEOUT_S))
        await wait_until(lambda: len(polls) == 2)
        server.drain()
        assert await drained_poll == {"jobs": []} and polls[1].cancelled()
        await post_json(client, "/jobs/lease", 503, taskTypes=["work"])
        assert (await client.get("/healthz")).status_code == 503


async def test_head_returns_get_headers_without_body(served, client):
    async with served.client(token=False) as anonymous:
        head, get = await anonymous.head("/healthz"), await anonymous.get("/healthz")
        assert (head.status_code, head.content, head.headers["content-length"]) == (200, b"", str(len(get.content)))
        assert (await anonymous.head("/api/v1/instances")).status_code == 401
    assert (await client.head("/api/v1/instances")).status_code == 200
    assert (await client.head("/api/v1/instances/none")).status_code == 404


async def test_webhook_is_applied_once_and_requires_valid_signature(app, serve, token):
    sink = await Sink().listen()
    app.outbox.post_to("partner", sink.url, types="case.external.waiting")
    served = await serve(tp.create_server(app, token=token))
    run, second, other = runs = [await deploy_and_start(app, SIGNING) for _ in range(3)]
    url, second_url, other_url = [f"{API}/webhooks/{(await item.instance()).waiting[0].wait.key}" for item in runs]
    signer, body = await app.outbox.signer(inbound=True), b'{"signed": true}'
    outbox_request, *_ = await wait_until(lambda: sink.requests)
    sink.close()
    valid_headers = signer.sign("evt-1", body)
    async with served.client(token=False) as client:
        for content, headers in [
            (body, {}),
            (body + b" ", valid_headers),
            (b"\xff", valid_headers),
            (body, tp.OutboxSigner(tp.OutboxSigner.new_secret()).sign("evt-1", body)),
            (body, (await app.outbox.signer("partner")).sign("evt-1", body)),
            (body, signer.sign("evt-1", body, datetime.now(UTC) - timedelta(hours=1))),
            *((body, valid_headers | {"webhook-timestamp": value}) for value in ("inf", "nan", "9" * 400, "-1e18")),
            *((body, valid_headers | {"webhook-signature": value}) for value in ("v1", "v1,!", "a,b,c", b"v1,\xe9")),
            (
                outbox_request.body,
                {name: value for name, value in outbox_request.headers.items() if name.startswith("webhook-")},
            ),
        ]:
            assert read_problem(await client.post(url, content=content, headers=headers)) == (401, "InvalidSignature")
        await app.send("unrelated", id="evt-1")
        responses = await asyncio.gather(*(client.post(url, content=body, headers=valid_headers) for _ in range(3)))
        assert sorted(response.json()["applied"] for response in responses) == [False, False, True]
        assert await wait_for_context(run) == {"answer": {"signed": True}}
        for expected in (True, False):
            assert (await client.post(second_url, content=body, headers=valid_headers)).json() == {"applied": expected}
        assert await wait_for_context(second) == {"answer": {"signed": True}}
        assert read_problem(await client.post(url, content=body, headers=signer.sign("evt-2", body))) == (
            409,
            "StaleTrigger",
        )
    async with served.client() as client:
        assert await post_json(client, f"/waits/{other_url.rpartition('/')[2]}/resolve", payload=1) == {"applied": True}
    assert await wait_for_context(other) == {"answer": 1}


async def test_dead_lettered_events_are_listed_and_resent(app, serve, token):
    received_ids = []

    @app.on("instance.completed", retry=tp.Retry(attempts=1))
    async def audit(event):
        received_ids.append(event.id)
        assert len(received_ids) > 1

    async with (await serve(tp.create_server(app, token=token))).client() as client:
        await deploy_and_start(app, build_sequence())

        async def list_dead_lettered():
            return (await get_json(client, "/outbox/events", givenUp=True))["items"]

        [failed] = await wait_until(list_dead_lettered)
        assert await post_json(client, "/outbox/resend", receiver="audit") == {"count": 1}
        await wait_until(lambda: received_ids == [failed["id"]] * 2)


async def test_options_lists_every_method_of_path(client):
    for path, expected in {
        "/instances": "GET, HEAD, OPTIONS, POST",
        "/definitions": "GET, HEAD, OPTIONS, POST",
        "/messages": "GET, HEAD, OPTIONS, POST",
        "/instances/x/cancel": "OPTIONS, POST",
    }.items():
        response = await client.options(API + path)
        assert (response.status_code, response.headers["allow"]) == (204, expected), path
