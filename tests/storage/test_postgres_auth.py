"""Mock servers that authenticate in ways that the connection options forbid."""

import asyncio
import contextlib

import pytest

import towpath as tp

OK, CLEARTEXT, MD5, SASL = 0, 3, 5, 10


def encode_request(code, body=b""):
    return b"R" + (len(body) + 8).to_bytes(4) + code.to_bytes(4) + body


@pytest.mark.parametrize(
    ("option", "response", "cause", "expected_reply_count"),
    [
        ("require_auth=scram-sha-256", encode_request(CLEARTEXT), "'password', which require_auth", 0),
        ("require_auth=!md5", encode_request(MD5, b"salt"), "'md5', which require_auth", 0),
        ("channel_binding=require", encode_request(CLEARTEXT), "needs scram-sha-256", 0),
        ("channel_binding=require", encode_request(SASL, b"SCRAM-SHA-256\0\0"), "needs TLS", 0),
        ("require_auth=scram-sha-256", b"Z\0\0\0\5I", "before login", 0),
        ("require_auth=scram-sha-256", encode_request(SASL, b"SCRAM-SHA-256\0\0") + encode_request(OK), "proving", 1),
    ],
)
@pytest.mark.parametrize("sslmode", ["disable", "prefer"])
async def test_forbidden_authentication_sends_no_password(sslmode, option, response, cause, expected_reply_count):
    received = asyncio.Future()

    async def serve_client(reader, writer):
        if sslmode == "prefer":
            await reader.readexactly(8)
            writer.write(b"N")
        await reader.readexactly(int.from_bytes(await reader.readexactly(4)) - 4)
        writer.write(response)
        with contextlib.closing(writer):
            received.set_result(await reader.read())

    async with await asyncio.start_server(serve_client, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        with pytest.raises(tp.StoreError, match=cause):
            await tp.App(f"postgresql://shop:hushword@127.0.0.1:{port}/shop?sslmode={sslmode}&{option}").open(
                work=False
            )
        replies = await received
    assert b"hushword" not in replies and b"md5" not in replies
    assert replies.count(b"p\0\0") == expected_reply_count
