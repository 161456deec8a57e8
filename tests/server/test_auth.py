import asyncio
import logging
import re

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette

import towpath as tp
from tests.support.flows import deploy_and_start, wait_for_context
from tests.support.http_api import API, REVIEW, WORK, read_problem

GUEST = tp.Identity("guest", roles=["admin"])
SIGNAL = {"url": f"{API}/signals", "json": {"name": "go"}}


@pytest.fixture
def db_url(monkeypatch):
    monkeypatch.delenv("TOWPATH_TOKEN", raising=False)
    return "memory://"


async def test_all_routes_except_health_and_webhook_require_token(app, serve, token):
    server = tp.create_server(app, token=token)
    routes = {(method, re.sub(r"{.*?}", "x", route.path)) for route in server.routes.routes for method in route.methods}
    assert len(routes) > 60
    async with (await serve(server)).client(token=False) as client:
        public_paths = {path for method, path in routes if (await client.request(method, path)).status_code != 401}
        assert public_paths == {"/healthz", f"{API}/webhooks/x"}
        assert read_problem(await client.post(f"{API}/webhooks/x")) == (401, "InvalidSignature")
        for path in ("/healthz/%2e%2e/metrics", "/healthz%2f..%2fmetrics", f"{API}/webhooks/%2e%2e/instances", "/none"):
            assert (await client.get(path)).status_code == 401
        for authorization in (b"Bearer", b"Bearer \xe9", f"Bearer {token}x", f"Bearer {token[:-1]}", f"Basic {token}"):
            rejection = await client.get("/metrics", headers={"authorization": authorization})
            assert (
                read_problem(rejection) == (401, "Unauthorized") and rejection.headers["www-authenticate"] == "Bearer"
            )
        assert (await client.get("/metrics", params={"token": token})).status_code == 401
        for response in (rejection, await client.get("/healthz")):
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert response.headers["x-content-type-options"] == "nosniff"


async def test_login_link_sets_expiring_cookie_and_token_is_not_logged(app, served, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "uvicorn.access")
    async with served.client(token=False) as browser:
        page = await browser.get("/login?token=wrong", headers={"accept": "text/html"})
        assert page.status_code == 401 and "<form" in page.text and not browser.cookies
        assert (await browser.post("/login", data={"token": served.token})).status_code == 303
        browser.cookies.clear()
        response = await browser.get(served.login_link)
        assert (response.status_code, response.headers["location"]) == (303, "/")
        cookie = response.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and served.token not in cookie
        assert (await browser.get(f"{API}/instances")).status_code == 200
        log = [record.getMessage() for record in caplog.records if record.name == "uvicorn.access"]
        assert any("/login" in line for line in log) and not any("token" in line for line in log)

        session = cookie.partition(";")[0]
        browser.cookies.clear()
        assert (await browser.get("/metrics", headers={"cookie": session.replace("=", "=9")})).status_code == 401
        assert (await browser.get("/metrics", headers={"cookie": session})).status_code == 200
        database = app.session().database
        later_ms = database.now_ms() + 13 * 3600 * 1000
        monkeypatch.setattr(database, "now_ms", lambda: later_ms)
        assert (await browser.get("/metrics", headers={"cookie": session})).status_code == 401


@pytest.mark.parametrize("hook", [None, lambda request: tp.Identity("clerk", roles=["admin"])], ids=["cookie", "hook"])
async def test_cross_origin_post_is_rejected(app, serve, token, hook):
    served = await serve(tp.create_server(app, token=token, authenticate=hook))
    async with served.client(token=False) as browser:
        if not hook:
            await browser.get(served.login_link)
        for headers, status in [
            ({"sec-fetch-site": "cross-site"}, 403),
            ({"sec-fetch-site": "same-site"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"origin": served.url}, 200),
            ({"sec-fetch-site": "same-origin"}, 200),
            ({"sec-fetch-site": "cross-site", "authorization": f"Bearer {token}"}, 200),
        ]:
            assert (await browser.post(**SIGNAL, headers=headers)).status_code == status, headers


