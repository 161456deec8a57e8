"""`app.instances` and `app.count_instances`, compared with a filter in plain Python."""

import asyncio
import random
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

import towpath as tp
from bench.drivers.console import duplicate_rows, start_seeds
from tests.support.flows import (
    build_event,
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_until,
)
from tests.support.rows import Rows
from towpath.storage.search import scan

START_MS = 1_900_000_000_000
ID_PREFIXES = ["a", "A", "a%", "a_", "ab", "a\\", "é", "e\u0301", "\ud7ff", "\uffff", "😀", "\U0010ffff", "z\U0010ffff"]
REQUESTERS = ["ann", "Ann", "b%", "ö'"]
DEFINITIONS = [
    build_sequence("empty"),
    build_sequence("remote", a=build_task("remote")),
    build_sequence("remote", a=build_task("quick"), b=build_task("remote")),
    build_sequence("running", a=build_task("block")),
    build_sequence("broken", b=build_task("fail")),
    build_sequence("timer", a=build_event("TIMER", timerDuration="P1D")),
    build_sequence("each", b=build_task("block") | {"multiInstance": {"count": 3}}),
    build_parallel("fork", a=build_task("quick"), b=build_event("SIGNAL", signalName="go"), c=build_task("quick")),
]
NODE_IDS = ["a", "b", "c", "join", "end", "b#rounds"]


async def list_ids(app, limit=100, **filters):
    ids, cursor = [], None
    while True:
        page = await app.instances(limit=limit, cursor=cursor, **filters)
        ids += [item.id for item in page.items]
        if (cursor := page.next_cursor) is None:
            return ids


def is_match(instance, ended_ms, filters):
    tests = {
        "state": lambda state: instance.state == state,
        "definition_id": lambda id: instance.definition_id == id,
        "definition_version": lambda version: instance.definition_version == version,
        "with_incidents": lambda _: instance.incidents,
        "labels": lambda labels: labels.items() <= instance.labels.items(),
        "requester": lambda requester: instance.requester == requester,
        "node_id": lambda id: any(token.position_node_id.split("#")[0] == id for token in instance.tokens.values()),
        "id_prefix": instance.id.startswith,
        "created_after": lambda ms: instance.created_ms >= ms,
        "created_before": lambda ms: instance.created_ms < ms,
        "ended_after": lambda ms: ended_ms is not None and ended_ms >= ms,
        "ended_before": lambda ms: ended_ms is not None and ended_ms < ms,
    }
    return all(tests[name](value) for name, value in filters.items())


def generate_labels(generator):
    labels = {"tenant": generator.choices(["x", "X", ""], [8, 1, 1])[0], "tier": str(generator.randrange(3))}
    return {name: value for name, value in labels.items() if generator.random() < 0.7}


def generate_filters(generator, instances):
    sample = generator.choice(instances)
    values = {
        "state": generator.choice([sample.state, sample.state, "DRAFT", "RUNNING"]),
        "definition_id": sample.definition_id,
        "definition_version": sample.definition_version,
        "with_incidents": True,
        "labels": generate_labels(generator),
        "requester": generator.choice(REQUESTERS),
        "node_id": generator.choice(NODE_IDS),
        "id_prefix": sample.id[: generator.randint(1, 3)],
    }
    for name in "created_after", "created_before", "ended_after", "ended_before":
        values[name] = generator.choice(instances).created_ms + generator.randint(-1, 1)
    names = generator.sample(list(values), generator.choice([1, 1, 2, 2, 3, 4]))
    return {name: values[name] for name in names + ["labels"] * generator.randrange(2)}


