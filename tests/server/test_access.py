import re

import pytest
from lxml import html

import towpath as tp
from tests.nodes.test_action_data import CLAIM, build_claim
from tests.support.flows import deploy_and_start, list_history_entries
from tests.support.http_api import API, REVIEW, read_problem

HTML = {"accept": "text/html"}


@pytest.fixture
def db_url():
    return "memory://"


def authenticate(request):
    name = request.cookies.get("user")
    return name and tp.Identity(name, roles=["admin"] if name == "root" else [])


async def test_identity_without_role_is_denied_every_route_except_its_user_tasks(app, serve):
    server = tp.create_server(app, authenticate=authenticate)
    routes = {(method, re.sub(r"{.*?}", "x", route.path)) for route in server.routes.routes for method in route.methods}
    assert len(routes) > 60
    async with (await serve(server)).client(token=False) as client:
        await deploy_and_start(app, REVIEW, id="x")

        async def find_allowed_routes(name):
            headers = {"cookie": f"user={name}"}
            return {route for route in routes if (await client.request(*route, headers=headers)).status_code != 403}

        assert await find_allowed_routes("ann") == {
            *((method, path) for method in ("GET", "HEAD") for path in ("/healthz", f"{API}/inbox", "/static/x")),
            *(("OPTIONS", path) for path in ("/healthz", f"{API}/webhooks/x")),
            ("GET", "/inbox"),
            *(("POST", path) for path in ("/inbox", f"{API}/instances/x/act", f"{API}/webhooks/x")),
        }
        assert (await app.run("x").instance()).state == "WAITING"
        assert await find_allowed_routes("root") == routes
        for path in ("/inbox/%2e%2e/metrics", "/static/%2e%2e%2fmetrics", "//metrics/", f"{API}/instances/x%2Fact"):
            response = await client.get(f"{client.base_url}{path}", headers={"cookie": "user=ann"})
            assert response.status_code in (403, 404), path


async def test_identity_without_role_cannot_act_for_others_or_appoint_itself(app, serve):
    served = await serve(tp.create_server(app, authenticate=authenticate))
    run = await deploy_and_start(app, build_claim(), CLAIM, id="claim")
    async with served.client(token=False, cookies={"user": "ann"}) as client:
        [item] = (await client.get(f"{API}/inbox")).json()["items"]
        action = {"ticket": item["ticket"], "action": "complete", "revision": item["revision"]}
        url, data = f"{API}/instances/claim/act", '{"approvers": {"manager": "ann"}}'
        response = await client.post(url, json=action | {"data": {"approvers": {"manager": "ann"}}})
        assert read_problem(response) == (409, "ActionRefused")
        assert (await client.post("/inbox", data=action | {"instance": "claim", "text": data})).status_code == 409
        await run.set_variables({"amount": 41})
        assert read_problem(await client.post(url, json=action)) == (409, "VariablesChanged")
        assert (await client.post(url, json=action | {"revision": None, "data": "Sorry"})).status_code == 204

        assert (await client.get(f"{API}/inbox?assignee=bob")).json()["items"] == []
        page = html.fromstring((await client.get("/inbox?as=bob")).text)
        assert page.xpath("//article") == [] and page.xpath("//a/@href") == ["#content", "/inbox"]
        [review] = (await app.inbox("bob")).items
        response = await client.post(url, json={"ticket": review.ticket, "action": "complete", "actor": "bob"})
        assert read_problem(response) == (409, "ActionRefused")
        existing, missing = [await client.post(f"{API}/instances/{id}/act", json=action) for id in ("claim", "none")]
        assert existing.json() == missing.json()
    assert "Sorry" in [(entry.detail or {}).get("data") for entry in await list_history_entries(run, "NODE_COMPLETED")]


@pytest.mark.parametrize("arguments", [(None, ["finance"]), ("",), (" ",), ("ann", [], ["root"])])
async def test_invalid_identity_is_rejected(app, serve, arguments):
    with pytest.raises(tp.InvalidValue):
        tp.Identity(*arguments)
    served = await serve(tp.create_server(app, authenticate=lambda request: tp.Identity(*arguments)))
    async with served.client(token=False) as client:
        assert read_problem(await client.get(f"{API}/inbox")) == (401, "Unauthorized")
        response = await client.get("/inbox", headers=HTML)
        assert (response.status_code, response.headers["content-type"]) == (401, "text/html; charset=utf-8")


@pytest.mark.parametrize("is_host_first", [True, False])
async def test_end_of_host_session_does_not_grant_token_rights(app, serve, token, is_host_first):
    served = await serve(tp.create_server(app, token=token, authenticate=authenticate))
    async with served.client(token=False, cookies={"user": "ann"} if is_host_first else {}) as browser:
        await browser.get(served.login_link)
        if not is_host_first:
            assert (await browser.get("/metrics")).status_code == 200
            browser.cookies["user"] = "ann"
            assert (await browser.get("/metrics")).status_code == 403
        del browser.cookies["user"]
        assert (await browser.get("/metrics")).status_code == 401


async def test_exception_of_hook_is_logged_without_its_text(app, serve, caplog):
    def raise_with_password(request):
        raise ConnectionError("cannot reach ldap://towpath:s3cr3t@directory.example")

    async with (await serve(tp.create_server(app, authenticate=raise_with_password))).client(token=False) as client:
        response = await client.get(f"{API}/inbox")
    assert response.status_code == 500
    assert "ConnectionError at " in caplog.text
    assert "s3cr3t" not in caplog.text + response.text
