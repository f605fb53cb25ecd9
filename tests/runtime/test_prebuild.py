"""Finding a call's kernels ahead, from meta tensors."""

import pytest
import torch

pytest.importorskip("triton")

import pagefill
from cases import E4M3
from pagefill.runtime.prebuild import jobs_of


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def serve(cache_dtype, max_kv_tokens):
    q, new, (k, v) = meta(4, 8, 64), meta(4, 2, 64), [meta(9, 16, 2, 64, dtype=cache_dtype) for _ in "kv"]
    table = [meta(*shape, dtype=torch.int32) for shape in ([2], [1, 9], [1])]
    pagefill.write_kv(new, new, k, v, meta(4, dtype=torch.int64))
    pagefill.attention(q, k, v, pagefill.Batch.from_block_table(*table, max_kv_tokens=max_kv_tokens))


@pytest.mark.parametrize(
    ("cache_dtype", "max_kv_tokens", "builds"), [(torch.bfloat16, 99, 1), (E4M3, None, 1), (E4M3, 99, 2)]
)
def test_the_gather_path_is_built_only_if_some_batch_could_take_it(cache_dtype, max_kv_tokens, builds):
    jobs = jobs_of([lambda: serve(cache_dtype, max_kv_tokens)] * 2, "gfx942")
    small = [job.name for job in jobs if not job.is_attention]
    assert len(jobs) - len(small) == builds
    assert small.count("plan_batch") == 1
    assert ("copy_lines" in small) == (builds == 2)
