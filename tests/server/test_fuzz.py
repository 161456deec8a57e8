"""Schemathesis against the OpenAPI document. For a long run, set TOWPATH_FUZZ_EXAMPLES=200 and TOWPATH_FUZZ_SEED."""

import asyncio
import logging
import os
import subprocess
import sys

import pytest

from tests.support.flows import deploy_and_start
from tests.support.http_api import API, REVIEW, SIGNING, WORK

CHECKS = "not_a_server_error,ignored_auth,status_code_conformance,content_type_conformance,response_schema_conformance"

# The hook substitutes existing IDs, or nearly every response would be a 404. It also disables long polls.
HOOKS = """
import random, schemathesis
choose = random.Random(1).choice

@schemathesis.hook
def before_call(context, case, kwargs):
    if "id" in (case.path_parameters or {}) and choose([True, True, False]):
        case.path_parameters["id"] = choose(["work", "review", "signing"])
    if isinstance(case.body, dict):
        case.body.pop("wait", None)
        if "definitionID" in case.body:
            case.body["definitionID"] = choose(["work", case.body["definitionID"]])
"""


@pytest.fixture
def db_url(postgres_url):
    """Use PostgreSQL, because it rejects more values than SQLite."""
    return postgres_url


async def test_routes_require_authentication_and_conform_to_openapi(app, served, tmp_path, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    for definition in (WORK, REVIEW, SIGNING):
        await deploy_and_start(app, definition, id=definition["id"])
    (tmp_path / "hooks.py").write_text(HOOKS)
    examples = os.environ.get("TOWPATH_FUZZ_EXAMPLES")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}{API}/openapi.json", "--url", served.url]
    command += ["--header", f"Authorization: Bearer {served.token}", "--checks", CHECKS, "--no-color"]
    command += ["--seed", os.environ.get("TOWPATH_FUZZ_SEED", "1"), "--max-examples", examples or "3"]
    command += ["--phases", "coverage,fuzzing" if examples else "fuzzing", "--suppress-health-check", "all"]
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks.py", "NO_PROXY": "127.0.0.1"}
    process = await asyncio.to_thread(
        subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    print(process.stdout, process.stderr)
    assert process.returncode == 0
    requests = [record.args for record in caplog.records if record.name == "uvicorn.access"]
    assert any("/instances/work" in path and status < 300 for _, _, path, _, status in requests), "the hook did not run"
