"""Prometheus metrics. They are computed for each scrape, so there is no registry that two apps could share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from towpath.app.app import App
from towpath.core.instance import TERMINAL_STATES, WorkflowState
from towpath.storage.outbox import ReceiverStatus
from towpath.storage.overview import DefinitionOverview, IncidentGroup, Lags

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
"""The media type of the result of `render`. The constant in prometheus_client differs between its releases."""


async def render(app: App) -> bytes:
    """Return the current metrics of `app`, which must be open, in the Prometheus text format.

    Raises:
        StoreError: The database is not available.
    """
    metrics = [
        _build_metric("steps_total", "Steps that this process has committed.", [], {(): app.session().steps_committed}),
        *_build_instance_metrics(await app.overview.definitions()),
        _build_incident_metric(await app.overview.incident_groups()),
        *_build_lag_metrics(await app.overview.lags(), app.settings.tasks),
        *_build_outbox_metrics(await app.outbox.receivers()),
    ]
    return generate_latest(_Collector(metrics))


class _Collector(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _build_instance_metrics(definitions: Sequence[DefinitionOverview]) -> Iterator[Metric]:
    # Zero counts are included, because Prometheus sees no increase in a counter's first sample.
    started = {(definition.id,): sum(definition.states.values()) for definition in definitions}
    yield _build_metric("instances_started_total", "Instances ever created in the database.", ["definition"], started)
    for name, help, states in (
        ("instances_ended_total", "Instances that have ever ended in the database.", sorted(TERMINAL_STATES)),
        ("instances_live", "Instances that have not ended.", [WorkflowState.DRAFT, WorkflowState.WAITING]),
    ):
        samples = {(item.id, state.value): item.states.get(state, 0) for item in definitions for state in states}
        yield _build_metric(name, help, ["definition", "state"], samples)


def _build_incident_metric(groups: Sequence[IncidentGroup]) -> Metric:
    samples = {(group.definition_id, group.node_id, group.code): group.count for group in groups}
    return _build_metric("incidents_open", "Open incidents.", ["definition", "node", "code"], samples)


def _build_lag_metrics(lags: Lags, task_types: Iterable[str]) -> Iterator[Metric]:
    ages = {(task_type,): ms / 1000 for task_type, ms in (dict.fromkeys(task_types, 0) | lags.jobs_ms).items()}
    yield _build_metric(
        "queue_age_seconds", "Age of the oldest ready job that no worker has claimed.", ["task_type"], ages
    )
    yield _build_metric("timer_lag_seconds", "How late the most overdue timer is.", [], {(): lags.timer_ms / 1000})


def _build_outbox_metrics(receivers: Sequence[ReceiverStatus]) -> Iterator[Metric]:
    samples = {(receiver.name, "waiting"): receiver.waiting for receiver in receivers}
    samples |= {(receiver.name, "given_up"): receiver.given_up for receiver in receivers}
    yield _build_metric("events_undelivered", "Outbox events that are not delivered.", ["receiver", "status"], samples)
    flags = {(receiver.name,): int(receiver.disabled) for receiver in receivers}
    yield _build_metric("receiver_disabled", "1 if the receiver answered 410 and gets no events.", ["receiver"], flags)


def _build_metric[K: tuple[str, ...]](
    name: str, help: str, labels: Sequence[str], samples: Mapping[K, float]
) -> Metric:
    """Build a counter if `name` ends in `_total`, else a gauge. The keys of `samples` are the values of `labels`."""
    family = Metric(f"towpath_{name.removesuffix('_total')}", help, "counter" if name.endswith("_total") else "gauge")
    for label_values, value in samples.items():
        family.add_sample(f"towpath_{name}", dict(zip(labels, label_values, strict=True)), value)
    return family
