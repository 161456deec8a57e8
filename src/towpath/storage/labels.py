"""The table `labels`, which is the searchable copy of the labels in each instance's state."""

from collections import defaultdict
from collections.abc import Iterable

from towpath.core.changes import Changes
from towpath.core.instance import TERMINAL_STATES
from towpath.storage.database import Procedure, query
from towpath.storage.writes import Rows


def build_label_rows(changes: Changes) -> Rows:
    """The rows have a copy of the instance's end time, so all are rewritten in the step that sets it."""
    instance, labels = changes.instance, changes.instance.labels
    has_end_changed = (instance.state in TERMINAL_STATES) != (changes.base_state in TERMINAL_STATES)
    names = dict.fromkeys([*changes.labels, *labels]) if has_end_changed else changes.labels
    return [
        ("upsert_labels", (instance.id, name, labels[name]))
        if name in labels
        else ("delete_labels", (instance.id, name))
        for name in names
    ]


def read_labels(instance_ids: Iterable[str]) -> Procedure[defaultdict[str, dict[str, str]]]:
    """Return the labels of each instance, sorted by name."""
    labels_by_id: defaultdict[str, dict[str, str]] = defaultdict(dict)
    rows = yield query("list_labels_of_instances", [(id,) for id in instance_ids])
    for instance_id, name, value in sorted(map(tuple, rows)):
        labels_by_id[instance_id][name] = value
    return labels_by_id
