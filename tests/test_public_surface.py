"""What is public stays as public_surface.txt pins it. Names, flags and optional parameters may be added."""

import inspect
from pathlib import Path

import pytest
import torch

import pagefill
from public_surface import PACKAGES, surface

LINES = Path(__file__).with_name("public_surface.txt").read_text("utf-8").splitlines()
PINNED = {name: form.strip() for name, _, form in (line.partition(":") for line in LINES)}
if "pagefill.engines" not in PACKAGES:  # its public module needs transformers
    PINNED = {name: form for name, form in PINNED.items() if not name.startswith("pagefill.engines")}


def breaks(old, new):
    """What a caller of the `old` form would trip over in the `new` one."""
    if not old.startswith("("):
        return sorted(set(old.split()) - set(new.split()))
    functions = (eval(f"lambda {form[1:-1]}: None", {"torch": torch}) for form in (old, new))
    before, after = (inspect.signature(function).parameters for function in functions)
    changed = [name for name in before if after.get(name) != before[name]]
    placed = (name for name in before if before[name].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD)
    moved = [name for name, there in zip(placed, after, strict=False) if name != there]
    added = (p for name, p in after.items() if name not in before and not str(p).startswith("*"))
    return sorted({*changed, *moved, *(p.name for p in added if p.default is p.empty)})


def test_nothing_pinned_has_changed():
    now = surface()
    assert sorted(PINNED.keys() - now.keys()) == []
    assert {name: broken for name in PINNED if (broken := breaks(PINNED[name], now[name]))} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=1, extra=0, *, c=2, d=3)", []),
        ("(a, extra=0, b=1, *, c=2)", ["b"]),
        ("(a, b=2, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=1, *, d)", ["c", "d"]),
    ],
)
def test_only_additions_pass(new, broken):
    assert breaks("(a, b=1, *, c=2)", new) == broken


def test_the_keywords_of_every_constructor():
    """The signatures show these only as `**keywords`."""
    tables = {
        "from_block_table": ([[0]], [1]),
        "from_page_list": ([0, 1], [0]),
        "from_token_table": ([[0]], [0], [1]),
        "from_varlen": (),
    }
    for name, table in tables.items():
        for rule, value in {"mask": [True], "tree_mask": [True], "key_ranges": [[0, 1]]}.items():
            assert rule in repr(
                getattr(pagefill.Batch, name)([0, 1], *table, max_kv_tokens=1, **{rule: value})
            )


def test_a_refusal_is_a_value_error():
    assert issubclass(pagefill.PagefillError, ValueError)


def test_the_package_offers_only_its_public_names():
    offered = {name for name, value in vars(pagefill).items() if not inspect.ismodule(value)}
    assert {name for name in offered if not name.startswith("_")} == set(pagefill.__all__)
    assert [name for name in vars(pagefill.Batch.from_varlen([0])) if not name.startswith("_")] == []
