import pytest

MANAGER, VOTE = "engineering-manager", "director-vote/vote"


@pytest.fixture
def sim(simulate_example):
    with simulate_example("expense") as sim:
        yield sim


def start_claim(sim, amount, employee="engineer"):
    return sim.start("expense", {"employee": employee, "amount": amount, "deadline": "2030-01-04T12:00:00Z"})


def advance_to_director_vote(sim):
    start_claim(sim, 5001)
    assert sim.act("review", "approve", actor=MANAGER).waiting.count(VOTE) == 3


def test_main_pays_the_claim(run_main):
    *_, paid, outcome = run_main("expense")
    assert paid == "paid 7500.00 to engineer" and outcome.endswith(" is SUCCEEDED")


def test_only_the_employees_manager_may_approve(sim, capsys):
    start_claim(sim, 5000, "sales-rep")
    assert sim.act("review", "approve", actor=MANAGER).rejected
    assert sim.act("review", "approve", actor="sales-rep").rejected
    assert sim.act("review", "approve", actor="sales-manager").state == "SUCCEEDED"
    assert capsys.readouterr().out == "paid 5000.00 to sales-rep\n"


def test_unknown_employee_opens_an_incident_that_can_be_retried(sim):
    assert start_claim(sim, 10, "enginer").incidents == ["find_approvers"]
    assert "review" in sim.retry("find_approvers", {"employee": "engineer"}).waiting


def test_two_approvals_complete_the_vote(sim):
    advance_to_director_vote(sim)
    assert sim.act(VOTE, "approve", actor="finance-director").state == "WAITING"
    assert sim.act(VOTE, "approve", actor="finance-director").rejected
    done = sim.act(VOTE, "approve", actor="operations-director")
    assert (done.state, done.waiting) == ("SUCCEEDED", [])
    assert done.context["approved_by"] == ["finance-director", "operations-director", None]


def test_two_rejections_end_the_claim(sim, capsys):
    advance_to_director_vote(sim)
    assert sim.act(VOTE, "reject", actor="finance-director").state == "WAITING"
    assert sim.act(VOTE, "reject", actor="operations-director").waiting == []
    assert (sim.instance().error.code, capsys.readouterr().out) == ("REJECTED", "")


def test_daily_reminders_until_the_deadline(sim, capsys):
    start_claim(sim, 80)
    assert sim.advance("P3DT11H").state == "WAITING"
    assert sim.advance("PT1H").state == "FAILED"
    sim.advance("P9D")
    assert sim.instance().error.code == "EXPIRED"
    assert capsys.readouterr().out == f"reminder to {MANAGER}: engineer claims 80.00\n" * 3


def test_only_directors_who_have_not_voted_are_reminded(sim, capsys):
    advance_to_director_vote(sim)
    sim.act(VOTE, "approve", actor="finance-director")
    assert (sim.advance("P9D").waiting, sim.instance().error.code) == ([], "EXPIRED")
    reminded = sorted(line.split()[2] for line in capsys.readouterr().out.splitlines())
    assert reminded == ["operations-director:"] * 3 + ["technical-director:"] * 3


def test_rework_changes_the_amount_and_not_the_deadline(sim):
    start_claim(sim, 9000)
    sim.act("review", "return", actor=MANAGER)
    sim.advance("P3D")
    assert sim.act("rework", "resubmit", actor="engineer").rejected
    assert sim.act("rework", "resubmit", {"amount": -1}, actor="engineer").rejected
    assert sim.act("rework", "resubmit", {"amount": 40}, actor="engineer").context["amount"] == 40
    sim.act("review", "return", actor=MANAGER)
    sim.advance("PT12H")
    assert sim.instance().error.code == "EXPIRED"
