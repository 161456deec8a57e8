import towpath as tp
from towpath.core.handlers import NodeHandler


async def test_a_handler_that_raises_after_taking_its_edge_leaves_one_token(app):
    @app.node_type
    class RaisesAfterTake(NodeHandler):
        node_type = "FAULTY"

        def enter(self, step, token, node):
            step.take(token, node.edges[0])
            raise ValueError("too late")

    nodes = {
        "start": {"nodeType": "START"},
        "faulty": {"nodeType": "FAULTY"},
        "next": {"nodeType": "TASK", "config": {"taskType": "work"}},
        "end": {"nodeType": "END"},
    }
    edges = [{"sourceNodeID": a, "destinationNodeID": b} for a, b in zip(nodes, list(nodes)[1:], strict=False)]
    async with app:
        await app.deploy({"id": "p", "nodes": nodes, "edges": edges})
        instance = await (await app.start("p")).instance()
    assert [token.position_node_id for token in instance.tokens.values()] == ["faulty"]
    assert [(incident.code, incident.message) for incident in instance.incidents] == [
        (tp.EngineFaultType.UNKNOWN, "ValueError: too late")
    ]