async def test_any_combination_of_filters_agrees_with_plain_python(app, rows, monkeypatch):
    generator, now_ms = random.Random(14), START_MS
    app.settings.clock_ms = lambda: now_ms
    app.task("quick")(lambda: None)
    is_released = asyncio.Event()

    @app.task
    async def block():
        await is_released.wait()

    @app.task
    async def fail():
        raise tp.TaskError("BROKEN")

    def is_idle():
        return not rows.count("jobs", "task_type IN ('quick', 'fail')")

    async with app:
        runs = []
        for number in range(90):
            now_ms += generator.choice([0, 0, 1, 3])
            options = {"requester": generator.choice([None, *REQUESTERS]), "labels": generate_labels(generator)}
            id = f"{generator.choice(ID_PREFIXES)}{number}"
            runs.append(await deploy_and_start(app, generator.choice(DEFINITIONS), id=id, **options))
            if generator.random() < 0.3:
                await wait_until(is_idle)
                if (await (run := generator.choice(runs)).instance()).state == "WAITING":
                    await run.cancel()
        await wait_until(is_idle)
        assert rows.count("jobs", "lease IS NOT NULL AND fence = 0")
        instances = [await run.instance() for run in runs]
        instances.sort(key=lambda instance: (instance.created_ms, instance.id), reverse=True)
        end_times = {item.id: item.updated_ms for item in (await app.instances()).items if item.state != "WAITING"}
        matching_filter_count = 0
        for _ in range(150):
            # Small windows make a few instances take every path of the scan.
            monkeypatch.setattr(scan, "_FIRST_WINDOW_SIZE", generator.choice([1, 4, 512]))
            monkeypatch.setattr(scan, "_RANGES_PER_STATEMENT", generator.choice([2, 16]))
            filters = generate_filters(generator, instances)
            expected = [
                instance.id for instance in instances if is_match(instance, end_times.get(instance.id), filters)
            ]
            assert await list_ids(app, generator.choice([2, 7, 100]), **filters) == expected, filters
            assert await app.count_instances(**filters) == len(expected), filters
            matching_filter_count += bool(expected)
        assert matching_filter_count > 70
        is_released.set()


async def test_a_node_stops_matching_when_its_last_token_leaves_even_after_a_restart(db_url):
    signals = {name: build_event("SIGNAL", signalName=name) for name in "abc"}
    async with tp.App(db_url) as app:
        await deploy_and_start(app, build_parallel(**signals), id="one")
    for name, expected in ("a", ["b", "c", "join"]), ("b", ["c", "join"]), ("c", []):
        async with tp.App(db_url) as app:
            await app.signal(name)
            await app.session().run_due_work()
            assert [node_id for node_id in NODE_IDS if await list_ids(app, node_id=node_id)] == expected


@pytest.mark.parametrize("filters", [{}, {"definition_id": "flow"}, {"created_after": 1}])
async def test_an_instance_that_ends_during_a_search_is_found_once(app, monkeypatch, filters):
    monkeypatch.setattr(scan, "_RANGES_PER_STATEMENT", 1)
    fetch, runs_to_cancel = scan._Scan._fetch, []

    async def fetch_and_cancel(self, query):
        rows = await fetch(self, query)
        if runs_to_cancel:
            await runs_to_cancel.pop().cancel()
        return rows

    monkeypatch.setattr(scan._Scan, "_fetch", fetch_and_cancel)
    definition = build_sequence(a=build_task("remote"))
    async with app:
        runs_to_cancel += [await deploy_and_start(app, definition, id=id) for id in "abc"]
        assert await list_ids(app, **filters) == ["c", "b", "a"]
        runs_to_cancel += [await deploy_and_start(app, definition, id=id) for id in "defg"]
        assert await app.count_instances(**filters) == 7


async def test_each_label_has_the_end_time_of_its_instance(app, rows):
    now_ms = START_MS
    app.settings.clock_ms = lambda: now_ms
    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task("remote")), labels={"before": 1})
        assert rows("SELECT ended_ms FROM tp.labels") == [(None,)]
        now_ms += 5
        await run.cancel()
        now_ms += 5
        await run.set_labels(after=1)
        await deploy_and_start(app, build_sequence("empty"), labels={"start": 1})
        expected = [("after", START_MS + 5), ("before", START_MS + 5), ("start", START_MS + 10)]
        assert rows("SELECT name, ended_ms FROM tp.labels ORDER BY name") == expected


