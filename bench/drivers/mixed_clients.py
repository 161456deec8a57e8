"""The same calls through the library, HTTP and the command line."""

import asyncio
import http.client
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple
from urllib.parse import urlencode

import towpath as tp
from bench.drivers.mixed_app import Case
from bench.drivers.protocol import check

TOWPATH = [sys.executable, "-m", "towpath"]
_SIGNED = {"signed": True}


class UserTask(NamedTuple):
    instance_id: str
    ticket: str
    context: dict[str, Any]


def _parse_user_tasks(page: dict[str, Any]) -> list[UserTask]:
    return [UserTask(item["instanceID"], item["ticket"], item["context"]) for item in page["items"]]


class LibraryClient:
    def __init__(self, app: tp.App) -> None:
        self._app = app

    async def start(self, case: Case) -> None:
        await self._app.start(case.definition_id, case.context, id=case.id)

    async def inbox(self, actor: str, groups: Sequence[str]) -> list[UserTask]:
        page = await self._app.inbox(actor, groups)
        return [UserTask(item.instance_id, item.ticket, item.context) for item in page.items]

    async def act(self, task: UserTask, action: str, data: Any, actor: str, groups: Sequence[str]) -> None:
        await self._app.run(task.instance_id).act(task.ticket, action, data, actor, groups)

    async def resume(self, token: str) -> None:
        await self._app.resume_from_external(token, _SIGNED)

    async def show(self, id: str) -> dict[str, Any]:
        return (await self._app.run(id).instance()).context

    async def list(self) -> int:
        return len((await self._app.instances(limit=20)).items)


class HttpClient:
    """A connection for each thread. httpx would take more processor time than the server does."""

    def __init__(self, address: str, token: str, signer: tp.OutboxSigner, threads: Executor) -> None:
        self._address, self._signer, self._threads = address, signer, threads
        self._bearer = {"authorization": f"Bearer {token}"}
        self._local = threading.local()

    async def start(self, case: Case) -> None:
        await self._post("/instances", definitionID=case.definition_id, context=case.context, id=case.id)

    async def inbox(self, actor: str, groups: Sequence[str]) -> list[UserTask]:
        return _parse_user_tasks(
            await self._call("/inbox?" + urlencode({"assignee": actor, "group": groups}, doseq=True))
        )

    async def act(self, task: UserTask, action: str, data: Any, actor: str, groups: Sequence[str]) -> None:
        path = f"/instances/{task.instance_id}/act"
        await self._post(path, ticket=task.ticket, action=action, data=data, actor=actor, groups=groups)

    async def resume(self, token: str) -> None:
        body = json.dumps(_SIGNED).encode()
        await self._call(f"/webhooks/{token}", body, self._signer.sign(token, body))

    async def show(self, id: str) -> dict[str, Any]:
        return (await self._call(f"/instances/{id}"))["context"]

    async def list(self) -> int:
        return len((await self._call("/instances?limit=20"))["items"])

    async def _post(self, path: str, **fields: Any) -> None:
        await self._call(path, json.dumps(fields).encode())

    async def _call(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> Any:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._request, path, body, headers or self._bearer)

    def _request(self, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        if not (connection := getattr(self._local, "connection", None)):
            connection = self._local.connection = http.client.HTTPConnection(self._address, timeout=60)
        connection.request("POST" if body else "GET", f"/api/v1{path}", body, headers)
        response = connection.getresponse()
        content = response.read()
        check(f"{path} answers {content[:200]!r}: the class of its status", response.status // 100, 2)
        return json.loads(content) if content else None


class CommandLineClient:
    def __init__(self, url: str) -> None:
        self._url = url

    async def start(self, case: Case) -> None:
        await self._run("start", case.definition_id, "--id", case.id, "--context", json.dumps(case.context))

    async def inbox(self, actor: str, groups: Sequence[str]) -> list[UserTask]:
        return _parse_user_tasks(await self._run("inbox", *_build_actor_options(actor, groups)))

    async def act(self, task: UserTask, action: str, data: Any, actor: str, groups: Sequence[str]) -> None:
        options = [f"--ticket={task.ticket}", "--data", json.dumps(data), *_build_actor_options(actor, groups)]
        await self._run("act", task.instance_id, action, *options)

    async def resume(self, token: str) -> None:
        await self._run("resume", token, "--payload", json.dumps(_SIGNED))

    async def show(self, id: str) -> dict[str, Any]:
        return (await self._run("show", id))["context"]

    async def list(self) -> int:
        return len((await self._run("list", "--limit", "20"))["items"])

    async def _run(self, *arguments: str) -> Any:
        command = [*TOWPATH, *arguments, "--db", self._url, "--json"]
        return json.loads(await asyncio.to_thread(subprocess.check_output, command))


def _build_actor_options(actor: str, groups: Sequence[str]) -> list[str]:
    return ["--actor", actor, *(f"--group={group}" for group in groups)]


Client = LibraryClient | HttpClient | CommandLineClient
