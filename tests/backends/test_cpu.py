"""What the CPU backend promises beyond right results."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pagefill
from cases import FP32, Case, build, check
from conftest import Backend
from pagefill import reference

CPU = Backend("cpu", torch.device("cpu"))
TINY = Case(q_heads=1, kv_heads=1, head_size=8, dtype=FP32)


class Allocations(TorchDispatchMode):
    """Records the bytes of each tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        old = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        storages = [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.sizes += [storage.nbytes() for storage in storages if storage.data_ptr() not in old]
        return result


def allocations(case):
    call = build(case, "cpu")
    batch = call.batch()
    call.run(CPU, "direct", batch)  # planning, which is once a batch, lists the keys that are seen
    with Allocations() as record:
        call.run(CPU, "direct", batch)
    return record.sizes


@pytest.mark.parametrize(
    "case",
    [TINY, TINY.but(layout="vectorized"), TINY.but(softcap=5.0), TINY.but(invariant=True)],
    ids=["fused", "vectorized", "explicit", "invariant"],
)
def test_memory_does_not_grow_with_the_prefix(case):
    short, long = (max(allocations(case.but(requests=[(20, kv_len)]))) for kv_len in (5000, 20_000))
    assert long == short


def test_memory_does_not_grow_with_queries_times_keys():
    case = TINY.but(alibi="head", head_size=1)
    short, long = (max(allocations(case.but(requests=[(length, length)]))) for length in (700, 1400))
    assert long == short


@pytest.mark.parametrize("invariant", [False, True])
def test_work_follows_the_window_and_not_the_context(invariant):
    case = TINY.but(window=(300, 0), sink_tokens=4, invariant=invariant)
    short, long = (allocations(case.but(requests=[(20, kv_len)])) for kv_len in (2048, 32_768))
    assert long == short


def test_autocast_does_not_lower_the_precision():
    call = build(Case(dtype=FP32, softcap=5.0), "cpu")
    with torch.autocast("cpu"):
        found, _ = call.run(CPU, "direct")
    assert torch.equal(found, check(call.case, CPU, "direct")[0])


def test_tensors_made_in_inference_mode_can_be_written_outside_it():
    with torch.inference_mode():
        k_cache, v_cache, out, merged = torch.zeros(4, 3, 1, 8)
    q, k, v = torch.randn(3, 3, 1, 8, generator=torch.Generator().manual_seed(0))
    batch = pagefill.Batch.from_varlen([0, 3])
    pagefill.write_kv(k, v, k_cache, v_cache, torch.arange(3))
    _, lse = pagefill.attention(q, k_cache, v_cache, batch, out=out, return_lse=True)
    pagefill.merge([out], [lse], out=merged)
    torch.testing.assert_close(merged, reference.attention(q, k, v, batch).float())
