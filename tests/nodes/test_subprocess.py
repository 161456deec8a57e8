import pytest

import towpath as tp
from tests.support.activities import add_edge_actions, build_action_choice, build_activity, find_token
from tests.support.flows import (
    build_event,
    build_sequence,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)

VOTER = build_action_choice(build_activity("STATE", resultVariable="vote"), "yes", "no", id="voter")
VOTER["nodes"]["by_no"]["config"] = {"errorCode": "REFUSED", "errorMessage": "over budget"}
VOTER_PER_ITEM = {"definitionID": "voter", "forEach": "items", "output": "vote"}
INSTANT = {"definitionID": "instant", "forEach": "items", "output": "item"}


def build_parent(*children, id="flow", boundary=None, **config):
    host = build_activity("SUBPROCESS", children=list(children), **config)
    return build_action_choice(host, "met", *filter(None, [config.get("onUnmet")]), id=id, boundary=boundary)


class VoterTree:
    """A parent of voters. Each method waits until all pending commands have been applied."""

    def __init__(self, app, rows):
        self.app, self.rows = app, rows

    async def start_parent(self, count, child=VOTER_PER_ITEM, **config):
        await self.app.deploy(VOTER)
        definition = build_parent(child, **{"resultVariable": "votes", **config})
        self.run = await deploy_and_start(self.app, definition, {"items": list(range(count))})

    async def children(self, of=None):
        await wait_until(lambda: not self.rows.count("commands"))
        return [self.app.run(child.id) for child in (await (of or self.run).children()).items]

    async def vote(self, index, action):
        child = (await self.children())[index]
        await child.act((await find_token(child)).ticket, action, f"v{index}")

    async def get_states(self):
        """Return the first letter of each child's state."""
        return "".join([(await child.instance()).state[0] for child in await self.children()])

    async def incidents(self):
        await self.children()
        return [incident.code for incident in (await self.run.instance()).incidents]


@pytest.fixture
def tree(app, rows):
    return VoterTree(app, rows)


JOINS = [
    ({"join": "all"}, "2y 0y 1y", "met", ["v0", "v1", "v2"], "SSS"),
    ({"join": "all"}, "2y 0n", "unmet", [None, None, "v2"], "FCS"),
    ({"join": "any"}, "0n 2y", "met", [None, None, "v2"], "FWS"),
    ({"join": "any", "cancelRemaining": True}, "1y", "met", [None, "v1", None], "CSC"),
    ({"join": "any", "maxParallel": 2}, "1y", "met", [None, "v1", None], "WSC"),
    ({"join": "any"}, "0n 1n 2n", "unmet", [None] * 3, "FFF"),
    ({"join": "settled", "maxParallel": 1}, "0n 1y 2n", "met", [None, "v1", None], "FSF"),
    ({"join": 2}, "0y 1n 2y", "met", ["v0", None, "v2"], "SFS"),
    ({"join": 2}, "0n 2n", "unmet", [None] * 3, "FCF"),
    ({"join": 4}, "", "unmet", [], ""),
]


async def test_joins(app, tree):
    async with app:
        for config, votes, left, results, get_states in JOINS:
            await tree.start_parent(3, onUnmet="unmet", **config)
            for index, vote in votes.split():
                await tree.children()
                assert (await tree.run.instance()).state == "WAITING", config
                await tree.vote(int(index), {"y": "yes", "n": "no"}[vote])
            context = await wait_for_context(tree.run)
            assert (context["left"], context["votes"], await tree.get_states()) == (left, results, get_states), config


async def test_empty_child_list_meets_every_join_except_a_count(app, tree):
    async with app:
        for join, left in [("all", "met"), ("any", "met"), ("settled", "met"), (1, "unmet")]:
            await tree.start_parent(0, join=join, onUnmet="unmet")
            assert await wait_for_context(tree.run) == {"items": [], "votes": [], "left": left}


async def test_detached_children_all_start_and_outlive_parent(app, tree):
    async with app:
        await tree.start_parent(3, join="none", resultVariable=None)
        assert await wait_for_context(tree.run) == {"items": [0, 1, 2], "left": "met"}
        assert await tree.get_states() == "WWW"


async def test_max_parallel_activates_in_list_order_and_drafts_wait_for_submit(app, tree):
    async with app:
        await tree.start_parent(4, VOTER_PER_ITEM | {"autoSubmit": False}, join="settled", maxParallel=2)
        first, second, third, fourth = await tree.children()
        with pytest.raises(TimeoutError, match="still a DRAFT"):
            await first.result(0.001)
        with pytest.raises(tp.StaleTrigger, match="is queued"):
            await third.submit()
        await second.submit({"note": "urgent"})
        with pytest.raises(tp.StaleTrigger, match="not a DRAFT"):
            await second.submit()
        assert (await second.instance()).context == {"item": 1, "note": "urgent"}
        await third.cancel()
        assert await tree.get_states() == "DWCD"
        with pytest.raises(tp.StaleTrigger, match="is queued"):
            await fourth.submit()
        await first.cancel()
        await tree.children()
        await fourth.submit()
        await tree.vote(3, "yes")
        await tree.vote(1, "yes")
        assert (await wait_for_context(tree.run))["votes"] == [None, "v1", None, "v3"]


