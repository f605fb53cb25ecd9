"""Options, shapes, layouts, tables and paths, drawn together. A failure prints a case to paste."""

import pytest

from case_layouts import FLAT, LAYOUTS, VECTORIZED
from case_tables import FORMS, HOLDERS, Shared
from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, FP32, SCALE_KINDS, Case, check
from fuzzing import chance, for_all, pick, st

DRAWS = {"cpu": 120, "hopper": 300, "triton": 120}
TREES = {"cpu": 12, "hopper": 60, "triton": 30}
SPARSE = {"cpu": 30, "hopper": 60, "triton": 30}
DRAWS_PER_TEST = 3
"""Few, so that workers share the builds. In a long run Hypothesis would also draw variations of one case."""

DTYPES = (
    [(BF16, BF16)] * 4
    + [(FP16, FP16), (E4M3, E4M3)] * 2
    + [(BF16, E4M3), (FP16, E4M3), (BF16, E5M2), (FP16, E5M2)]
)
CPU_DTYPES = [(FP32, FP32)] * 4 + [(FP32, E5M2), (E5M2, E5M2), (E4M3_UZ, E4M3_UZ), (BF16, E4M3_UZ)]
TUNED_SIZES = [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256)]


def seeded(draws):
    seeds = [(name, seed) for name, count in draws.items() for seed in range(count // DRAWS_PER_TEST)]
    return pytest.mark.parametrize(("backend", "seed"), seeds, indirect=["backend"])


@seeded(DRAWS)
def test_drawn_cases(backend, seed):
    check_draws(cases, backend, seed)


@seeded(TREES)
def test_drawn_trees_of_shared_prefixes(backend, seed):
    check_draws(trees, backend, seed)


@seeded(SPARSE)
def test_drawn_key_indices_parts_and_packed_caches(backend, seed):
    check_draws(sparse, backend, seed)


def check_draws(strategy, backend, seed):
    def agrees_with_the_reference(drawn):
        case, path = drawn
        check(case, backend, path if case.top_k is None else "direct")

    on_cpu = backend.device.type == "cpu"
    calls = st.tuples(strategy(on_cpu), st.sampled_from(["direct", "direct", "gather"]))
    # Each test starts with the same simplest case, which is one small build in all.
    for_all(calls, agrees_with_the_reference, 1 + DRAWS_PER_TEST, seed, on_gpu=not on_cpu)


@st.composite
def cases(draw, on_cpu):
    dtype, cache_dtype = pick(draw, DTYPES + CPU_DTYPES if on_cpu else DTYPES)
    case = Case(
        dtype=dtype,
        cache_dtype=cache_dtype,
        out_dtype=pick(draw, [None, FP16, FP32]) if dtype.itemsize == 1 else None,
        strided_q=chance(draw, 30),
        padding=pick(draw, [0, 0, 1, 70]),
        invariant=chance(draw, 15),
        seed=pick(draw, range(100)),
    )
    case = _with_options(_with_memory(_with_heads(case, draw), draw), draw)
    return _with_requests(case, draw, work=2**28 if on_cpu else 2**33)


@st.composite
def trees(draw, on_cpu):
    """Mostly short queries under options that leave a prefix visible to all, since those may share it."""
    case = draw(cases(on_cpu))
    if case.form == "varlen":
        case = case.but(form="page_list_full")
    if not chance(draw, 30):
        rule = case.rule if case.rule == "tree_mask" else None
        case = case.but(rule=rule, window=None, alibi=None, invariant=False)
    count = pick(draw, [6, 7, 9] if on_cpu else [6, 9, 16, 33, 70])
    order, shared, prefixes = draw(st.permutations(range(count))), [], [0] * count

    def branch(members, start, levels):
        stop = start + pick(draw, [1024, 1100, 512, 48] + [2500, 4096] * (not on_cpu))
        shared.append(Shared(tuple(members), stop))
        for member in members:
            prefixes[member] = stop
        cut = pick(draw, range(len(members) + 1))
        for part in (members[:cut], members[cut:]):
            if levels > 1 and len(part) > 1 and chance(draw, 60):
                branch(part, stop, levels - 1)

    outsiders = pick(draw, [0, 0, 1, count // 2])
    for root in filter(None, (order[outsiders:], order[:outsiders])):
        branch(root, 0, levels=2 if on_cpu else 3)
    unit, requests = case.slots_a_page if case.form == "page_list_full" else 1, []
    for prefix in prefixes:
        q_len = pick(draw, pick(draw, [[1], range(2, 9), range(9, 70), [0]], [10, 6, 2, 1]))
        own = pick(draw, pick(draw, [range(1, 300), [0], range(-200, 0)], [10, 2, 1]))
        requests.append((q_len, -(-max(prefix + q_len + own, 0) // unit) * unit))
    return case.but(requests=requests, shared=shared, keeps_unseen_entries=chance(draw, 50))


@st.composite
def sparse(draw, on_cpu):
    """What latent and sparse models add, in any combination, over any case."""
    case = draw(cases(on_cpu))
    if case.form != "varlen" and chance(draw, 35):
        case = case.but(
            layout="packed", dtype=BF16, cache_dtype=BF16, out_dtype=None, k_scale=None, v_scale=None
        )
        case = case.but(q_heads=pick(draw, [16, 1, 8, 24, 64]), kv_heads=1, head_size=576, value_size=512)
        case = _with_requests(case, draw, work=2**28 if on_cpu else 2**33)
    if case.head_size > 8 and chance(draw, 50):
        usual = case.head_size > 64 and chance(draw, 60)
        case = case.but(q_split=case.head_size - 64 if usual else pick(draw, range(8, case.head_size, 8)))
    if chance(draw, 70):
        case = case.but(rule=None, window=None, sink_tokens=0, alibi=None, indices_by_head=chance(draw, 30))
        requests = [(min(q_len, 20 if on_cpu else 150), kv_len) for q_len, kv_len in case.requests]
        case = case.but(top_k=pick(draw, [64, 1, 7, 128, 129, 600, 2048]), requests=requests)
    return case


def _with_heads(case, draw):
    any_sizes = pick(draw, range(8, 257, 8)), pick(draw, range(8, 257, 8))
    sizes = [pick(draw, TUNED_SIZES), any_sizes[:1] * 2, any_sizes, pick(draw, [(512, 512), (576, 512)])]
    head_size, value_size = pick(draw, sizes, [10, 5, 3, 2])
    kv_heads, group = pick(draw, [1, 1, 2, 3]), pick(draw, [1, 1, 2, 3, 4, 4, 5, 7, 8, 16, 24])
    return case.but(q_heads=kv_heads * group, kv_heads=kv_heads, head_size=head_size, value_size=value_size)


def _with_memory(case, draw):
    x, form = 16 // case.cache_dtype.itemsize, pick(draw, ["block_table", *FORMS])
    layouts = [
        layout
        for layout in (FLAT if form == "varlen" else LAYOUTS)
        if not (layout in VECTORIZED and case.head_size % x)
        and not (layout == "latent" and case.value_size > case.head_size)
    ]
    layout = pick(draw, layouts)
    page_size = pick(draw, [16, 16, 1, 2, 5, 8, 24, 32, 64, 128, 256, 528, 1024, 2048])
    if layout in VECTORIZED:
        page_size = -(-page_size // x) * x
    run = pick(draw, [1, 1, 4, 16, 64, page_size]) if form == "token_table" else 1
    holder, spare = pick(draw, ["int32", *HOLDERS]), pick(draw, [0, 2])
    return case.but(
        layout=layout, page_size=page_size, form=form, run=run, holder=holder, spare_entries=spare
    )


def _with_options(case, draw):
    def sometimes(percent, *values):
        return pick(draw, values) if chance(draw, percent) else None

    scaled = 70 if case.cache_dtype.itemsize == 1 else 8
    window = pick(draw, [-1, 0, 7, 100, 128, 700]), pick(draw, [-1, 0, 0, 3, 200])
    return case.but(
        rule=sometimes(40, "mask", "tree_mask", "key_ranges"),
        causal=not chance(draw, 30),
        window=sometimes(40, window),
        sink_tokens=sometimes(40, 1, 4, 150) or 0,
        scale=sometimes(25, 0.02, 0.15, 0.15, 0.0, -0.1),
        softcap=sometimes(25, 2.0, 30.0),
        sink_logits=chance(draw, 25),
        alibi=sometimes(20, "head", "request"),
        q_scale=sometimes(70 if case.dtype.itemsize == 1 else 8, "number", "tensor", "head", "token"),
        k_scale=sometimes(scaled, *SCALE_KINDS),
        v_scale=sometimes(scaled, *SCALE_KINDS),
    )


def _with_requests(case, draw, work):
    """Lengths from 0 to a few thousand, with no more queries than `work` multiplications a request allow."""
    requests, unit = [], case.slots_a_page if case.form == "page_list_full" else 1
    for _ in range(pick(draw, [1, 2, 3, 5, 8])):
        edges = [edge + step for edge in (64, 128, 256, 512) for step in (-1, 0, 1)]
        kv_lens = pick(draw, [[0], range(1, 21), edges, range(1, 601), range(600, 4001)], [1, 2, 3, 5, 3])
        kv_len = -(-pick(draw, kv_lens) // unit) * unit
        q_lens = [[0], [1], range(2, 17), range(17, 401), [kv_len], range(kv_len + 1, kv_len + 71)]
        q_len = pick(draw, pick(draw, q_lens, [1, 3, 3, 5, 3, 1]))
        limit = work // (max(kv_len, 256) * case.q_heads * (case.head_size + case.value_size))
        requests.append((min(q_len, max(limit, 2), 1500), kv_len))
    return case.but(requests=requests)
