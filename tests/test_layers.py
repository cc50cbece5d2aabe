"""The structure of the package: its layers, and the absence of import cycles."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest

PACKAGE = "concept_bayes"
SOURCE = Path(__file__).parents[1] / "src" / PACKAGE
LAYERS = [
    {"progress", "registry", "backend"},
    {"domains"},
    {"linalg"},
    {"model"},
    {"lowering"},
    {"approximation"},
    {"transport"},
    {"mcmc"},
    {"inference"},
    {"interop"},
    {"storage"},
    {"results"},
    {"api", "sampling", "sweeping", "calibration", "__init__"},
    {"io"},
    {"cli"},
]
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def find_imported_names(path):
    """Every imported name, including those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(find_imported_names(path)) for module, path in MODULES.items()}
GRAPH = nx.DiGraph(
    (module, name if name in MODULES else name.rpartition(".")[0])
    for module, names in IMPORTS.items()
    for name in names
    if name.split(".")[0] == PACKAGE
)


def get_layer_index(module):
    name = [*module.split("."), "__init__"][1]
    (index,) = (index for index, layer in enumerate(LAYERS) if name in layer)
    return index


def test_imports_point_down_the_layers():
    assert not [edge for edge in GRAPH.edges if get_layer_index(edge[1]) > get_layer_index(edge[0])]


def test_modules_have_no_import_cycle():
    assert not [modules for modules in nx.strongly_connected_components(GRAPH) if len(modules) > 1]


def test_no_module_is_imported_by_a_string():
    assert not [path for path in MODULES.values() if re.search(r"import_module|__import__", path.read_text())]


def test_no_private_name_is_imported():
    names = [name for names in IMPORTS.values() for name in names if name.startswith(PACKAGE)]
    assert not [name for name in names if name.rpartition(".")[2].startswith("_")]


def test_kernels_import_nothing_of_concepts():
    layers = {imported.split(".")[1] for module, imported in GRAPH.edges if f"{PACKAGE}.mcmc." in module}
    assert layers <= {"linalg", "approximation", "mcmc"}


def test_any_is_rare():
    text = "".join(path.read_text() for path in MODULES.values())
    assert len(re.findall(r"\bAny\b", text)) / text.count("\n") < 8 / 1000


@pytest.mark.parametrize("library", ["sparsax", "numpyro.infer", "arviz"])
def test_unstable_library_is_imported_by_one_module(library):
    importers = [
        module for module, names in IMPORTS.items() if any(name.startswith(library) for name in names)
    ]
    assert len(importers) == 1, importers


def test_numpyro_works_if_arviz_was_imported_first():
    program = "import arviz, concept_bayes as cb; cb.sample; import numpyro; numpyro.factor('f', 0.0)"
    subprocess.run([sys.executable, "-c", program], check=True)
