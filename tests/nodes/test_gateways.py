import pytest

from tests.support.core_harness import CoreHarness, build_increment_effect
from tests.validation.sketch import parse_sketch
from towpath.core.triggers import MessageReceived


def test_first_event_of_race_cancels_other_branches():
    run = CoreHarness(parse_sketch("start>race>msg1>a>end race>msg2>b>end"))
    run.send("msg2", MessageReceived)
    assert (run.waiting, run.instance.scopes) == (["b"], {})


RACE = parse_sketch("start>race>msg>a>d>after>end race>f1>b>m1>j1>d stop_b>m1 f1>c>j1 race>e>d")


def test_winning_event_cancels_nested_forks_and_boundary_events():
    run = CoreHarness(RACE)
    run.send("msg", MessageReceived)
    assert run.waiting == ["a"]
    run.complete("a")
    assert (run.waiting, run.instance.scopes) == (["after"], {})


def test_discriminator_cancels_all_other_branches():
    run = CoreHarness(RACE)
    run.complete("c")
    run.complete("e")
    assert (len(run.instance.tokens), run.waiting, run.instance.scopes) == (1, ["after"], {})


def test_branch_without_wait_wins_before_others_start():
    run = CoreHarness(
        parse_sketch("start>race>d>after>end race>a>d", a={"effects": [build_increment_effect("entered")]})
    )
    assert (run.waiting, run.context) == (["after"], {})


def test_won_race_keeps_order_of_scopes():
    run = CoreHarness(parse_sketch("start>f1>race1>msg1>a>d1>j1>end race1>msg2>d1 f1>f2>b>j2>j1 f2>j2"))
    before = list(run.instance.scopes)
    run.send("msg1", MessageReceived)
    assert list(run.instance.scopes) == before


def test_loops_with_shared_header_have_separate_counts():
    definition = parse_sketch(
        "start>m1>x1?m1 x1!m2 x1=m2>x2?m1 x2!end x2=end",
        m1={"effects": [build_increment_effect("pass_count")]},
        x1={"maxLoopIterations": 2},
        x2={"maxLoopIterations": 3},
    )
    run = CoreHarness(definition, {"go": True})
    assert (run.instance.state, run.context["pass_count"]) == ("SUCCEEDED", 3 * 4)


@pytest.mark.parametrize("order", [("adjust", "notify"), ("notify", "adjust")])
def test_local_write_in_non_interrupting_branch_survives_join(order):
    definition = parse_sketch(
        "start>a>end side_a>f1>adjust>j1>pay>end f1>notify>j1",
        side_a={"config": {"messageName": "refund", "resultVariable": "amount"}},
        adjust={"config": {"taskType": "adjust", "resultVariable": "amount"}},
        pay={"config": {"taskType": "pay", "payloadVariables": ["amount"]}},
    )
    run = CoreHarness(definition)
    run.send("side_a", MessageReceived, 100)
    for node in order:
        run.complete(node, 80)
    assert run.get_token("pay").wait.data == {"amount": 80}
