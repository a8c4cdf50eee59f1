"""Imports run one way, between the levels of the package and within each of them."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import hf_clm

PACKAGE = Path(hf_clm.__file__).parent
# A module may import only from its own level and those below.
LEVELS = [
    {"__main__"},
    {"cli"},
    {"commands"},
    {"sweep"},
    {"run"},
    {"job"},
    {"report"},
    {"trainer"},
    {"callbacks"},
    {"evaluation"},
    {"checkpoints"},
    {"speed"},
    {"data"},
    {"backends"},
    {"model", "optim", "schedule"},
    {"config"},
    {"system", "errors"},
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}

Graph = dict[str, set[str]]


def import_graph(package: Path) -> Graph:
    """For each module, the modules that it imports anywhere, also in functions and for types only.

    Names are relative to the package. Its top `__init__` is left out, since it only lists the public names.
    """
    files = {}
    for file in package.rglob("*.py"):
        name = ".".join(file.relative_to(package).with_suffix("").parts)
        if name != "__init__":
            files[name.removesuffix(".__init__")] = file
    public_names = public_name_homes(package)

    graph = {}
    for module, file in files.items():
        graph[module] = set()
        for name in imported_names(file):
            name = public_names.get(name, name)
            while name and name not in files:
                name = name.rpartition(".")[0]
            if name and name != module:
                graph[module].add(name)
    return graph


def public_name_homes(package: Path) -> dict[str, str]:
    """`from hf_clm import ClmTrainer` imports the module that defines ClmTrainer."""
    return {name.rpartition(".")[2]: name for name in imported_names(package / "__init__.py")}


def imported_names(file: Path) -> list[str]:
    """What the file imports from hf_clm, as in "system.ranks.together"."""
    names = []
    for statement in ast.parse(file.read_text()).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            continue  # An entry point, which does not run when the module is imported.
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name.removeprefix("hf_clm.") for name in names if name.startswith("hf_clm.")]


def upward_imports(graph: Graph) -> list[tuple[str, str]]:
    def level(module: str) -> int:
        return LEVEL[module.partition(".")[0]]

    return sorted((module, target) for module in graph for target in graph[module] if level(target) < level(module))


def between_siblings(graph: Graph) -> Graph:
    """The imports as seen from the package that holds both ends: a.x.m → a.y.n becomes a.x → a.y."""
    siblings = defaultdict(set)
    for module, targets in graph.items():
        for target in targets:
            for depth, (ours, theirs) in enumerate(zip(module.split("."), target.split("."), strict=False)):
                if ours != theirs:
                    parent = module.split(".")[:depth]
                    siblings[".".join([*parent, ours])].add(".".join([*parent, theirs]))
                    break
    return dict(siblings)


def reachable(graph: Graph, start: str) -> set[str]:
    reached, pending = set(), list(graph[start])
    while pending:
        name = pending.pop()
        if name not in reached:
            reached.add(name)
            pending += graph.get(name, ())
    return reached


def cycles(graph: Graph) -> list[set[str]]:
    """The groups of modules, and of packages, in which each member leads to every other."""
    groups = []
    for imports in (graph, between_siblings(graph)):
        reach = {name: reachable(imports, name) for name in imports}
        for name in sorted(imports):
            group = {other for other in reach[name] if name in reach.get(other, ())}
            if group and group not in groups:
                groups.append(group)
    return groups


def test_imports_run_one_way():
    assert upward_imports(import_graph(PACKAGE)) == []


def test_no_modules_or_packages_import_each_other():
    assert cycles(import_graph(PACKAGE)) == []


def planted(sources: dict[str, str]) -> Graph:
    """The import graph of a package of these files."""
    sources = {"__init__.py": "from hf_clm.trainer import ClmTrainer", **sources}
    for name, source in sources.items():
        file = Path("hf_clm", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    return import_graph(Path("hf_clm"))


@pytest.mark.parametrize(
    "source",
    [
        "from hf_clm.trainer import ClmTrainer",
        "from hf_clm import trainer",
        "from hf_clm import ClmTrainer",
        "import hf_clm.trainer",
        "def late():\n    import hf_clm.trainer as trainer",
    ],
)
def test_a_planted_upward_import_is_found(source):
    graph = planted({"trainer.py": "", "data/order.py": source})
    assert upward_imports(graph) == [("data.order", "trainer")]


def test_a_planted_cycle_of_modules_is_found():
    sources = {
        "data/a.py": "from hf_clm.data import b",
        "data/b.py": "from hf_clm.data.c import name",
        "data/c.py": "def late():\n    import hf_clm.data.a",
        "data/d.py": "from hf_clm.data import a",
    }
    assert cycles(planted(sources)) == [{"data.a", "data.b", "data.c"}]


@pytest.mark.parametrize(("one", "other"), [("model", "optim"), ("data.reading", "data.store")])
def test_a_planted_cycle_of_packages_is_found_though_no_modules_form_one(one, other):
    sources = {}
    for package, target in ((one, other), (other, one)):
        folder = package.replace(".", "/")
        sources[f"{folder}/high.py"] = f"from hf_clm.{target} import low"
        sources[f"{folder}/low.py"] = ""
    assert cycles(planted(sources)) == [{one, other}]
