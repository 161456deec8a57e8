"""The shipped examples, written with blocks, behave as their files do."""

from pathlib import Path

import pytest

import towpath as tp
from towpath.demo import DEFINITION
from towpath.testing import Simulation

EXPENSE = Path(__file__).parents[2] / "examples" / "expense"


def build_order():
    remind = tp.task("demo.remind_warehouse", into="reminded", id="remind")
    post = tp.task("demo.send_by_post", into="tracking", id="post")
    return tp.workflow(
        "demo-order",
        tp.when(tp.var("amount") > 500, tp.task("demo.check_fraud", into="risk", id="check"), name="Large order?"),
        tp.parallel(
            tp.task("demo.charge_card", payload=["amount"], into="receipt", id="charge"),
            tp.task("demo.pack_items", into="packed", id="pack").remind(0.7, remind),
        ),
        tp.task("demo.book_courier", into="tracking", id="courier").catch("NO_COURIER", post),
        tp.end("shipped", terminate=False),
    )


def build_expense():
    daily = tp.timer(every="P1D")
    expires = tp.timer(at=tp.var("deadline")).then(tp.fail("EXPIRED"))
    rejected = tp.fail("REJECTED")
    vote = tp.workflow(
        "director-vote",
        tp.human("vote", "approve", tp.action("reject", rejected), assignee=tp.var("director")).on(
            daily, tp.task("remind_director", id="remind")
        ),
    )
    revised = tp.var("revision.amount", 0)
    rework = tp.human(
        "rework",
        tp.action("resubmit", tp.assign(amount=revised), tp.again(), guard=revised > 0),
        tp.action("withdraw", tp.fail("WITHDRAWN")),
        assignee=tp.var("employee"),
        into="revision",
    ).interrupt_on(expires)
    review = tp.human(
        "review",
        "approve",
        tp.action("return", rework),
        tp.action("reject", rejected),
        assignee=tp.var("approvers.manager"),
        into="comment",
    )
    item = tp.child(
        vote, for_each="approvers.directors", item="director", inputs=["employee", "amount"], output="director"
    )
    directors = tp.children(item, join=2, cancel_remaining=True, into="approved_by")
    return vote, tp.workflow(
        "expense",
        tp.task("find_approvers", into="approvers"),
        tp.loop(review.on(daily, tp.task("remind_manager", id="remind")).interrupt_on(expires)),
        tp.when(tp.var("amount") > 5000, directors.on_unmet(rejected).interrupt_on(expires)),
        tp.task("pay", into="payment"),
    )


def run_steps(definitions, context, steps):
    with Simulation() as sim:
        last = [sim.deploy(item) for item in definitions][-1]
        sim.start(last.id, context)
        observations = [getattr(sim, verb)(*arguments) for verb, *arguments in steps]
        return [(item.state, item.context, len(item.waiting), item.rejected) for item in observations]


def test_demo_order_matches_its_file():
    steps = [("complete", "check", "low"), ("advance", "PT1S"), ("complete", "charge", 1), ("complete", "pack", 2)]
    steps += [("fail", "courier", "NO_COURIER"), ("complete", "post", "P"), ("complete", "remind", True)]
    observations = run_steps([build_order()], {"amount": 640}, steps)
    assert observations == run_steps([DEFINITION], {"amount": 640}, steps)
    assert [state for state, *_ in observations[-2:]] == ["WAITING", "SUCCEEDED"]


def build_votes(action):
    return [("act", "director-vote/vote", action, None, director) for director in ("finance", "technical")]


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ([*build_votes("approve"), ("complete", "pay", "t")], "SUCCEEDED"),
        (build_votes("reject"), "FAILED"),
        ([("advance", "P9D")], "FAILED"),
    ],
)
def test_expense_approval_matches_its_files(ending, state):
    context = {"employee": "engineer", "amount": 9000, "deadline": "2030-01-05T12:00:00Z"}
    steps = [
        ("complete", "find_approvers", {"manager": "lead", "directors": ["finance", "technical", "operations"]}),
        ("advance", "P1D"),
        ("complete", "remind"),
        ("act", "review", "return", "too much", "lead"),
        ("act", "rework", "resubmit", {"amount": 0}, "engineer"),
        ("act", "rework", "resubmit", {"amount": 6000}, "engineer"),
        ("act", "review", "approve", "fine", "lead"),
        *ending,
    ]
    observations = run_steps(build_expense(), context, steps)
    assert observations == run_steps([EXPENSE / "director-vote.yaml", EXPENSE / "expense.yaml"], context, steps)
    assert observations[-1][0] == state
