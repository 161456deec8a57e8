"""Children whose variables or outputs would not fit in memory all at once."""

import pytest

import towpath as tp
from tests.support.flows import deploy_and_start, wait_for_context, wait_until
from towpath.engine.engine import Engine

var = tp.var
TEXT = "x" * 200_000
CHILD_COUNT = 30
CONTEXT = {"text": TEXT, "items": list(range(CHILD_COUNT))}
MEASURE = tp.workflow("measure", tp.assign(size=var("text.length") + var("item")))
SIZES = [len(TEXT) + item for item in range(CHILD_COUNT)]


@pytest.fixture
def commit_sizes(monkeypatch):
    """The `written_bytes` of each commit of an instance."""
    sizes, initialize = [], Engine.__init__

    def observe(engine, *arguments):
        *dependencies, on_committed = arguments

        def record(changes):
            sizes.append(changes.written_bytes)
            on_committed(changes)

        initialize(engine, *dependencies, record)

    monkeypatch.setattr(Engine, "__init__", observe)
    return sizes


@pytest.mark.parametrize(
    ("passing", "options"),
    [
        ({"inherit": True}, {"max_parallel": 3}),
        ({"inputs": ["text"]}, {}),
        ({"inherit": True}, {"join": "any"}),
        ({"inherit": True}, {"join": "none"}),
    ],
)
async def test_children_get_the_variables_of_the_spawn_in_bounded_commits(app, rows, commit_sizes, passing, options):
    children = tp.children(tp.child("measure", for_each="items", output="size", **passing), **options)
    async with app:
        await app.deploy(MEASURE)
        run = await deploy_and_start(app, tp.workflow("flow", tp.parallel(children, tp.assign(text=""))), CONTEXT)
        await wait_for_context(run)
        await wait_until(lambda: not rows.count("commands"))
        sizes = [(await wait_for_context(app.run(child.id)))["size"] for child in (await run.children()).items]
    assert sizes == SIZES
    assert max(commit_sizes) < 3_000_000
    assert rows.count_remaining_work() == {}


async def test_queued_children_get_their_variables_after_a_restart_and_a_retry(app):
    child = tp.workflow(
        "measure", tp.message("go"), tp.when(var("fails"), tp.fail("BAD")), tp.assign(size=var("text.length"))
    )
    children = tp.children(
        tp.child("measure", for_each="items", inherit=True, output="size"), max_parallel=1, into="sizes"
    )

    async def release_next_child():
        async def send():
            return (await app.instances(definition_id="measure", state="WAITING")).items

        [waiting] = await wait_until(send)
        await app.run(waiting.id).send("go")

    async with app:
        await app.deploy(child)
        run = await deploy_and_start(
            app, tp.workflow("flow", children), {"text": TEXT * 3, "items": [1, 2, 3], "fails": False}
        )
        await release_next_child()
        await run.set_variables({"text": "new"})
    async with app:
        run = app.run(run.id)
        await app.run((await run.children()).items[1].id).cancel()
        with pytest.raises(tp.RunBlocked, match="JOIN_UNMET"):
            await wait_for_context(run)
        await run.retry()
        await release_next_child()
        await release_next_child()
        assert (await wait_for_context(run))["sizes"] == [600_000, 3, 600_000]


async def test_output_past_the_limit_is_fetched_again_without_running_the_child_again(db_url):
    parent = tp.workflow(
        "flow", tp.children(tp.child("fill", for_each="items", output="text"), into="texts"), tp.task("hold")
    )
    async with tp.App(db_url, limits=tp.Limits(value_bytes=1000)) as app:
        await app.deploy(tp.workflow("fill", tp.assign(text="x" * 400)))
        run = await deploy_and_start(app, parent, {"items": list(range(6))})
        with pytest.raises(tp.RunBlocked, match=r"CONTEXT_TOO_LARGE.*outputs of the children"):
            await wait_for_context(run)
    async with tp.App(db_url) as app:
        app.task("hold")(lambda: None)
        run = app.run(run.id)
        await run.retry()
        assert (await wait_for_context(run))["texts"] == ["x" * 400] * 6
        assert len((await run.children()).items) == 6


async def test_outputs_that_the_node_does_not_keep_count_towards_no_limit():
    async with tp.App("memory://", limits=tp.Limits(value_bytes=1000, local_bytes=1000)) as app:
        await app.deploy(tp.workflow("fill", tp.assign(text="x" * 400)))
        run = await deploy_and_start(
            app, tp.workflow("flow", tp.children(tp.child("fill", for_each="items"))), {"items": [1] * 6}
        )
        assert await wait_for_context(run) == {"items": [1] * 6}


async def test_detached_children_start_although_their_parent_ends_while_they_are_queued(app, rows):
    children = tp.children(tp.child("measure", for_each="items", inherit=True), join="none")
    parent = tp.workflow("flow", tp.parallel(children, tp.assign(stop=True).then(tp.end("stopped"))))
    async with app:
        await app.deploy(MEASURE)
        run = await deploy_and_start(app, parent, CONTEXT)
        await wait_for_context(run)
        await wait_until(lambda: not rows.count("commands"))
        assert [(await wait_for_context(app.run(child.id)))["size"] for child in (await run.children()).items] == SIZES
    assert rows.count_remaining_work() == {}
