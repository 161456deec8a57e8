import asyncio

import pytest

import towpath as tp
from tests.support.activities import build_action_choice, build_activity, find_token
from tests.support.flows import build_event, deploy_and_start, list_history_entries, wait_for_context

NOT_OWNER_AND_SMALL_SUM = {"and": [{"!=": [{"var": "$actor"}, {"var": "owner"}]}, {"<": [{"var": "said.sum"}, 100]}]}


def build_user_task_flow(id="flow", guards=None, boundary=None, **config):
    return build_action_choice(
        build_activity("STATE", **config), "approve", "reject", id=id, guards=guards, boundary=boundary
    )


async def test_rejected_action_changes_nothing_and_accepted_action_consumes_ticket(db_url):
    async with tp.App(db_url, limits=tp.Limits(value_bytes=1000)) as app:
        definition = build_user_task_flow(guards={"approve": NOT_OWNER_AND_SMALL_SUM}, resultVariable="said")
        run = await deploy_and_start(app, definition, {"owner": "author", "padding": "x" * 600})
        ticket, before = (await find_token(run)).ticket, await run.instance()
        for action, data, actor, cause in [
            ("approve", {"sum": 5}, "author", "is not true"),
            ("approve", {"sum": 500}, "editor", "is not true"),
            ("approve", {}, "editor", "cannot be evaluated"),
            ("aprove", None, "editor", "it has 'approve', 'reject'"),
            ("reject", "x" * 600, "editor", "past its limit"),
        ]:
            with pytest.raises(tp.ActionRefused, match=cause):
                await run.act(ticket, action, data, actor)
        with pytest.raises(tp.InvalidValue, match="a ticket"):
            await run.act(["ticket"], "approve")
        assert await run.instance() == before
        await run.act(ticket, "approve", {"sum": 5}, "editor")
        assert await wait_for_context(run) == before.context | {"said": {"sum": 5}, "left": "approve"}
        [completion] = [entry for entry in await list_history_entries(run, "NODE_COMPLETED") if entry.node_id == "host"]
        assert (completion.detail["action"], completion.detail["actor"]) == ("approve", "editor")
        with pytest.raises(tp.StaleTrigger):
            await run.act(ticket, "reject")


async def test_only_assignee_or_candidate_group_member_may_act(app):
    async with app:
        definition = build_user_task_flow(assignee={"var": "manager"}, candidateGroups={"var": "teams"})
        for actor, groups in [("7", ()), ("deputy", ["sales", "audit"]), ("deputy", "audit")]:
            run = await deploy_and_start(app, definition, {"manager": 7, "teams": ["audit"]})
            ticket = (await find_token(run)).ticket
            for unauthorized_actor, memberships in [
                (None, ()),
                (None, ["audit"]),
                ("audit", ()),
                ("deputy", ["7", "aud"]),
            ]:
                with pytest.raises(tp.ActionRefused, match="neither the assignee"):
                    await run.act(ticket, "approve", actor=unauthorized_actor, groups=memberships)
            await run.act(ticket, "reject", actor=actor, groups=groups)
            assert (await wait_for_context(run))["left"] == "reject"


@pytest.mark.parametrize("field", ["assignee", "candidateGroups"])
async def test_empty_assignment_opens_incident_instead_of_unassigned_task(field):
    async with tp.App("memory://") as app:
        for context in [{}, {"who": None}, {"who": ""}, {"who": []}, {"who": [None]}, {"who": {}}, {"who": True}]:
            run = await deploy_and_start(app, build_user_task_flow(**{field: {"var": "who"}}), context)
            assert len((await run.instance()).incidents) == 1, context
        assert (await app.inbox()).items == []
        await run.retry(context={"who": "audit"})
        assert [item.instance_id for item in (await app.inbox("audit", ["audit"])).items] == [run.id]


async def test_inbox_pages_oldest_first_without_duplicates(app, rows):
    async def list_instance_ids(*who):
        ids, cursor = [], None
        while True:
            page = await app.inbox(*who, limit=2, cursor=cursor)
            ids += [item.instance_id for item in page.items]
            if not (cursor := page.next_cursor):
                return ids

    async with app:
        await app.deploy(build_user_task_flow("mine", assignee="clerk", candidateGroups=["audit", "sales"]))
        await app.deploy(build_user_task_flow("theirs", candidateGroups=["audit"]))
        await app.deploy(build_user_task_flow("other", assignee="Éditeur"))
        await app.deploy(build_user_task_flow("open"))
        kinds = ["mine", "theirs", "other", "open"] * 3
        runs = [await app.start(kind, {"n": n}, requester="author") for n, kind in enumerate(kinds)]
        for who, expected_kinds in [
            ((), kinds),
            (("clerk",), ["mine", "open"]),
            (("clerk", ["audit", "sales"]), ["mine", "theirs", "open"]),
            ((None, ["sales"]), ["mine", "open"]),
            (("audit",), ["open"]),
        ]:
            assert await list_instance_ids(*who) == [
                run.id for run, kind in zip(runs, kinds, strict=True) if kind in expected_kinds
            ]
        first = await app.inbox(limit=1)
        [item] = first.items
        assert (item.node_id, item.actions, item.requester) == ("host", ["approve", "reject"], "author")
        assert (item.assignee, item.candidate_groups, item.context) == ("clerk", ["audit", "sales"], {"n": 0})
        await runs[0].act(item.ticket, "approve", actor="clerk")
        assert (await app.inbox(limit=1, cursor=first.next_cursor)).items[0].instance_id == runs[1].id
        for cursor in ["", "5", "5:x", f"5:{2**63}"]:
            with pytest.raises(tp.InvalidValue, match="next_cursor"):
                await app.inbox(cursor=cursor)
        await asyncio.gather(*(run.cancel() for run in runs[1:]))
        assert (await list_instance_ids(), rows.count_remaining_work()) == ([], {})


async def test_interrupting_timer_removes_task_from_inbox(app):
    async with app:
        run = await deploy_and_start(
            app, build_user_task_flow(boundary=build_event("TIMER", on="host", timerDuration="PT0.01S"))
        )
        assert (await wait_for_context(run), (await app.inbox()).items) == ({"left": "boundary"}, [])
