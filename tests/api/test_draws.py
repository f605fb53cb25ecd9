"""Options, shapes, layouts, tables and paths, drawn together. A failure prints its case, ready to paste."""

import random

import pytest

from case_layouts import FLAT, LAYOUTS, VECTORIZED
from case_tables import FORMS, HOLDERS
from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, FP32, SCALE_KINDS, Case, check

DRAWS = {"cpu": 120, "hopper": 300, "triton": 120}

DTYPES = (
    [(BF16, BF16)] * 4
    + [(FP16, FP16), (E4M3, E4M3)] * 2
    + [(BF16, E4M3), (FP16, E4M3), (BF16, E5M2), (FP16, E5M2)]
)
CPU_DTYPES = [(FP32, FP32)] * 4 + [(FP32, E5M2), (E5M2, E5M2), (E4M3_UZ, E4M3_UZ), (BF16, E4M3_UZ)]
TUNED_SIZES = [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256)]


@pytest.mark.parametrize(
    ("backend", "seed"),
    [(name, seed) for name, count in DRAWS.items() for seed in range(count)],
    indirect=["backend"],
)
def test_a_drawn_case(backend, seed):
    rng = random.Random(seed)
    check(
        draw_case(rng, backend.device.type == "cpu").but(seed=seed),
        backend,
        rng.choice(["direct", "direct", "gather"]),
    )


def draw_case(rng, on_cpu):
    dtype, cache_dtype = rng.choice(DTYPES + CPU_DTYPES if on_cpu else DTYPES)
    case = Case(
        dtype=dtype,
        cache_dtype=cache_dtype,
        out_dtype=rng.choice([None, FP16, FP32]) if dtype.itemsize == 1 else None,
        strided_q=rng.random() < 0.3,
        padding=rng.choice([0, 0, 1, 70]),
        invariant=rng.random() < 0.15,
    )
    case = _with_options(_with_memory(_with_heads(case, rng), rng), rng)
    return _with_requests(case, rng, work=2**28 if on_cpu else 2**33)


def _with_heads(case, rng):
    any_sizes = rng.randrange(8, 257, 8), rng.randrange(8, 257, 8)
    sizes = [rng.choice(TUNED_SIZES), any_sizes[:1] * 2, any_sizes, rng.choice([(512, 512), (576, 512)])]
    head_size, value_size = rng.choices(sizes, [10, 5, 3, 2])[0]
    kv_heads, group = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3, 4, 4, 5, 7, 8, 16, 24])
    return case.but(q_heads=kv_heads * group, kv_heads=kv_heads, head_size=head_size, value_size=value_size)


def _with_memory(case, rng):
    x, form = 16 // case.cache_dtype.itemsize, rng.choice(["block_table", *FORMS])
    layouts = [
        layout
        for layout in (FLAT if form == "varlen" else LAYOUTS)
        if not (layout in VECTORIZED and case.head_size % x)
        and not (layout == "latent" and case.value_size > case.head_size)
    ]
    layout, page_size = (
        rng.choice(layouts),
        rng.choice([1, 2, 5, 8, 16, 16, 24, 32, 64, 128, 256, 528, 1024, 2048]),
    )
    if layout in VECTORIZED:
        page_size = -(-page_size // x) * x
    run = rng.choice([1, 1, 4, 16, 64, page_size]) if form == "token_table" else 1
    holder, spare = rng.choice(["int32", *HOLDERS]), rng.choice([0, 2])
    return case.but(
        layout=layout, page_size=page_size, form=form, run=run, holder=holder, spare_entries=spare
    )


def _with_options(case, rng):
    def sometimes(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    scaled = 0.7 if case.cache_dtype.itemsize == 1 else 0.08
    window = rng.choice([-1, 0, 7, 100, 128, 700]), rng.choice([-1, 0, 0, 3, 200])
    return case.but(
        rule=sometimes(0.4, "mask", "tree_mask", "key_ranges"),
        causal=rng.random() < 0.7,
        window=sometimes(0.4, window),
        sink_tokens=sometimes(0.4, 1, 4, 150) or 0,
        scale=sometimes(0.25, 0.02, 0.15, 0.15, 0.0, -0.1),
        softcap=sometimes(0.25, 2.0, 30.0),
        sink_logits=rng.random() < 0.25,
        alibi=sometimes(0.2, "head", "request"),
        q_scale=sometimes(0.7 if case.dtype.itemsize == 1 else 0.08, "number", "tensor", "head", "token"),
        k_scale=sometimes(scaled, *SCALE_KINDS),
        v_scale=sometimes(scaled, *SCALE_KINDS),
    )


def _with_requests(case, rng, work):
    """Lengths from 0 to a few thousand, with no more queries than `work` multiplications a request allow."""
    requests, unit = [], case.slots_a_page if case.form == "page_list_full" else 1
    for _ in range(rng.choice([1, 2, 3, 5, 8])):
        edge = rng.choice([64, 128, 256, 512]) + rng.randint(-1, 1)
        lengths = [0, rng.randint(1, 20), edge, rng.randint(1, 600), rng.randint(600, 4000)]
        kv_len = -(-rng.choices(lengths, [1, 2, 3, 5, 3])[0] // unit) * unit
        lengths = [0, 1, rng.randint(2, 16), rng.randint(17, 400), kv_len, kv_len + rng.randint(1, 70)]
        q_len = rng.choices(lengths, [1, 3, 3, 5, 3, 1])[0]
        most = work // (max(kv_len, 256) * case.q_heads * (case.head_size + case.value_size))
        requests.append((min(q_len, max(most, 2), 1500), kv_len))
    return case.but(requests=requests)
