"""`lint-imports` orders the packages. This test also orders the modules within each package."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("towpath", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises `CycleError`, which lists its modules.
    assert order.index("towpath.core.step") < order.index("towpath.app.app")
