import asyncio
import contextlib
import logging
import os
import ssl
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

import towpath as tp
from tests.support.certificates import create_self_signed_certificate
from tests.support.postgres import ScratchPostgres, find_free_port, get_unprivileged_user_options
from towpath.storage.postgres.address import Address

PASSWORD = "hush@/:#?[ ]+&é%word"
QUOTED_PASSWORD = quote(PASSWORD, safe="")


@pytest.fixture(autouse=True)
def clear_postgres_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def server(postgres):
    """Over TCP, the role `shop` needs TLS and its password."""
    with ScratchPostgres(fsync="off") as server:
        server.execute(f"CREATE ROLE shop LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        server.execute("ALTER SYSTEM SET ssl = on")
        server.crash()
        for name in "server", "untrusted":
            create_self_signed_certificate(server.data, name, **get_unprivileged_user_options())
        (server.data / "pg_hba.conf").write_text("local all all trust\nhostssl all shop 127.0.0.1/32 scram-sha-256\n")
        server.start()
        yield server


def format_url(url, server):
    host_port = f"127.0.0.1:{server.port}"
    directories = {
        "data": server.data,
        "socket": server.directory,
        "quoted_socket": quote(str(server.directory), safe=""),
    }
    return url.format(
        raw=PASSWORD,
        quoted=QUOTED_PASSWORD,
        host_port=host_port,
        port=server.port,
        closed=find_free_port(),
        **directories,
    )


async def list_deployments(url):
    async with tp.App(url, work=False) as app:
        return await app.deployments()


@pytest.mark.parametrize(
    "url",
    [
        "postgres://shop:{quoted}@{host_port}/postgres",
        "postgresql://shop:{raw}@{host_port}/postgres?sslmode=require",
        "postgresql+psycopg://shop:{quoted}@{host_port}/postgres?keepalives=1&channel_binding=prefer",
        "postgresql+asyncpg://shop:{quoted}@{host_port}/postgres?ssl=require",
        "postgresql://{host_port}/postgres?user=shop&password={quoted}&connect_timeout=20",
        "postgresql://shop:{quoted}@{host_port}/postgres?sslmode=verify-full&sslrootcert={data}/server.crt",
        "postgresql://shop:{quoted}@127.0.0.1:{closed},{host_port}/postgres",
        "postgresql://shop@/postgres?host={socket}&port={port}",
        "postgresql://shop@{quoted_socket}:{port}/postgres",
        "postgresql://shop:{quoted}@{host_port}/postgres?sslmode=require&channel_binding=require",
        "postgresql://shop:{quoted}@localhost:{port}/postgres?channel_binding=require",
        "postgresql://shop:{quoted}@{host_port}/postgres?require_auth=md5,scram-sha-256",
        "postgresql://shop:{quoted}@{host_port}/postgres?require_auth=!password,!none",
        "postgresql://shop@/postgres?host={socket}&port={port}&require_auth=none",
        "postgresql://shop:{quoted}@/postgres?host={host_port}&host=127.0.0.1:{closed}",
        "postgresql://shop:{quoted}@/postgres?host=127.0.0.1&port={port}&host=127.0.0.1&port={closed}",
        "postgresql://shop:{quoted}@/postgres?host=127.0.0.1,127.0.0.1&port={closed},{port}&load_balance_hosts=random",
        "postgresql://nobody:wrong@127.0.0.1:{closed}/x?port={port}&user=shop&password={quoted}&dbname=postgres",
        "postgresql://shop:{quoted}@db.invalid:{port}/postgres?hostaddr=127.0.0.1",
        "postgresql://shop:{quoted}@{host_port}/postgres?target_session_attrs=prefer-standby",
    ],
)
async def test_valid_url_connects(server, url):
    assert await list_deployments(format_url(url, server)) == []


async def test_environment_supplies_options_missing_from_the_url(server, monkeypatch):
    variables = {"HOST": "127.0.0.1", "PORT": server.port, "USER": "shop", "PASSWORD": PASSWORD, "DATABASE": "postgres"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    assert await list_deployments("postgresql://") == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://shop:{raw}x@{host_port}/postgres", "password authentication failed"),
        ("postgresql://shop:{raw}@127.0.0.1:{closed}/postgres", "Connect call failed"),
        ("postgresql://shop:{raw}@{host_port}/absent", '"absent" does not exist'),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslmode=disable", "no encryption"),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslmode=sure", "sslmode"),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslmode=verify-full&sslrootcert={data}/untrusted.crt", "verify"),
        ("postgresql://shop:{raw}@{host_port}/postgres?shcema=a", "shcema"),
        ("postgresql://shop:{raw}@{host_port}/postgres?schema=A-b", "lower-case"),
        ("postgresql://shop:{raw}x@{host_port}/postgres?channel_binding=require", "password authentication failed"),
        ("postgresql://shop@{host_port}/postgres?channel_binding=require", "none was given"),
        ("postgresql://shop:{raw}@{host_port}/postgres?channel_binding=requir", "channel_binding.*one of"),
        ("postgresql://shop:{raw}@{host_port}/postgres?require_auth=md5,!none", "require_auth.*prefix"),
        ("postgresql://shop:{raw}@{host_port}/postgres?require_auth=md5", "'scram-sha-256', which require_auth"),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslrootcert=system", "verify"),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslrootcert=system&sslmode=require", "use verify-full"),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslrootcert={data}/server.crt", "no effect with sslmode=prefer"),
        (
            "postgresql://shop:{raw}@{host_port}/postgres?sslmode=require&sslrootcert=absent.crt",
            "absent.crt.*not exist",
        ),
        ("postgresql://shop:{raw}@{host_port}/postgres?sslmode:require", "name=value"),
        ("postgresql://shop:{raw}@{host_port}/postgres?service=absent", "service 'absent' is not defined"),
        (
            "postgresql://shop:{raw}@db.invalid:{port}/postgres"
            "?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={data}/server.crt",
            "not valid for 'db.invalid'",
        ),
        ("postgresql://shop:{raw}@127.0.0.1:99999/postgres", "port"),
        ("postgresql://shop:hush?a=word@{host_port}/postgres", "%3F"),
        ("postgresql://{host_port}/postgres?password=hush@word", "%40"),
        ("postgresql://shop:hushword/postgres", "must have the form"),
        ("postgresql:/shop:hushword@{host_port}/postgres", "as a URL"),
        ("shop:hushword@{host_port}/postgres", "as a URL"),
        ("host=127.0.0.1 password = hushword", "as a URL"),
        ("mysql://shop:hushword@{host_port}/shop", "'mysql'"),
    ],
)
async def test_a_bad_url_names_the_cause_and_never_the_password(server, caplog, url, cause):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(tp.TowpathError, match=cause) as raised:
        await list_deployments(format_url(url, server))
    output = "".join(traceback.format_exception(raised.value)) + repr(raised.value) + caplog.text
    assert "hush" not in output and "%word" not in output


