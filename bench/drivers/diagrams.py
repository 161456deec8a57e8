"""`draw` or `export_to_bpmn`, layout included, on every valid shape of graph. Reports the slowest."""

import timeit
from xml.etree import ElementTree

import towpath as tp
from bench.drivers.protocol import Load, Result, check, serve
from tests.validation.large_shapes import VALID, build


def run(load: Load) -> Result:
    kind, size = load.shape
    render = {"draw": tp.draw, "export": tp.export_to_bpmn}[kind]

    def seconds(name: str) -> float:
        definition = build(VALID[name], size)
        named = {
            value for element in ElementTree.fromstring(render(definition)).iter() for value in element.attrib.values()
        }
        check(f"nodes missing from {name!r}", set(definition["nodes"]) - named, set())
        return min(timeit.repeat(lambda: render(definition), "import gc; gc.enable()", repeat=load.rounds, number=1))

    return Result(*max((seconds(name), name) for name in VALID))


if __name__ == "__main__":
    serve("Towpath", run)
