"""The package's shape: imports point down and form no cycle, and importing it is light."""

import ast
import graphlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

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


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}


def nodes_that_run(node):
    """Like `ast.walk`, without what is under `if TYPE_CHECKING`."""
    yield node
    test = ast.unparse(node.test) if isinstance(node, ast.If) else None
    types_only = test in ("TYPE_CHECKING", "typing.TYPE_CHECKING")
    for child in node.orelse if types_only else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def imported_modules(source, package, walk=ast.walk):
    """The modules of pagefill that a file imports, at any depth of its code."""
    for node in walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if name.partition(".")[0] == "pagefill":
                yield name if name in MODULES else name.rpartition(".")[0]


def imports_of(path, walk=ast.walk):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    return set(imported_modules(path.read_text("utf-8"), package, walk))


def imported_parts(path):
    return {part_of(MODULES[module]) for module in imports_of(path)}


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


def test_no_import_cycle():
    """An import inside a function hides a cycle from Python, but not from a reader."""
    graph = {module: imports_of(path, nodes_that_run) for module, path in MODULES.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_imports_in_functions_count_and_those_for_types_do_not():
    source = """
import pagefill.env, torch
from pagefill import Batch, backends
if TYPE_CHECKING:
    from pagefill import cli
else:
    from pagefill import api
def late():
    from ..errors import refusal
"""
    found = set(imported_modules(source, "pagefill.spec", nodes_that_run))
    assert found == {"pagefill", "pagefill.env", "pagefill.backends", "pagefill.api", "pagefill.errors"}


def test_reference_shares_no_logic_with_what_it_judges():
    assert imported_parts(PACKAGE / "reference.py") <= {"spec", "errors"}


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
