import pytest

import towpath as tp
from tests.support.builder_driver import BuilderDriver, EngineHarness, create_handler_registry
from tests.support.event_subprocesses import add_event_subprocess, add_subprocess_contents
from tests.support.flows import (
    build_event,
    build_graph,
    build_parallel,
    build_sequence,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from towpath.presentation.timeline import build_timeline
from towpath.testing import Simulation

XOR_SPLIT = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}


def build_user_task(assignee, **config):
    return {"nodeType": "STATE", "config": {"assignee": assignee, **config}}


def use_bpmn_rules(definition):
    return definition | {"rules": "bpmn"}


def add_actions(definition):
    for edge in definition["edges"]:
        if definition["nodes"][edge["sourceNodeID"]]["nodeType"] == "STATE":
            edge["action"] = "complete"
    return definition


async def get_item(app, actor):
    [item] = (await app.inbox(actor)).items
    return item


async def complete_task(app, item, data=None, **options):
    run = app.run(item.instance_id)
    await run.act(item.ticket, "complete", data, item.assignee, revision=item.revision, **options)


@pytest.mark.parametrize("change", [{"amount": 4999}, {"bonus": 10}])
async def test_action_is_rejected_if_variables_changed_since_revision(app, change):
    async with app:
        run = await deploy_and_start(
            app, add_actions(build_sequence(review=build_user_task("manager"))), {"amount": 40, "to": "ann"}
        )
        item = await get_item(app, "manager")
        await run.set_variables(change | {"to": "ann"})
        with pytest.raises(tp.VariablesChanged) as caught:
            await complete_task(app, item)
        assert caught.value.names == tuple(change)
        with pytest.raises(tp.InvalidValue, match="revision must be"):
            await run.act(item.ticket, "complete", actor="manager", revision="7")
        await complete_task(app, await get_item(app, "manager"))
        assert await wait_for_context(run) == {"amount": 40, "to": "ann"} | change


async def test_reminder_does_not_invalidate_revision(app):
    count = {"effects": [{"set": {"reminders": {"+": [{"var": "reminders"}, 1]}}}]}
    nodes = {
        "review": build_user_task("manager"),
        "timer": build_event("TIMER", "review", False, timerCycle="R/PT0.05S"),
        "reminded": {"nodeType": "END", **count},
    }
    async with app:
        definition = add_actions(build_graph("flow", nodes, ["start", "review", "end"], ["timer", "reminded"]))
        run = await deploy_and_start(app, definition, {"reminders": 0})
        item = await get_item(app, "manager")
        reminder_count = item.context["reminders"]

        async def has_new_reminder():
            return (await run.instance()).context["reminders"] > reminder_count

        await wait_until(has_new_reminder)
        await complete_task(app, item)
        assert (await wait_for_context(run))["reminders"] > reminder_count


async def test_concurrent_vote_does_not_invalidate_revision_unless_it_overwrites_input(app):
    results = {"ann": "vote", "bob": "vote", "cat": "other_vote", "dan": "amount", "eve": "last_vote"}
    tasks = {name: build_user_task(name, resultVariable=result) for name, result in results.items()}
    async with app:
        run = await deploy_and_start(app, add_actions(build_parallel(**tasks)), {"amount": 40})
        items = {name: await get_item(app, name) for name in tasks}
        for name, data in ("ann", "yes"), ("bob", "no"), ("cat", "yes"), ("dan", 4999):
            await complete_task(app, items[name], data)
        await run.set_variables({"other_vote": "forged"})
        with pytest.raises(tp.VariablesChanged) as caught:
            await complete_task(app, items["eve"])
        assert set(caught.value.names) == {"amount", "other_vote"}


