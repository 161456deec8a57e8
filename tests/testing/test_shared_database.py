import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task
from tests.support.messaging import set_start_trigger
from towpath.testing import Simulation

ORDER = set_start_trigger(build_sequence("order", work=build_task()), "MESSAGE", messageName="order")
HOURLY = set_start_trigger(build_sequence("hourly", work=build_task()), "TIMER", timerCycle="R/PT1H")


@pytest.mark.parametrize(
    ("real_work", "named"),
    [(lambda app: app.deploy(HOURLY), "definition 'hourly'"), (lambda app: app.send("paid"), "kept message 'paid'")],
)
async def test_database_with_real_work_is_rejected_untouched(app, db_url, rows, real_work, named):
    def held():
        return [rows(f"SELECT * FROM tp.{table}") for table in ("starts", "messages", "definitions", "instances")]

    async with app:
        await real_work(app)
    before = held()
    with pytest.raises(tp.InvalidValue, match=named):
        await Simulation(db=db_url).__aenter__()
    assert held() == before


async def test_simulation_leaves_no_state_that_affects_later_work(app, db_url, rows):
    for restart in (False, True):
        async with Simulation(db=db_url, restart=restart) as simulation:
            for definition in (ORDER, HOURLY, build_sequence(work=build_task())):
                await simulation.deploy(definition)
            await simulation.start("flow")
            await simulation.message("order", key=1)
            await simulation.message("unheard")
            await simulation.advance("PT1H")
        assert rows.count("instances", "state = 'WAITING' AND substr(id, 1, 11) = 'simulation-'") == 3
        assert (rows.count("starts"), rows.count("messages")) == (0, 0)
    async with app:
        assert (await app.deploy(ORDER)).current
        assert (await app.send("order", key=1)).outcome == "started"