def test_no_repr_shows_the_password():
    url = f"postgresql://shop:{PASSWORD}@127.0.0.1/shop?sslpassword=hush"
    app = tp.App(url)
    assert "hush" not in repr([app, vars(app), Address.parse(url)])


def test_plus_in_password_option_is_not_decoded_as_space():
    assert Address.parse("postgresql://127.0.0.1/shop?password=a+b").options["password"] == "a+b"


async def test_sslrootcert_system_verifies_against_the_default_roots(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.data / "server.crt"))
    url = format_url(
        "postgresql://shop:{quoted}@{host_port}/postgres?sslrootcert=system&channel_binding=require", server
    )
    assert await list_deployments(url) == []
    with pytest.raises(tp.StoreError, match="not valid for 'localhost'"):
        await list_deployments(url.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize("source", ["url", "environment", "service"])
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("channel_binding", "require", "channel_binding=require needs scram-sha-256.*'none'"),
        ("require_auth", "scram-sha-256", "'none', which require_auth does not allow"),
        ("require_auth", "!none", "'none', which require_auth does not allow"),
        ("sslmode", "require", "rejected SSL"),
        ("requiressl", "1", "rejected SSL"),
        ("sslrootcert", "system", "rejected SSL"),
        ("gssencmode", "require", "set gssencmode=disable"),
        ("requirepeer", "postgres", "does not support requirepeer"),
        ("sslcertmode", "require", "does not support sslcertmode"),
        ("sslcrldir", "revoked", "does not support sslcrldir"),
    ],
)
async def test_security_setting_is_enforced_or_rejected(postgres_url, monkeypatch, source, name, value, cause):
    """This server has no TLS and asks for no password."""
    if source == "url":
        postgres_url += f"&{name}={value}"
    elif source == "environment":
        monkeypatch.setenv("PG" + name.upper().replace("_", ""), value)
    else:
        Path("services.conf").write_text(f"[other]\nport=1\n[shop]\n# Comment\nuser=postgres\n  {name}={value}\n")
        monkeypatch.setenv("PGSERVICEFILE", "services.conf")
        monkeypatch.setenv("PGSERVICE", "shop")
    with pytest.raises(tp.TowpathError, match=cause):
        await list_deployments(postgres_url)


async def test_url_overrides_service_file_which_overrides_environment(server, monkeypatch):
    Path("services.conf").write_text(f"[shop]\nhost=127.0.0.1\nport={server.port}\nuser=shop\ndbname=absent\n")
    Path("passwords").write_text(f"127.0.0.1:{server.port}:*:shop:secret\n")
    Path("passwords").chmod(0o600)
    environment = {"SERVICEFILE": "services.conf", "USER": "nobody", "PASSFILE": "passwords"}
    for name, value in (environment | {"CHANNELBINDING": "require"}).items():
        monkeypatch.setenv(f"PG{name}", value)
    with pytest.raises(tp.StoreError, match='password authentication failed for user "shop"'):
        await list_deployments("postgresql:///postgres?service=shop")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert await list_deployments("postgresql:///postgres?service=shop") == []


async def test_channel_binding_detects_a_proxy_that_terminates_tls(server):
    incoming_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    incoming_tls.load_cert_chain(server.data / "untrusted.crt", server.data / "untrusted.key")
    outgoing_tls = ssl.create_default_context(cafile=server.data / "server.crt")

    async def copy_stream(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve_client(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        to_server.write(await from_client.readexactly(8))
        response = await from_server.readexactly(1)
        await to_server.start_tls(outgoing_tls, server_hostname="127.0.0.1")
        to_client.write(response)
        await to_client.start_tls(incoming_tls)
        await asyncio.gather(copy_stream(from_client, to_server), copy_stream(from_server, to_client))

    async with await asyncio.start_server(serve_client, "127.0.0.1", 0) as proxy:
        url = f"postgresql://shop:{QUOTED_PASSWORD}@127.0.0.1:{proxy.sockets[0].getsockname()[1]}/postgres?sslmode=require"
        assert await list_deployments(url) == []
        with pytest.raises(tp.StoreError, match="channel binding check failed"):
            await list_deployments(f"{url}&channel_binding=require")
