"""The package's shape: imports point down only, and importing it is light."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pagefill

PACKAGE = Path(pagefill.__file__).parent
# From the top. A module may import from its own line and from those below.
LAYERS = [
    {"__main__", "cli"},
    {"bench"},
    {"engines"},
    {"compat"},
    {"__init__"},
    {"api"},
    {"runtime"},
    {"backends"},
    {"planner", "kv"},
    {"jit"},
    {"reference"},
    {"spec"},
    {"env", "errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path):
    """The top-level parts of the package that a file imports, at any depth of its code."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for root, part, *_ in (f"{name}.".split(".") for name in names):
            if root == "pagefill":
                yield part if part in DEPTH else "__init__"


def test_every_part_has_a_layer():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == set(DEPTH)


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if DEPTH[part] < DEPTH[part_of(path)]
    ]
    assert upward == []


def test_reference_shares_no_logic_with_what_it_judges():
    assert set(imported_parts(PACKAGE / "reference.py")) <= {"spec", "errors"}


def test_import_loads_no_compiler_and_touches_no_gpu(tmp_path):
    script = """
import sys, torch
before = set(sys.modules)
import pagefill, pagefill.reference, pagefill.compat.aiter, pagefill.engines._plugins
from pagefill.compat import flash_attn, flash_attn_3, flashinfer
print(*sorted(set(sys.modules) - before))
assert not torch.cuda.is_initialized()
"""
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent), "PAGEFILL_CACHE_DIR": str(tmp_path)}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert "pagefill.spec.batch" in loaded
    assert [name for name in loaded if name.split(".")[0] in ("triton", "cuda", "rich", "msgspec")] == []
    assert list(tmp_path.iterdir()) == []