async def test_hook_identity_overrides_actor_in_body(app, serve):
    async def authenticate(request):
        identities = {"clerk": tp.Identity("clerk", ["finance"]), "guest": GUEST, "odd": True, "blank": ""}
        return identities.get(request.cookies.get("user"))

    server = tp.create_server(app, authenticate=authenticate)
    assert server.token is None
    clerk, guest = {"cookie": "user=clerk"}, {"cookie": "user=guest"}
    async with (await serve(server)).client() as client:
        for user, status in (("stranger", 401), ("blank", 401), ("odd", 500)):
            assert read_problem(await client.post(**SIGNAL, headers={"cookie": f"user={user}"}))[0] == status
        await app.deploy(REVIEW)
        await client.post(
            f"{API}/instances", json={"definitionID": "review", "id": "r", "requester": "x"}, headers=guest
        )
        assert (await client.get(f"{API}/inbox?group=finance", headers=guest)).json()["items"] == []
        [item] = (await client.get(f"{API}/inbox", headers=clerk)).json()["items"]
        assert item["requester"] == "guest"
        action = {"ticket": item["ticket"], "action": "approve", "actor": "director", "groups": ["finance"]}
        assert (await client.post(f"{API}/instances/r/act", json=action, headers=guest)).status_code == 409
        assert (await client.post(f"{API}/instances/r/act", json=action, headers=clerk)).status_code == 204
    await wait_for_context(app.run("r"))
    actors = {(entry.detail or {}).get("actor") for entry in await app.run("r").history()}
    assert "clerk" in actors and "director" not in actors


@pytest.mark.parametrize(("framework", "prefix"), [(FastAPI, "/api"), (Starlette, "/a%20b/flows")])
async def test_links_include_mount_prefix(app, serve, token, framework, prefix, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    server = tp.create_server(app, token=token)
    host = framework(lifespan=server.lifespan)
    host.mount(prefix.replace("%20", " "), server)
    served = await serve(host)
    await deploy_and_start(app, WORK)
    async with served.client(token=False) as browser:
        home = await browser.get(server.login_link(prefix), follow_redirects=True)
        assert (home.status_code, home.url.raw_path.decode()) == (200, f"{prefix}/")
        links = re.findall(r'(?:href|src|action)="(/[^"]*)"', home.text)
        assert links and all(link.startswith(f"{prefix}/") for link in links)
        started = await browser.post(f"{prefix}{API}/instances", json={"definitionID": "work", "id": "api/1"})
        assert (await browser.get(started.headers["location"])).json()["id"] == "api/1"
        assert (await browser.get(f"{prefix}{API}/openapi.json")).json()["servers"] == [{"url": prefix}]
    assert not any(token in record.getMessage() for record in caplog.records if record.name == "uvicorn.access")


async def test_hook_receives_normalized_route_path(app, serve):
    server = tp.create_server(app, authenticate=lambda r: None if r.scope["path"] == f"{API}/signals" else GUEST)
    host = Starlette(lifespan=server.lifespan)
    host.mount("/flows", server)
    async with (await serve(host)).client(token=False) as client:
        assert (await client.get(f"/flows{API}/inbox")).status_code == 200
        for path in ("/signals", "//signals", "/signals/", "/%73ignals"):
            assert (await client.post(f"/flows{API}{path}", json={"name": "go"})).status_code in (401, 404)


async def test_unopened_app_returns_503_with_lifespan_hint(app, serve, token):
    host = Starlette()
    host.mount("/flows", tp.create_server(app, token=token))
    async with (await serve(host)).client() as client:
        response = await client.get("/flows/healthz")
    assert response.status_code == 503 and "lifespan=server.lifespan" in response.text


def test_token_is_generated_or_read_from_environment_and_validated(app, monkeypatch):
    assert tp.create_server(app).login_link() != tp.create_server(app).login_link()
    monkeypatch.setenv("TOWPATH_TOKEN", "from+the/environment")
    assert tp.create_server(app).login_link("/x/") == "/x/login?token=from%2Bthe%2Fenvironment"
    for weak_token in ("", "short"):
        with pytest.raises(tp.InvalidValue, match="at least 16"):
            tp.create_server(app, token=weak_token)


async def test_startup_failure_is_reported_without_traceback(tmp_path):
    path = tmp_path / "text.db"
    path.write_text("This is not a database.")
    received, sent = asyncio.Queue(), asyncio.Queue()
    received.put_nowait({"type": "lifespan.startup"})
    await tp.create_server(tp.App(str(path)))({"type": "lifespan"}, received.get, sent.put)
    message = f"SQLite database {path}: file is not a database"
    assert sent.get_nowait() == {"type": "lifespan.startup.failed", "message": message}
