import asyncio
import os
import signal
import subprocess
import sys

import httpx

import towpath as tp
from tests.support.flows import wait_until
from tests.support.http_api import API, WORK

SHOP = """
import asyncio, pathlib, towpath as tp
app = tp.App()

@app.task
async def work():
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return "drained"

lease = app.jobs.lease
app.jobs.lease = lambda *args, **options: pathlib.Path("polling").touch() or lease(*args, **options)
"""


async def test_serve_prints_login_link_and_drains_on_sigterm(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    command = [sys.executable, "-m", "towpath", "serve", "shop:app", "--db", "shop.db", "--port", "0", "--access-log"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TOWPATH_TOKEN": ""}, **pipes) as process:
        try:
            link = httpx.URL(process.stdout.readline().split()[-1])
            assert link.host == "127.0.0.1"
            async with httpx.AsyncClient(base_url=link.join("/"), trust_env=False, timeout=120) as client:
                await client.get(link)
                await client.post(f"{API}/definitions", json=WORK)
                await client.post(f"{API}/instances", json={"definitionID": "work", "id": "one"})
                await client.post(f"{API}/waits/wait-credential/resolve?key=query-credential", json={})
                poll = asyncio.create_task(client.post(f"{API}/jobs/lease", json={"taskTypes": ["no"], "wait": 60}))
                await wait_until(lambda: (tmp_path / "began").exists() and (tmp_path / "polling").exists())
                process.send_signal(signal.SIGTERM)
                assert (await poll).json() == {"jobs": []}
            (tmp_path / "go").touch()
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "/login" in log and link.params["token"] not in log
    assert f"POST {API}/waits/{{token}}/resolve HTTP" in log and "credential" not in log
    async with tp.App(tmp_path / "shop.db", work=False) as app:
        assert (await app.run("one").instance()).context == {"answer": "drained"}


def test_only_serve_requires_server_extra(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["litestar", "uvicorn", "jinja2", "prometheus_client"]))
import towpath, towpath.cli
towpath.App("memory://")
towpath.cli.main(["--help"])
sys.exit(towpath.cli.main(["serve"]))
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "serve" in process.stdout and process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "its `server` extra" in line


def test_every_public_name_loads_without_the_extras():
    blocked = ["litestar", "jinja2", "uvicorn", "prometheus_client", "asyncpg", "redis", "opentelemetry"]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from towpath import *; print(create_server)"
    assert "function create_server" in subprocess.check_output([sys.executable, "-c", program], text=True)
