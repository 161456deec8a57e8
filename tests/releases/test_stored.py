"""The data that each release has stored is fully readable, and its instances run to completion."""

import json
import sqlite3
from collections import defaultdict

import psycopg
import pytest

import towpath as tp
from tests.releases.write import DAY_MS, RELEASES, WRITTEN_MS, create_app, create_ports_engine
from tests.support.rows import Rows


def test_there_is_a_release():
    assert RELEASES


async def test_instances_that_wait_at_every_node_type_finish(stored_url):
    now_ms, wait_tokens = WRITTEN_MS, []
    app = create_app(stored_url, lambda: now_ms)
    app.on("case.external.waiting", name="partner")(lambda event: wait_tokens.append(event.data["token"]))

    @app.task
    async def later(item=None, big=""):
        return len(big) or item

    @app.task
    async def flaky(job):
        return job.attempt

    @app.task
    async def counted(rounds):
        return rounds + 1

    now_ms += DAY_MS + 1
    async with app:
        order = app.run("order")
        before = await order.instance()
        assert {token.position_node_id for token in before.waiting} == {
            *("job", "remind", "declined", "slow", "retried", "paid", "go", "nap", "review", "callback"),
            *("spawn", "draft", "cool", "optional", "runner", "never", "round"),
        }
        assert ([item.node_id for item in before.incidents], before.requester) == (["stuck"], "clerk")
        await app.session().run_due_work()

        await order.retry(context={"pause": "PT0S"})
        assert (await app.send("paid", key=42, payload="card")).outcome == "delivered"
        [user_task] = (await app.inbox("manager")).items
        await order.act(user_task.ticket, "approve", "fine", actor="manager")
        await app.resume_from_external(*wait_tokens, "answered")
        [draft] = (await app.instances(state="DRAFT")).items
        await app.run(draft.id).submit()
        await app.session().run_due_work()

        ended = await order.instance()
        assert (ended.state, ended.context) == (
            "SUCCEEDED",
            before.context
            | {"job": 4000, "reminders": 1, "retried": 2, "pause": "PT0S", "rounds": 4, "all": [1, 2]}
            | {"paid": "card", "go": "signalled", "early": "kept", "direct": "mail", "review": "fine"}
            | {"callback": "answered", "cooled_minutes": 5, "optional": 4000, "runner": 4000},
        )
        history = await order.history()
        assert (history[0].node_id, history[-1].node_id) == ("start", "end")
        assert sum(entry.type == "ATTEMPT_FAILED" for entry in history) == 2
        assert (await app.run("imported").instance()).context == {"rs": [0, 1, 2], "out": 7}
        assert (await app.run("ended").instance()).context == {"kept": "\x00é"}
        assert [item.state for item in (await app.instances(definition_id="nightly")).items] == ["SUCCEEDED"]
        with pytest.raises(tp.Pruned):
            await app.start("empty", id="pruned")
        with pytest.raises(tp.DuplicateMessage):
            await app.send("early", id="message-1")
    assert Rows(stored_url).count_remaining_work() == {}


async def test_instance_ids_are_unique_after_the_upgrade(stored_url):
    app = create_app(stored_url, lambda: WRITTEN_MS)
    app.work = False
    async with app:
        with pytest.raises((sqlite3.IntegrityError, psycopg.errors.UniqueViolation)):
            Rows(stored_url)("UPDATE tp.instances SET id = 'order', created_ms = 1 WHERE id = 'ended'")


async def test_every_filter_finds_the_stored_instances(stored_url):
    app = create_app(stored_url, lambda: WRITTEN_MS)
    app.work = False

    async def find_ids(**filters):
        return {item.id for item in (await app.instances(**filters)).items}

    async with app:
        instances = [await app.run(id).instance() for id in await find_ids()]
        ids_by_node = defaultdict(set)
        for instance in instances:
            for token in instance.tokens.values():
                ids_by_node[token.position_node_id.partition("#")[0]].add(instance.id)
        assert {"job", "nap", "review", "stuck", "both", "each"} < ids_by_node.keys()
        assert {node_id: await find_ids(node_id=node_id) for node_id in ids_by_node} == ids_by_node
        assert (
            await find_ids(requester="clerk")
            == {item.id for item in instances if item.requester == "clerk"}
            > {"order"}
        )
        assert await find_ids(with_incidents=True) == {"order"}
        assert await find_ids(ended_after=WRITTEN_MS, ended_before=WRITTEN_MS + 1, id_prefix="e") == {"ended"}
        version = (await app.run("imported").instance()).definition_version
        assert await find_ids(definition_version=version, created_after=WRITTEN_MS) == {"imported"}


async def test_an_instance_in_a_users_own_storage_finishes(release):
    stored = json.loads((release / "ports.json").read_text())
    storage, log = (
        tp.InMemStateStorage.from_json(stored["instances"]),
        tp.InMemActivityLogStorage.from_json(stored["log"]),
    )
    instance_id = stored["instances"][0]["id"]
    tickets = [token.ticket for token in (await storage.load(instance_id)).waiting]
    engine = create_ports_engine(storage, log, tp.InMemWorkflowRegistry.from_json(stored["definitions"]), tickets)
    for result in "abc":
        await engine.on_task_completed(instance_id, tickets.pop(), result)
    ended = await storage.load(instance_id)
    assert (ended.state, ended.context) == ("SUCCEEDED", {"rs": ["a", "b", "c"], "out": 7})


async def test_stored_instances_can_be_labeled(stored_url):
    async with create_app(stored_url, lambda: WRITTEN_MS) as app:
        await app.session().run_due_work()
        for id in ("order", "ended"):
            before = await app.run(id).instance()
            await app.run(id).set_labels(customer=id)
            after = await app.run(id).instance()
            assert (after.labels, after.state, after.context) == ({"customer": id}, before.state, before.context)
            assert [item.id for item in (await app.instances(labels={"customer": id})).items] == [id]