async def test_children_inherit_mapped_variables_requester_and_beneficiary(app, tree):
    async with app:
        await app.deploy(build_sequence("leaf"))
        await app.deploy(build_parent({"definitionID": "leaf", "formMap": {"town": "home.city"}}, id="middle"))
        definition = build_parent({"definitionID": "middle", "formMap": {"home": "address"}}, resultVariable="got")
        context = {"address": {"city": "Ghent"}, "private": 1}
        run = await deploy_and_start(app, definition, context, requester="manager", beneficiary="recruit")
        assert (await wait_for_context(run))["got"] == [{"home": {"city": "Ghent"}, "left": "met"}]
        [middle] = await tree.children(run)
        [leaf] = [await child.instance() for child in await tree.children(middle)]
        assert (leaf.context, leaf.parent_id) == ({"town": "Ghent"}, middle.id)
        assert (leaf.requester, leaf.beneficiary) == ("manager", "recruit")


async def test_retry_respawns_only_failed_children(app, tree):
    async with app:
        await tree.start_parent(4, maxParallel=2)
        await tree.vote(0, "yes")
        await tree.vote(1, "no")
        assert (await tree.incidents(), await tree.get_states()) == (["JOIN_UNMET"], "SFWD")
        await tree.vote(2, "yes")
        assert await tree.get_states() == "SFSD"
        await tree.run.retry()
        assert await tree.get_states() == "SFSWW"
        await tree.vote(4, "no")
        assert await tree.incidents() == ["JOIN_UNMET"]
        await tree.run.retry()
        await tree.vote(5, "yes")
        await tree.vote(3, "yes")
        assert (await wait_for_context(tree.run))["votes"] == ["v0", "v5", "v2", "v3"]
    assert tree.rows.count_remaining_work() == {}


async def test_error_boundary_event_receives_code_of_failed_or_cancelled_child(app, tree):
    async with app:
        boundary = build_event("ERROR", on="host", errorCode="*", resultVariable="error")
        await tree.start_parent(3, boundary=boundary)
        await tree.vote(0, "yes")
        await tree.vote(1, "no")
        context = await wait_for_context(tree.run)
        assert context["error"] == {"code": "REFUSED", "message": "over budget"}
        assert (context["votes"], await tree.get_states()) == (["v0", None, None], "SFC")
        await tree.start_parent(2, boundary=boundary)
        await (await tree.children())[1].cancel()
        assert ((await wait_for_context(tree.run))["error"]["code"], await tree.get_states()) == ("CANCELLED", "CC")


async def test_child_passes_error_event_unless_boundary_event_cancels_it(app, tree):
    async with app:
        await app.deploy(
            build_sequence(
                "loud", ask=build_event("MESSAGE", messageName="go"), it=build_event("ERROR", errorCode="LOUD")
            )
        )
        for code, left, get_states in [("LOUD", "boundary", "C"), ("OTHER", "met", "S")]:
            await tree.start_parent(
                1, {"definitionID": "loud"}, boundary=build_event("ERROR", on="host", errorCode=code)
            )
            await (await tree.children())[0].send("go")
            assert ((await wait_for_context(tree.run))["left"], await tree.get_states()) == (left, get_states)

        await app.deploy(build_sequence("instant"))
        tree.run = await deploy_and_start(
            app, build_parent({"definitionID": "loud"}, {"definitionID": "instant"}, join="any")
        )
        ended = await tree.run.result(60)
        await (await tree.children())[0].send("go")
        assert (await tree.get_states(), (await tree.run.instance()).context) == ("SS", ended.context)
    assert tree.rows.count_remaining_work() == {}


async def test_cancellation_reaches_grandchildren_drafts_and_queued_children(app, tree):
    async with app:
        await app.deploy(VOTER)
        await app.deploy(
            build_parent(VOTER_PER_ITEM, VOTER_PER_ITEM | {"autoSubmit": False}, id="middle", maxParallel=3)
        )
        await tree.start_parent(2, {"definitionID": "middle", "formMap": {"items": "items"}})
        await tree.run.cancel()
        assert await tree.get_states() == "C"
        assert [item.state for item in (await app.instances()).items] == ["CANCELLED"] * 6
    assert tree.rows.count_remaining_work() == {}


