import pytest

from tests.support.core_harness import CoreHarness
from tests.validation.sketch import parse_sketch
from towpath.core.step import create_first_step
from towpath.core.triggers import MessageReceived, TaskCompleted, TaskFailed

VIEW_NAMES = (
    "created_jobs",
    "opened_waits",
    "closed_waits",
    "closed_subscriptions",
    "opened_incidents",
    "closed_incidents",
)
CLOSED_VIEWS = {"closed_waits": ["a", "stop_a"], "closed_subscriptions": ["stop_a"]}


def get_views(changes):
    """Return the node IDs in each view that is not empty."""
    views = {name: sorted(token.position_node_id for token in getattr(changes, name)) for name in VIEW_NAMES}
    return {name: node_ids for name, node_ids in views.items() if node_ids}


@pytest.fixture
def run():
    return CoreHarness(parse_sketch("start>a>b>end stop_a>end"))


def test_entering_a_task_creates_its_job_and_opens_its_boundary_subscription(run):
    assert get_views(run.changes) == {"created_jobs": ["a"], "opened_waits": ["a", "stop_a"]}


def test_a_completed_job_closes_its_wait_and_its_subscription(run):
    run.complete("a")
    assert get_views(run.changes) == {"created_jobs": ["b"], "opened_waits": ["b"], **CLOSED_VIEWS}


def test_an_interrupted_job_closes_its_wait_and_its_subscription(run):
    run.send("stop_a", MessageReceived)
    assert get_views(run.changes) == CLOSED_VIEWS


def test_an_incident_closes_the_job_and_its_retry_does_not_reopen_the_subscription(run):
    run.send("a", TaskFailed, "BOOM")
    assert get_views(run.changes) == {"closed_waits": ["a"], "opened_incidents": ["a"]}
    run.retry()
    assert get_views(run.changes) == {"created_jobs": ["a"], "opened_waits": ["a"], "closed_incidents": ["a"]}


def test_a_job_that_is_created_and_completed_within_one_batch_is_in_no_view(run):
    step = create_first_step(run.plan, run.instance)
    for node_id in "ab":
        step.apply(TaskCompleted(run.get_token(node_id).ticket), 0)
    assert get_views(step.changes) == CLOSED_VIEWS
