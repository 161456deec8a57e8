import random

import towpath as tp
from tests.support.flows import build_parallel, build_task, deploy_and_start, wait_for_context
from towpath.core.triggers import TaskCompleted


async def test_a_large_state_is_patched_compacted_and_read_back(app, db_url, rows):
    rng, expected, patch_counts = random.Random(1), {"padding": "x" * 4000}, []
    async with app, tp.App(db_url) as other:
        run = await deploy_and_start(
            app, build_parallel(**{f"t{n}": build_task(result=f"v{n % 3}") for n in range(60)}), expected
        )
        jobs = await run.jobs()
        rng.shuffle(jobs)
        while jobs:
            job = jobs.pop()
            value = expected[f"v{int(job.node_id[1:]) % 3}"] = rng.choice([None, job.node_id * 200])
            await rng.choice([app, app, other]).run(run.id).trigger(TaskCompleted(job.ticket, value))
            instance = await run.instance()
            assert instance.context == expected
            assert {token.ticket for token in instance.waiting} >= {job.ticket for job in jobs}
            patch_counts.append(rows.count("patches"))
        assert await wait_for_context(run) == expected
    peak_index = patch_counts.index(max(patch_counts))
    assert patch_counts[peak_index] > 5
    assert 1 in patch_counts[1:]
    assert rows.count_remaining_work() == {}
