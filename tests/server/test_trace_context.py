from opentelemetry.sdk.trace import TracerProvider

import towpath as tp
from tests.support.flows import build_sequence, build_task

TRACE_ID = "ab" * 16


async def test_trace_context_propagates_from_request_to_remote_worker(serve, token):
    app = tp.App("memory://", tracer_provider=TracerProvider(shutdown_on_exit=False))
    async with (await serve(tp.create_server(app, token=token))).client() as client:
        await app.deploy(build_sequence(a=build_task()))
        traced = {"traceparent": f"00-{TRACE_ID}-{'cd' * 8}-01"}
        await client.post("/api/v1/instances", json={"definitionID": "flow"}, headers=traced)
    [job] = await app.jobs.lease("work")
    assert job.traceparent.split("-")[1] == TRACE_ID
