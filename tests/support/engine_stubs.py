"""What the tests of both plugins share. They drive a plugin's hooks where its engine is not installed.

tests/engines runs the real engines.
"""

import importlib
import sys
from types import SimpleNamespace as Names

import pytest
import torch

from compat_support import FP8, Ragged

BF16, PAGE, PAGES, WIDTH = torch.bfloat16, 16, 400, 320
SCALES = {"k_scale": 0.25, "v_scale": 0.5}


def cached(r, dtype):
    """Take the new tokens out of `r`'s caches, in `dtype`. Returns their real K and V, slots and scales."""
    scales = SCALES if dtype == FP8 else {}
    r.k, r.v, r.k_cache, r.v_cache = (x.to(dtype).to(BF16) for x in (r.k, r.v, r.k_cache, r.v_cache))
    k, v = r.take_newest(r.new)
    r.k, r.v, r.k_cache, r.v_cache = (x.to(dtype) for x in (r.k, r.v, r.k_cache, r.v_cache))
    slots = torch.cat([own[len(own) - new :] for own, new in zip(r.slots, r.new, strict=True)])
    return k * scales.get("k_scale", 1), v * scales.get("v_scale", 1), slots, scales


def fill(buffer, values, rest):
    buffer.fill_(rest)[tuple(map(slice, values.shape))] = values


def marked_at_the_windows_edge():
    """Weights are equal. Column 0 counts the oldest of 4096 keys, and column 1 the key before it."""
    r = Ragged("cpu", [(1, 5000)])
    r.q.zero_()
    r.v_cache.zero_().flatten(0, 1)[r.slots[0][[904, 903]], :, [0, 1]] = 4096
    return r


def load_plugin(name, modules):
    """A fresh import of `pagefill.engines.<name>`, over `modules`: the names in each of the engine's."""
    package = f"pagefill.engines.{name.partition('.')[0]}."
    with pytest.MonkeyPatch.context() as patch:
        for path, names in modules.items():
            patch.setitem(sys.modules, path, Names(**names))
        try:
            return importlib.import_module(f"pagefill.engines.{name}")
        finally:
            for path in [path for path in sys.modules if f"{path}.".startswith(package)]:
                del sys.modules[path]


def recorded(device, function):
    """Warm up and capture `function`, and return what replays it. A CPU replays by calling it again."""
    function()
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result
