"""Problems for the Hopper backend, made without a GPU."""

import torch

from pagefill.backends.hopper.build import choose_build
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import describe_masking
from pagefill.spec.options import Features
from pagefill.spec.problem import Problem

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2


def problem(q=BF16, kv=None, d=128, dv=None, page=16, vectorized=False, group=4, window=None, **fields):
    kv, dv, pages, heads = kv or q, dv or d, 100, 2
    x = 16 // kv.itemsize
    if vectorized:
        shapes = (pages, heads, d // x, page, x), (pages, heads, page // x, dv, x)
    else:
        shapes = (pages, page, heads, d), (pages, page, heads, dv)
    cache = describe_cache(*(torch.empty(shape, dtype=kv, device="meta") for shape in shapes))
    causal, switches = fields.pop("causal", True), {n: fields.pop(n) for n in Features._fields if n in fields}
    plain = Problem(
        device=torch.device("cuda", 0),
        q_dtype=q,
        out_dtype=BF16 if q == E4M3 else q,
        q_heads=heads * group,
        cache=cache,
        alignment=8 if d * kv.itemsize % 16 or dv * kv.itemsize % 16 else 16,
        out_alignment=16,
        form="block_table",
        run=1,
        rule="none",
        masking=describe_masking(causal, window, 4, fields.get("rule", "none")),
        features=Features(not_causal=not causal, window=window is not None, **switches),
    )
    return plain._replace(**fields)


def build(problem):
    return choose_build(problem, problem)[0]