async def test_erased_and_pruned_instances_leave_the_indexes(app, rows):
    async with app:
        for id in "erased", "kept":
            await deploy_and_start(app, build_sequence(), id=id, requester="ann")
        await app.run("erased").erase()
        assert await list_ids(app, requester="ann") == ["kept"]
        assert rows("SELECT instance_id FROM tp.requesters") == [("kept",)]
        await app.prune(0)
        for filters in {}, {"state": "SUCCEEDED"}, {"id_prefix": "k"}, {"ended_after": 0}, {"created_after": -(10**13)}:
            assert (await list_ids(app, **filters), await app.count_instances(**filters)) == ([], 0)
        assert rows.count("requesters") == 0


def test_each_form_of_a_time_and_a_label_value(sqlite_url):
    app = tp.App(sqlite_url)
    midnight = datetime(2030, 1, 31, tzinfo=UTC)
    midnight_ms = int(midnight.timestamp()) * 1000
    app.settings.clock_ms = lambda: midnight_ms
    with closing(app.sync):
        app.sync.deploy(build_sequence())
        app.sync.start("flow", labels={"customer": 7})
        local_time = midnight.astimezone(timezone(timedelta(hours=2)))
        for time in midnight, local_time, date(2030, 1, 31), "20300131", "2030-01-31T01:00+01", str(midnight_ms):
            assert app.sync.count_instances(created_after=time, ended_after=time) == 1
            assert app.sync.count_instances(created_before=time) == 0
        assert app.sync.count_instances(created_after="0") == 1
        assert [app.sync.count_instances(labels={"customer": value}) for value in (7, "7", "07")] == [1, 1, 0]
        assert app.sync.count_instances(**tp.InstanceFilter(requester=None, labels={})) == 1


async def test_an_invalid_filter_is_rejected_with_its_cause(sqlite_url):
    cases = [
        ({"created_after": datetime(2030, 1, 1)}, "created_after: the datetime has no time zone"),
        ({"ended_before": 1.9e9}, "ended_before: expected a datetime"),
        ({"ended_after": True}, "ended_after: expected a datetime"),
        ({"created_before": "yesterday"}, "created_before: expected an ISO 8601"),
        ({"created_before": 10**30}, "years 1 to 9999"),
        ({"id_prefix": ""}, "an id prefix must not be empty"),
        ({"requester": "a\0"}, "a requester must not contain control characters"),
        ({"node_id": 5}, "a node id must be a string"),
        ({"with_incidents": "false"}, "with_incidents must be True or False, not 'false'"),
        ({"limit": 2.5}, "limit must be from 1 to .*, not 2.5"),
        ({"limit": "5"}, "limit must be from 1 to .*, not '5'"),
        ({"cursor": 5}, "5 is not the next_cursor"),
        ({"state": 5}, "5 is not a state"),
        ({"labels": {"customer": None}}, "label 'customer'"),
    ]
    async with tp.App(sqlite_url) as app:
        for filters, message in cases:
            with pytest.raises(tp.InvalidValue, match=message):
                await app.instances(**filters)
        with pytest.raises(TypeError, match="'label'; the filters are"):
            await app.count_instances(label={"customer": "X"})


async def test_a_page_reads_little_of_a_large_table(sqlite_url, monkeypatch):
    """SQLite counts the instructions of its virtual machine, which unlike a duration do not depend on the load."""
    await start_seeds(sqlite_url)
    duplicate_rows(Rows(sqlite_url), 4000)
    monkeypatch.setattr(scan, "_FIRST_WINDOW_SIZE", 64)
    instruction_counts = []
    async with tp.App(sqlite_url, work=False) as app:
        await app.instances()
        app.session().database._reader._db.set_progress_handler(lambda: instruction_counts.append(100), 100)
        for filters in {}, {"state": "WAITING"}, {"node_id": "a"}, {"id_prefix": "10003999"}, {"ended_after": 0}:
            instruction_counts.clear()
            assert len((await app.instances(limit=10, **filters)).items) == 10
            assert 0 < sum(instruction_counts) < 40_000, filters
