import ast
import subprocess
import sys
from pathlib import Path

import rlkernels

PACKAGE = Path(rlkernels.__file__).parent
LAYERS = [
    "_C",
    "_checks",
    "_files",
    "objectives",
    "results",
    "backends",
    "ops",
    "models",
    "recording",
    "audit",
    "diagnostics",
    "integrations",
    "serving",
    "cli",
    "__main__",
]
OPTIONAL = ["triton", "rich", "matplotlib", "transformers", "trl", "verl", "tinker", "ray", "peft"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("rlkernels.")}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), path
        assert "_C" not in used or path == PACKAGE / "backends" / "cpu.py", path


def test_importing_and_using_the_cpu_loads_nothing_optional():
    program = f"""
import sys, torch, rlkernels as rk
assert not rk.objectives.tracer._LATEST, "the import traced an objective"
x = torch.zeros(3, requires_grad=True)
rk.policy_loss(x, x, x, objective=rk.DPPO()).loss.backward()
print([name for name in {OPTIONAL} if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
