"""Typed values keep their types in a storage that holds only JSON values."""

from decimal import Decimal

import pytest

from tests.support.builder_driver import EngineHarness, SortedJsonStorage
from tests.support.flows import build_sequence, build_task
from towpath._util.stored_json import collect_tags
from towpath.ports.records import decode_record

AMOUNT = Decimal("1.10")


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(
    ("context", "result", "expected_names"),
    [({}, AMOUNT, {"total"}), ({"price": AMOUNT}, 1, {"price"}), ({"total": AMOUNT}, 1, set())],
)
async def test_typed_variables_keep_their_types_in_later_steps(context, result, expected_names, is_queued):
    definition = build_sequence(a=build_task(result="total"), b=build_task(), c=build_task("last"))
    harness = EngineHarness(definition, storage=SortedJsonStorage())

    async def complete_task(instance_id, ticket, task_type, *_):
        if task_type != "last":
            await harness.engine.on_task_completed(instance_id, ticket, result)

    if is_queued:
        harness.on["dispatch"] = complete_task
    instance_id = await harness.engine.start("flow", None, context)
    if not is_queued:
        for index in range(2):
            await complete_task(*harness.calls["dispatch"][index])
    instance, _ = decode_record(await harness.storage.load(instance_id))
    assert (instance.version, set(collect_tags(instance.context) or ())) == (3, expected_names)
