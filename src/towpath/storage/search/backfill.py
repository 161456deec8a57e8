"""Indexes the instances that schema version 1 stored. It runs in the transaction of the migration."""

from msgspec import MsgspecError

from towpath._util.errors import TowpathError
from towpath._util.logs import log
from towpath.core.instance import WorkflowState
from towpath.model.definition import WorkflowDefinition
from towpath.storage.database import Procedure, Row, query
from towpath.storage.definitions import decode_definition, read_definition
from towpath.storage.instances import read_instances
from towpath.storage.search.index import add_token_counts
from towpath.storage.snapshots import decode_instance, decode_origin

_BATCH_SIZE = 2048


def backfill_indexes(old_schema_version: int) -> Procedure[None]:
    """SQL cannot do this, because a large state is a sequence of patches, and PostgreSQL rejects NUL in JSON."""
    if old_schema_version != 1:
        return
    after_id = ""
    definitions: dict[tuple[str, str], WorkflowDefinition] = {}
    while rows := (yield query("page_instances_to_index", after_id=after_id, limit=_BATCH_SIZE)):
        requesters: list[Row] = []
        waiting_nodes: list[Row] = []
        for id, state, created_ms, encoded_origin, snapshot in rows:
            try:
                if requester := (origin := decode_origin(encoded_origin)).requester:
                    requesters.append((id, requester, created_ms))
                if state != WorkflowState.WAITING:
                    continue
                if (key := (origin.definition_id, origin.definition_version)) not in definitions:
                    stored = yield from read_definition(*key)
                    definitions[key] = decode_definition(stored.document if stored else b"")
                # Large states are read one at a time, which bounds the memory.
                parts = [snapshot] if snapshot else (yield from read_instances([id]))[0].snapshots
                tokens = decode_instance(id, 0, state, encoded_origin, parts).tokens.values()
            except (MsgspecError, TowpathError, LookupError, TypeError, ValueError) as error:
                log.warning("instance %r cannot be read, so some filters will not find it: %s", id, error)
                continue
            waiting_nodes += [(node_id, created_ms, id) for node_id in add_token_counts({}, tokens, definitions[key])]
        yield query("insert_requesters", requesters)
        yield query("insert_waiting_nodes", waiting_nodes)
        after_id = rows[-1][0]
