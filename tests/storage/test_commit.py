import pytest
from msgspec.structs import replace

from tests.support.flows import build_sequence, build_task, deploy_and_start
from towpath.storage.commit import CommitBatch, commit
from towpath.storage.instances import INSTANCE_VERSION, compute_version_token
from towpath.storage.writes import ConditionalWrite, Precondition


@pytest.mark.parametrize(("is_exclusive", "expected_indexes"), [(False, [0]), (True, [0, 2])])
async def test_exclusive_check_holds_only_for_the_first_write_that_passes(app, is_exclusive, expected_indexes):
    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task()))
        instance = (await app.session().read(run.id)).instance
        token = compute_version_token(instance, instance.version)
        check = replace(INSTANCE_VERSION, is_exclusive=is_exclusive)
        writes = [ConditionalWrite([Precondition(check, (run.id,), value)], []) for value in (token + 1, token, token)]
        result = await app.session().database.write(commit(CommitBatch(writes)))
    assert result.failed_preconditions == {index: writes[index].preconditions for index in expected_indexes}
