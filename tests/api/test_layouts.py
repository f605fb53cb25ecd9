"""Every cache is read as it lies."""

import pytest
import torch

from case_layouts import LAYOUTS
from cases import BF16, FP16, FP32, Case, build, check, check_call


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, path, layout):
    check(Case(layout=layout), backend, path)


@pytest.mark.parametrize("layout", ["paged", "vectorized"])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_dtypes(backend, path, layout, dtype):
    check(Case(layout=layout, dtype=dtype), backend, path)


@pytest.mark.parametrize(
    ("layout", "page_size"),
    [
        *(("paged", size) for size in (1, 5, 16, 528, 544, 784, 1024, 2048)),
        *(("vllm", size) for size in (5, 528)),
        *(("vectorized", size) for size in (8, 528, 1024, 2048)),
    ],
)
def test_page_sizes(backend, path, layout, page_size):
    requests = [(70, 2 * page_size + 300), (3, page_size), (2, page_size + 1), (1, max(page_size - 1, 1))]
    check(Case(requests, layout=layout, page_size=page_size), backend, path)


def test_q_and_out_as_slices_of_wider_tensors(backend, path):
    call = build(Case(strided_q=True, padding=3), backend.device)
    out, _ = check_call(call, backend, path)
    assert int((~call.out._base.isnan()).sum()) == out.numel(), "something was written beside out"
    assert torch.equal(out, check(Case(padding=3), backend, path)[0])


def test_head_major_q_and_out(backend, path):
    call = build(Case(), backend.device)
    call.q, call.out = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (call.q, call.out))
    check_call(call, backend, path)


def test_rows_aligned_to_eight_bytes_only(backend, path):
    call = build(Case(), backend.device)
    for name in ("q", "k_cache", "v_cache", "out"):
        tensor = getattr(call, name)
        wider = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 4), torch.nan)
        setattr(call, name, wider[..., 4:].copy_(tensor))
    check_call(call, backend, path)


@pytest.mark.parametrize("layout", ["paged", "vectorized"])
def test_inputs_are_left_as_they_were(backend, path, layout):
    call = build(Case(layout=layout, dtype=BF16, window=(40, 0)), backend.device)
    tensors = [x.view(torch.int16) for x in (call.q, call.k_cache, call.v_cache)]
    tensors += [x for x in call.table.values() if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    call.run(backend, path)
    assert all(map(torch.equal, tensors, before))
