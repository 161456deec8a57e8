import json

from hypothesis import given, settings, strategies as st

from tests.support.case_definitions import load_case_definitions
from towpath.formats.documents import parse_document
from towpath.formats.loading import read_draft
from towpath.formats.writing import definition_digest, definition_to_dict, definition_to_json, definition_to_yaml
from towpath.model.definition import WorkflowDefinition, WorkflowDefinitionDerivedData

SHORT = {
    "id": "p",
    "nodes": {
        "s": {"nodeType": "START"},
        "v": {"nodeType": "VOTE", "config": {"quorum": None, "size": 10**30}},
        "w1": {"nodeType": "EVENT", "eventType": "TIMER", "attachedToNodeID": "v"},
        "w2": {"nodeType": "EVENT", "eventType": "ERROR", "attachedToNodeID": "v"},
    },
    "edges": [
        {"sourceNodeID": "s", "destinationNodeID": "v", "condition": False},
        {"id": "e", "sourceNodeID": "s", "destinationNodeID": "v"},
    ],
}


def compute_digest(**fields):
    return definition_digest(read_draft(SHORT | fields))


def reorder_nodes(*keys):
    return {key: SHORT["nodes"][key] for key in keys}


def test_every_example_round_trips_in_every_format():
    for document in [SHORT, *load_case_definitions()]:
        draft = read_draft(document)
        written = definition_to_dict(draft)
        assert json.loads(definition_to_json(draft)) == written
        assert parse_document(definition_to_yaml(draft).encode(), yaml=True) == written
        assert read_draft(written) == read_draft(draft) == draft
        assert list(written["nodes"]) == list(document["nodes"])


def test_defaults_and_derived_data_are_omitted():
    draft = read_draft(SHORT)
    derived = WorkflowDefinitionDerivedData(loop_back_edge_ids_by_split_node_id={"a": "b"})
    definition = WorkflowDefinition(id="p", nodes=draft.nodes, edges=draft.edges, derived=derived)
    assert definition_to_dict(definition) == SHORT
    assert definition_digest(definition) == definition_digest(draft)


def test_dict_is_independent_copy():
    draft = read_draft(SHORT)
    definition_to_dict(draft)["nodes"]["v"]["config"].clear()
    assert draft == read_draft(SHORT)


def test_digest_ignores_formatting():
    start = {"config": {"triggerType": "manual"}, "effects": [], "name": None, "id": "s", "nodeType": "start"}
    assert compute_digest(nodes=SHORT["nodes"] | {"s": start}) == compute_digest()
    assert compute_digest(nodes=reorder_nodes("w1", "v", "w2", "s")) == compute_digest()
    assert compute_digest(metadata={"a": 1, "b": 2}) == compute_digest(metadata={"b": 2, "a": 1})


def test_digest_changes_with_semantics():
    digests = [
        compute_digest(),
        compute_digest(nodes=reorder_nodes("s", "v", "w2", "w1")),
        compute_digest(edges=SHORT["edges"][::-1]),
        compute_digest(metadata={"a": 1}),
        compute_digest(metadata={"a": True}),
    ]
    assert len(set(digests)) == len(digests)


LONG = "n" * 256
EDGES = st.fixed_dictionaries(
    {
        "sourceNodeID": st.just(LONG),
        "destinationNodeID": st.sampled_from(["b", "b#2"]),
        "id": st.sampled_from([None, "e", f"{LONG}->b"]),
    }
).filter(lambda edge: edge["destinationNodeID"] == "b" or edge["id"] in (None, "e"))


@settings(derandomize=True, deadline=None)
@given(st.lists(EDGES, max_size=6))
def test_colliding_edge_ids_round_trip(edges):
    draft = read_draft(SHORT | {"edges": edges})
    assert read_draft(definition_to_dict(draft)) == draft


def test_deepest_condition_round_trips():
    condition = True
    for _ in range(100):
        condition = {"!": [condition]}
    draft = read_draft(SHORT | {"edges": [SHORT["edges"][0] | {"condition": condition}]})
    assert read_draft(parse_document(definition_to_yaml(draft).encode(), yaml=True)) == draft