@pytest.mark.parametrize("variant", ["plain", "event subprocess", "subprocess"])
async def test_sequential_action_is_no_vote_whatever_scopes_surround_it(app, variant):
    submit = build_user_task("ann", resultVariable="amount")
    nodes = {"first": submit, "edit": build_user_task("bob", resultVariable="amount"), "review": build_user_task("cat")}
    nodes["split"] = {"nodeType": "GATEWAY", "gatewayType": "AND", "mode": "SPLIT"}
    definition = build_graph("flow", nodes, ["start", "first", "split", "edit", "end"], ["split", "review", "end"])
    if variant == "event subprocess":
        add_event_subprocess(definition, "note", "MESSAGE")
    elif variant == "subprocess":
        definition["nodes"]["first"] = {"nodeType": "SCOPE"}
        add_subprocess_contents(definition, "first", submit=submit)
    async with app:
        await deploy_and_start(app, use_bpmn_rules(definition))
        await complete_task(app, await get_item(app, "ann"), 40)
        item = await get_item(app, "cat")
        await complete_task(app, await get_item(app, "bob"), 4999)
        with pytest.raises(tp.VariablesChanged, match="amount"):
            await complete_task(app, item)


async def test_votes_of_multi_instance_task_do_not_invalidate_revision(app):
    loop = {"forEach": {"var": "voters"}, "itemVariable": "voter", "output": {"var": "vote"}, "resultVariable": "votes"}
    definition = use_bpmn_rules(build_sequence(vote=build_user_task({"var": "voter"}) | {"multiInstance": loop}))
    async with app:
        run = await deploy_and_start(app, definition, {"voters": ["ann", "bob", "cat"]})
        for item in (await app.inbox()).items:
            await complete_task(app, item, {"vote": item.assignee, "remark": item.assignee}, trusted=False)
        assert (await wait_for_context(run))["votes"] == ["ann", "bob", "cat"]


@pytest.mark.parametrize("rules", ["wflib", "bpmn"])
async def test_comment_without_result_variable_is_in_history_until_erased(app, rules):
    async with app:
        run = await deploy_and_start(
            app, add_actions(build_sequence(review=build_user_task("manager"))) | {"rules": rules}
        )
        await complete_task(app, await get_item(app, "manager"), "Within budget")
        assert await wait_for_context(run) == {}
        assert "Within budget" in [
            (entry.detail or {}).get("data") for entry in await list_history_entries(run, "NODE_COMPLETED")
        ]
        lines = build_timeline(await run.definition(), await run.history())
        assert 'action complete, by manager, with "Within budget"' in [line.text for line in lines]
        await run.erase()
        assert "Within budget" not in repr(await run.history())


def build_claim(**rework_fields):
    nodes = {
        "rework": build_user_task({"var": "employee"}) | rework_fields,
        "review": build_user_task({"var": "approvers.manager"}),
        "decide": XOR_SPLIT,
    }
    definition = build_graph("claim", nodes, ["start", "rework", "review", "decide", "end"], ["decide", "rework"])
    definition["edges"][-2]["condition"] = {"==": [{"var": "approved"}, True]}
    definition["edges"][-1]["isDefault"] = True
    return use_bpmn_rules(definition)


CLAIM = {"employee": "ann", "approvers": {"manager": "bob"}, "amount": 40}


async def test_untrusted_data_sets_only_the_variables_of_its_own_task(app):
    async with app:
        run = await deploy_and_start(app, build_claim(), CLAIM)
        for approved in False, True:
            item = await get_item(app, "ann")
            for data, cause in [
                ({"approvers": {"manager": "ann"}}, "chooses who may act"),
                ({"approvers.manager": "ann"}, "is a path"),
                ({"amount": 4999}, "set outside this task"),
                ({"approved": True}, "another part of the workflow|set outside this task"),
            ]:
                with pytest.raises(tp.ActionRefused, match=cause):
                    await complete_task(app, item, data, trusted=False)
            await complete_task(app, item, CLAIM | {"remark": f"round {approved}"}, trusted=False)
            await complete_task(app, await get_item(app, "bob"), {"approved": approved}, trusted=False)
        assert await wait_for_context(run) == CLAIM | {"remark": "round True", "approved": True}


async def test_untrusted_data_cannot_answer_a_task_inside_a_subprocess(app):
    definition = build_claim()
    review, definition["nodes"]["review"] = definition["nodes"]["review"], {"nodeType": "SCOPE"}
    add_subprocess_contents(definition, "review", approve=review)
    async with app:
        run = await deploy_and_start(app, definition, CLAIM)
        item = await get_item(app, "ann")
        with pytest.raises(tp.ActionRefused, match="another part of the workflow"):
            await complete_task(app, item, {"approved": True}, trusted=False)
        await complete_task(app, item, trusted=False)
        await complete_task(app, await get_item(app, "bob"), {"approved": True}, trusted=False)
        assert (await wait_for_context(run))["approved"] is True


