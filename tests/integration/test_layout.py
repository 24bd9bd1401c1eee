"""The source stays easy to navigate. `make lint` checks the order of the packages."""

from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import nmt


def test_no_modules_import_each_other():
    graph = grimp.build_graph("nmt", cache_dir=None)  # with imports inside functions and under TYPE_CHECKING
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("nmt.models.config") < order.index("nmt.models.transformer")


def test_no_folder_has_more_than_14_modules():
    ((folder, count),) = Counter(path.parent for path in Path(nmt.__file__).parent.rglob("*.py")).most_common(1)
    assert count <= 14, f"split {folder}"
