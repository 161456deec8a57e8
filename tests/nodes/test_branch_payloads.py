"""The payload of a non-interrupting branch behaves like any variable in the scopes inside that branch."""

import pytest

from tests.support.event_subprocesses import add_event_subprocess, add_subprocess_contents
from tests.support.flows import build_event, build_graph, build_sequence, build_task

SCOPE = {"nodeType": "SCOPE"}
COPY_AMOUNT = {"nodeType": "END", "effects": [{"set": {"seen": {"var": "amount"}}}]}


@pytest.mark.parametrize("handler", ["event subprocess", "boundary event"])
async def test_write_to_branch_payload_is_visible_to_error_handler(sim, handler):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE", nodes={"box": SCOPE}, resultVariable="amount")
    add_subprocess_contents(definition, "box", adjust=build_task(result="amount"), pay=build_task())
    if handler == "event subprocess":
        add_event_subprocess(definition, "broken", "ERROR", parent="refund", nodes={"copy": COPY_AMOUNT})
    else:
        nodes = {"broken": build_event("ERROR", on="box", errorCode="broken"), "copy": COPY_AMOUNT}
        definition["nodes"] |= {node_id: node | {"parentNodeID": "refund"} for node_id, node in nodes.items()}
        definition["edges"] += build_graph("", {}, [*nodes])["edges"]
    await sim.deploy(definition)
    await sim.start("flow")
    await sim.message("refund", payload=100)
    await sim.complete("adjust", 80)
    await sim.message("refund", payload=5)
    assert (await sim.fail("pay", "broken")).context == {"amount": 5, "seen": 80}


async def test_write_to_branch_payload_is_visible_to_next_iteration_and_after_the_last(sim):
    double = {"effects": [{"set": {"amount": {"*": [{"var": "amount"}, 2]}}}]}
    nodes = {"each": build_task() | double | {"multiInstance": {"count": 2, "sequential": True}}, "copy": COPY_AMOUNT}
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE", nodes=nodes, resultVariable="amount")
    await sim.deploy(definition)
    await sim.start("flow")
    await sim.message("refund", payload=3)
    await sim.complete("each")
    assert (await sim.complete("each")).context == {"amount": 12, "seen": 12}


async def test_item_variable_shadows_branch_payload(sim):
    loop = {
        "forEach": {"var": "amount"},
        "itemVariable": "amount",
        "output": {"var": "amount"},
        "resultVariable": "all",
    }
    definition = build_sequence(work=build_task())
    nodes = {"each": build_task() | {"multiInstance": loop}, "copy": COPY_AMOUNT}
    add_event_subprocess(definition, "refund", "MESSAGE", nodes=nodes, resultVariable="amount")
    await sim.deploy(definition)
    await sim.start("flow")
    await sim.message("refund", payload=[1, 2])
    await sim.complete("each")
    assert (await sim.complete("each")).context == {"amount": [1, 2], "all": [1, 2], "seen": [1, 2]}


async def test_input_of_subprocess_shadows_branch_payload(sim):
    definition = build_sequence(work=build_task())
    box = SCOPE | {"mapping": {"inputs": {"amount": 7}}}
    add_event_subprocess(definition, "refund", "MESSAGE", nodes={"box": box}, resultVariable="amount")
    add_subprocess_contents(definition, "box", copy=COPY_AMOUNT)
    await sim.deploy(definition)
    await sim.start("flow")
    assert (await sim.message("refund", payload=100)).context == {"amount": 100, "seen": 7}


async def test_output_of_nested_event_subprocess_overwrites_payload_that_its_input_shadows(sim):
    definition = build_sequence(work=build_task())
    add_event_subprocess(definition, "refund", "MESSAGE", resultVariable="amount")
    add_event_subprocess(definition, "cap", "MESSAGE", parent="refund", interrupting=True)
    definition["nodes"]["cap"]["mapping"] = {"inputs": {"amount": 50}, "outputs": {"amount": {"var": "amount"}}}
    definition["nodes"]["refund"]["mapping"] = {"outputs": {"paid": {"var": "amount"}}}
    await sim.deploy(definition)
    await sim.start("flow")
    await sim.message("refund", payload=100)
    await sim.message("cap")
    assert (await sim.complete("cap_task")).context == {"amount": 50, "paid": 50}
