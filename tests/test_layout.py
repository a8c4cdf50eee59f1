import ast
from pathlib import Path

import hf_clm

# A module may import only from its own level and those below.
LEVELS = [
    {"__main__", "cli", "commands", "run"},
    {"job", "report"},
    {"trainer", "lifecycle"},
    {"callbacks", "evaluation"},
    {"checkpoints"},
    {"speed"},
    {"data"},
    {"model", "optim", "schedule"},
    {"config"},
    {"system", "errors", "__version__"},
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}


def test_imports_run_one_way():
    package, upward = Path(hf_clm.__file__).parent, []
    for file in package.rglob("*.py"):
        parts = file.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if parts != ("__init__",) and isinstance(node, ast.ImportFrom) and node.module.startswith("hf_clm."):
                targets = [node.module.split(".")[1]]
                upward += [(file.name, target) for target in targets if LEVEL[target] < LEVEL[parts[0]]]
    assert upward == []
