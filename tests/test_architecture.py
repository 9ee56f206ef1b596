"""Import rules that the contracts in pyproject.toml cannot express."""

from graphlib import TopologicalSorter

import grimp
import pytest

pytestmark = pytest.mark.quick


def test_modules_have_no_import_cycle_but_the_declared_one():
    graph = grimp.build_graph("reshelve", "reshelve_stages", "reshelve_connectors", cache_dir=None)
    graph.remove_import(
        importer="reshelve.stage", imported="reshelve.engine.transform.frame_adapter"
    )
    # The package itself imports its public names only when they are first used.
    modules = graph.modules - {"reshelve"}
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    assert modules <= set(TopologicalSorter(imports).static_order())
