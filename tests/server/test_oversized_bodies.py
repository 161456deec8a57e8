"""urllib sends its whole body before it reads the response, so it fails if the server closes the connection early."""

import asyncio
import urllib.error
import urllib.request
from itertools import repeat

import pytest
from fastapi import FastAPI

import towpath as tp
from tests.support.http_api import API

MEGABYTE = b" " * 1_000_000


def post_body(url, body, headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        opener.open(urllib.request.Request(url, body, headers), timeout=60)
    with caught.value as response:
        assert response.read()
        return response.code


@pytest.fixture(params=["", "/flows"], ids=["standalone", "mounted"])
async def base_url(request, serve, token):
    asgi = server = tp.create_server(tp.App("memory://"), token=token)
    if request.param:
        asgi = FastAPI(lifespan=server.lifespan)
        asgi.mount(request.param, server)
        asgi.middleware("http")(lambda request, call_next: call_next(request))
    return (await serve(asgi)).url + request.param


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_client_receives_rejection_of_oversized_body(base_url, token, is_chunked):
    bearer = {"authorization": f"Bearer {token}"}
    for path, megabytes, headers, expected_status in [
        (f"{API}/instances", 9, bearer, 413),
        (f"{API}/definitions", 100, bearer, 413),
        ("/inbox", 30, bearer, 413),
        ("/login", 9, {}, 413),
        (f"{API}/instances", 9, {}, 401),
    ]:
        length = {} if is_chunked else {"content-length": str(megabytes * len(MEGABYTE))}
        status = await asyncio.to_thread(post_body, base_url + path, repeat(MEGABYTE, megabytes), headers | length)
        assert status == expected_status, path


async def test_endless_anonymous_body_is_disconnected(base_url):
    chunks = iter([MEGABYTE] * 200)
    with pytest.raises(urllib.error.URLError):
        await asyncio.to_thread(post_body, f"{base_url}{API}/instances", chunks, {})
    assert len(list(chunks)) > 100