@pytest.mark.parametrize(
    ("child", "code", "cause"),
    [
        ({"definitionID": "absent"}, "UNKNOWN_DEFINITION", "'absent' is not deployed"),
        ({"startNodeID": "end"}, "UNKNOWN_DEFINITION", "'end' is not a START"),
        ({"formMap": {"a": "items.9"}}, "UNUSABLE_VALUE", "'items.9', which is absent"),
        ({"forEach": "text"}, "UNUSABLE_VALUE", "not a list"),
        ({"forEach": "items"}, "TOO_MANY_CHILDREN", "limit of 3"),
        ({"formMap": {"a": "text", "b": "text"}}, "CONTEXT_TOO_LARGE", "limit of 1,000 bytes"),
    ],
)
async def test_fault_in_one_child_spawns_no_children(child, code, cause):
    async with tp.App("memory://", limits=tp.Limits(children=3, value_bytes=1000)) as app:
        await app.deploy(build_sequence("instant"))
        valid_child = {"definitionID": "instant"}
        run = await deploy_and_start(
            app, build_parent(valid_child, valid_child | child), {"items": [1, 2, 3], "text": "x" * 600}
        )
        with pytest.raises(tp.RunBlocked, match=f"{code}.*{cause}"):
            await wait_for_context(run)
        assert await list_history_entries(run, "CHILD_SPAWNED") == []


async def test_retry_finds_definition_deployed_by_another_process(app, db_url):
    async with app, tp.App(db_url) as other:
        run = await deploy_and_start(app, build_parent(INSTANT, resultVariable="got"), {"items": ["a", "b"]})
        await other.deploy(build_sequence("instant"))
        await run.retry()
        assert (await wait_for_context(run))["got"] == ["a", "b"]


async def test_oversized_submit_leaves_draft_unchanged():
    async with tp.App("memory://", limits=tp.Limits(value_bytes=1000)) as app:
        await app.deploy(build_sequence("instant"))
        run = await deploy_and_start(app, build_parent(INSTANT | {"autoSubmit": False}), {"items": ["x" * 600]})
        await wait_until(lambda: _list_children(run))
        draft = app.run((await _list_children(run))[0].id)
        with pytest.raises(tp.Refused, match="past its limit"):
            await draft.submit({"more": "x" * 600})
        await draft.submit()
        assert (await wait_for_context(run))["left"] == "met"


async def _list_children(run):
    return (await run.children()).items


async def test_sequential_children_are_no_endless_loop_but_count_towards_parent():
    async with tp.App("memory://", limits=tp.Limits(moves_without_trigger=40, child_depth=3)) as app:
        await app.deploy(build_sequence("instant"))
        run = await deploy_and_start(
            app, build_parent(INSTANT, maxParallel=1, resultVariable="got"), {"items": list(range(30))}
        )
        await wait_until(lambda: _get_outcome(app, run))
        assert (await run.result(0.001)).context["got"] == list(range(30))

        chain = {f"n{n}": build_activity("SUBPROCESS", children=[INSTANT], maxParallel=1) for n in range(30)}
        run = await deploy_and_start(app, add_edge_actions(build_sequence(**chain)), {"items": [1, 2]})
        assert await wait_until(lambda: _get_outcome(app, run)) == ["ENDLESS_LOOP"]


async def test_recursion_stops_at_depth_limit():
    async with tp.App("memory://", limits=tp.Limits(child_depth=3)) as app:
        run = await deploy_and_start(app, build_parent({"definitionID": "flow"}))
        assert await wait_until(lambda: _get_outcome(app, run)) == ["TOO_MANY_CHILDREN"]
        assert len((await app.instances()).items) == 4


async def _get_outcome(app, run):
    """Return the incident codes of all instances, or else whether `run` has succeeded."""
    stopped = [await app.run(item.id).instance() for item in (await app.instances(with_incidents=True)).items]
    return [each.incidents[0].code for each in stopped] or (await run.instance()).state == "SUCCEEDED"


def test_resume_action_for_returns_action_of_met_join():
    def definition(**config):
        spawn = {"nodeType": "SUBPROCESS", "config": config}
        edges = [{"sourceNodeID": "spawn", "destinationNodeID": "end", "action": action} for action in ("a", "b")]
        nodes = {"start": {"nodeType": "START"}, "spawn": spawn, "end": {"nodeType": "END"}}
        edges.append({"sourceNodeID": "start", "destinationNodeID": "spawn"})
        return tp.load_definition({"id": "parent", "nodes": nodes, "edges": edges})

    assert tp.resume_action_for(definition(), "spawn") == "a"
    assert tp.resume_action_for(definition(resumeAction="b"), "spawn") == "b"