async def test_untrusted_data_may_decide_a_condition_inside_a_subprocess(app):
    definition = build_sequence(review=build_user_task("bob"), box={"nodeType": "SCOPE"})
    add_subprocess_contents(definition, "box", decide=XOR_SPLIT)
    definition["edges"][-1]["condition"] = {"var": "approved"}
    async with app:
        run = await deploy_and_start(app, use_bpmn_rules(definition))
        await complete_task(app, await get_item(app, "bob"), {"approved": True}, trusted=False)
        assert await wait_for_context(run) == {"approved": True}


async def test_reminder_inside_subprocesses_does_not_invalidate_revision():
    count = tp.subprocess("count", tp.assign(reminders=tp.var("reminders", 0) + 1))
    remind = tp.on_event(tp.timer(every="P1D"), count, interrupting=False)
    async with Simulation() as simulation:
        await simulation.deploy(tp.workflow("flow", tp.human("review", assignee="bob"), remind))
        await simulation.start("flow")
        item = await get_item(simulation.driver.app, "bob")
        await simulation.advance("P2D")
        await complete_task(simulation.driver.app, item)
        instance = await simulation.instance()
        assert (instance.state, instance.context) == ("SUCCEEDED", {"reminders": 2})


async def test_output_mapping_lets_untrusted_data_set_a_variable(app):
    async with app:
        await deploy_and_start(app, build_claim(mapping={"outputs": {"amount": {"var": "amount"}}}), CLAIM)
        await complete_task(app, await get_item(app, "ann"), {"amount": 30}, trusted=False)
        assert (await get_item(app, "bob")).context["amount"] == 30


def build_ballot(**assignments):
    branches = [[tp.human(name, assignee=name), tp.assign(**assignments)] for name in ("ann", "bob", "cat")]
    return tp.workflow("ballot", tp.parallel(*branches))


@pytest.mark.parametrize("create_driver", [lambda: None, BuilderDriver], ids=["app", "ports"])
@pytest.mark.parametrize(
    ("assignments", "context", "is_rejected"),
    [
        ({"votes": tp.var("votes") + 1}, {"votes": 0}, False),
        ({"votes": 1 + tp.var("votes", 0)}, {}, False),
        ({"amount": tp.var("amount") + 1}, {"amount": 40}, True),
        ({"amount": tp.var("amount") + 1000}, {"amount": 0}, True),
    ],
)
async def test_effect_of_concurrent_vote_invalidates_revision_unless_it_counts_votes(
    create_driver, assignments, context, is_rejected
):
    async with Simulation(driver=create_driver()) as simulation:
        await simulation.deploy(build_ballot(**assignments))
        await simulation.start("ballot", context)
        revisions = {name: await simulation.get_revision(name) for name in ("ann", "bob", "cat")}
        steps = [await simulation.act(name, actor=name, revision=revision) for name, revision in revisions.items()]
        assert [step.rejected for step in steps] == [False, is_rejected, is_rejected]


async def test_ports_engine_checks_revision_and_untrusted_data():
    definition = use_bpmn_rules(build_parallel(ann=build_user_task("ann"), bob=build_user_task("bob")))
    harness = EngineHarness(definition, node_handlers=create_handler_registry())
    instance_id = await harness.engine.start(harness.definition.id, None, {"amount": 40})
    tickets = {token.position_node_id: token.ticket for token in (await harness.storage.load(instance_id)).waiting}
    revision = await harness.engine.get_revision(instance_id, tickets["bob"])
    with pytest.raises(tp.ActionRefused, match="set outside this task"):
        await harness.engine.act(instance_id, tickets["ann"], "complete", {"amount": 4999}, "ann", trusted=False)
    await harness.engine.act(instance_id, tickets["ann"], "complete", {"amount": 4999}, "ann")
    with pytest.raises(tp.VariablesChanged, match="amount"):
        await harness.engine.act(instance_id, tickets["bob"], "complete", actor="bob", revision=revision)
    with pytest.raises(tp.StaleTrigger):
        await harness.engine.get_revision(instance_id, tickets["ann"])
