"""The package's layers: imports go down them, and never in a circle."""

import ast
from graphlib import TopologicalSorter

from bench.outcomes import DEPENDS_ON
from tests.command import ROOT

LAYERS = [
    "cli",
    "run",
    "data",
    "integrations",
    "training",
    "models",
    "generation",
    "nn",
    "tuning",
    "profiling",
    "graphs",
    "planning",
    "cluster",
    "sharding",
]
GROUND = ["kernels", "scheduler"]
LEAVES = ["folders", "messages", "processes", "progress"]  # These import nothing of ours.


def modules():
    """Each file of the package by its dotted name, less `domino_triton.`."""
    package = ROOT / "domino_triton"
    paths = list(package.glob("*.py"))
    for folder in package.iterdir():  # Two are links, which a recursive search would not follow.
        paths += folder.rglob("*.py")
    return {".".join(path.relative_to(package).with_suffix("").parts): path for path in paths}


def imported_names(name, path):
    """Every dotted name that the file imports, inside functions and under TYPE_CHECKING too."""
    package = ["domino_triton", *name.split(".")[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            if node.module:
                start.append(node.module)
            yield from (".".join([*start, alias.name]) for alias in node.names)


def import_graph():
    """The modules of ours that each one imports."""
    files = modules()
    graph = {name: set() for name in files}
    for name, path in files.items():
        for imported in imported_names(name, path):
            top, _, inside = imported.partition(".")
            assert top not in GROUND, f"{name} imports {top} from outside the package"
            if top == "domino_triton" and inside != "__version__":
                parent = inside.rpartition(".")[0]
                candidates = [inside, f"{inside}.__init__", parent, f"{parent}.__init__"]
                graph[name].add(next((each for each in candidates if each in files), "__init__"))
    return graph


def test_imports_go_down_the_layers():
    for name, imported in import_graph().items():
        layer = name.partition(".")[0]
        if layer in ("__init__", "__main__"):
            continue
        if layer in LAYERS:
            allowed = {*LAYERS[LAYERS.index(layer) :], *GROUND, *LEAVES}
        else:
            assert layer in GROUND + LEAVES, f"{layer} is no layer"
            allowed = {layer}
        assert {each.partition(".")[0] for each in imported} <= allowed, name
    assert not (ROOT / "kernels/__init__.py").exists()  # It would shadow Hugging Face's `kernels`.


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()
    assert "nn.engine" in graph["models.decoder"]
    order = list(TopologicalSorter(graph).static_order())  # It raises, and names any circle.
    assert order.index("scheduler.plan") < order.index("models.decoder")


def test_a_benchmarks_pass_depends_on_every_layer_that_a_step_runs():
    hashed = {path for pattern in DEPENDS_ON["benchmarks"] for path in ROOT.glob(pattern)}
    step_layers = [*LAYERS[LAYERS.index("training") :], *GROUND]
    for name, path in modules().items():
        if name.partition(".")[0] in step_layers:
            assert path.resolve() in hashed, name
