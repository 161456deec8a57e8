"""Release 0.1.0 imported event subprocesses as nested SCOPEs with a WAIT. Instances in that form still finish.

Each store was written by 0.1.0 and has four instances of `claim.bpmn`, which are identified by their variable `key`:

- `subscribed` has received no event, and has the job `assess`.
- `concurrent` has received a `note`, and has the jobs `assess` and `file`.
- `flow_ended` is like `concurrent` after `assess` has completed, so a token is at the generated WAIT.
- `interrupted` is like `concurrent` after a `withdraw` message, and has only the job `close`.
"""

import json
from pathlib import Path

import pytest

import towpath as tp
from tests.releases.write import WRITTEN_MS, create_app
from tests.support.builder_driver import EngineHarness, create_handler_registry
from tests.support.rows import Rows

TASK_TYPES = ("assess", "file", "close", "report")
EXPECTED_JOBS_BY_EVENT = {
    None: {
        "subscribed": ["assess"],
        "concurrent": ["assess", "file"],
        "flow_ended": ["file"],
        "interrupted": ["close"],
    },
    "note": {
        "subscribed": ["assess", "file"],
        "concurrent": ["assess", "file", "file"],
        "flow_ended": ["file", "file"],
        "interrupted": ["close"],
    },
    "withdraw": {key: ["close"] for key in ("subscribed", "concurrent", "flow_ended", "interrupted")},
}
START_EVENT_IDS = {"note": "noted", "withdraw": "withdrawn"}


@pytest.fixture
def release():
    return Path(__file__).parent / "lowered_event_subprocess" / "0.1.0"


@pytest.mark.parametrize("message", EXPECTED_JOBS_BY_EVENT)
async def test_instances_in_database_finish_after_file_is_deployed_again(stored_url, release, message):
    expected_jobs = EXPECTED_JOBS_BY_EVENT[message]
    app, actual_jobs = create_app(stored_url, lambda: WRITTEN_MS), {key: [] for key in expected_jobs}
    for task_type in TASK_TYPES:

        @app.task(task_type)
        async def record_job(job: tp.Job):
            actual_jobs[job.context["key"]].append(job.node_id)

    async with app:
        await app.deploy(release.parent / "claim.bpmn")
        for key in ("subscribed", "concurrent", "flow_ended") if message else ():
            assert (await app.send(message, key=key)).outcome == "delivered"
        await app.session().run_due_work()
        for key in expected_jobs:
            instance = await app.run(key).instance()
            assert (instance.state, instance.context) == ("SUCCEEDED", {"key": key})
    assert {key: sorted(jobs) for key, jobs in actual_jobs.items()} == expected_jobs
    assert Rows(stored_url).count_remaining_work() == {}


async def load_instance(release, key):
    """Return an `EngineHarness` on the stored `StateStorage` that addresses the instance with `key`."""
    stored = json.loads((release / "ports.json").read_text())
    harness = EngineHarness(
        storage=tp.InMemStateStorage.from_json(stored["instances"]),
        definition_registry=tp.InMemWorkflowRegistry.from_json(stored["definitions"]),
        node_handlers=create_handler_registry(),
    )
    instances = [await harness.storage.load(instance["id"]) for instance in stored["instances"]]
    [harness.id] = [instance.id for instance in instances if instance.context["key"] == key]
    return harness


async def complete_jobs(harness):
    """Complete every job, assert that the instance has then succeeded, and return the node IDs of the jobs."""
    node_ids = sorted(node_id for node_id in await harness.waiting() if node_id in TASK_TYPES)
    for node_id in node_ids:
        await harness.engine.on_task_completed(*await harness.get_trigger_target(node_id))
    instance = await harness.instance()
    assert (instance.state, list(instance.context)) == ("SUCCEEDED", ["key"])
    return node_ids


@pytest.mark.parametrize("message", EXPECTED_JOBS_BY_EVENT)
async def test_instances_in_state_storage_finish(release, message):
    for key, expected_jobs in EXPECTED_JOBS_BY_EVENT[message].items():
        harness = await load_instance(release, key)
        assert ("claim.idle" in await harness.waiting()) == (key == "flow_ended")
        if message and key != "interrupted":
            await harness.engine.on_message_received(*await harness.get_trigger_target(START_EVENT_IDS[message]))
        assert await complete_jobs(harness) == expected_jobs


async def test_error_starts_event_subprocess_of_stored_instance(release):
    harness = await load_instance(release, "concurrent")
    await harness.engine.on_task_failed(*await harness.get_trigger_target("assess"), "FRAUD")
    assert await complete_jobs(harness) == ["report"]
