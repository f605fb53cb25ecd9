"""Tables with random damage. The CPU raises or is right; on a GPU each request is all NaN or right.

This is also the file to run under compute-sanitizer's memcheck. So inputs and expected results are made on
the host, each tensor goes to the GPU in an allocation of exactly its size, and no graph is captured.
"""

import dataclasses
import functools

import pytest
import torch

import pagefill
from api_support import assert_same, by_slot, everywhere, running
from case_bounds import faults
from case_tables import Shared, bounds_of
from cases import E4M3, Case, build
from fuzzing import for_all, pick, st
from pagefill import PagefillError
from pagefill.planner.validation import check_table
from pagefill.spec.cache import describe_cache
from pagefill.spec.masking import describe_masking

EXAMPLES = 10  # the first does no damage

# Damage may point a request at sound memory that is not its own, so the filler is a number.
BASE = Case([(20, 70), (0, 30), (2, 1500), (5, 40), (3, 0)], padding=2, poison=0.5, holder="int64")
SLOTS = BASE.but(layout="slots")
FP8 = BASE.but(dtype=E4M3, spare_entries=0)
TREE = BASE.but(
    requests=[(1 + n % 3, 1600 - 70 * n) for n in range(8)],
    shared=[Shared(range(8), 1024), Shared([3, 0, 1], 1360)],
    spare_entries=0,
)
PACKED = BASE.but(layout="packed", kv_heads=1, head_size=576, value_size=512, q_split=512, spare_entries=0)
CASES = {
    "block_table": BASE,
    "vectorized": BASE.but(layout="vectorized", holder="int32", spare_entries=0),
    "window": BASE.but(window=(700, 0), sink_tokens=1),
    "mask": BASE.but(rule="mask", spare_entries=0),
    "page_list": BASE.but(form="page_list", spare_entries=0),
    "token_list": SLOTS.but(form="page_list_full", holder="int32"),
    "token_runs": SLOTS.but(form="token_table", run=16, rule="key_ranges"),
    "varlen": SLOTS.but(form="varlen"),
    "fp8_token_list": FP8.but(layout="slots", form="page_list_full"),
    "fp8_vectorized": FP8.but(layout="vectorized"),
    "fp8_token_runs": FP8.but(layout="vectorized", form="token_table", run=16, window=(700, 0)),
    "fp8_cache": BASE.but(cache_dtype=E4M3, spare_entries=0),
    "packed": PACKED,
    "shared_block_table": TREE,
    "shared_page_list": TREE.but(form="page_list", holder="int32"),
    "shared_token_runs": TREE.but(layout="slots", form="token_table", run=16),
}
each_case = pytest.mark.parametrize("name", CASES)


@st.composite
def damages(draw, name):
    """Up to two of (tensor, index, value): a neighbouring value, an edge of what fits, or an overflow."""
    sound, _ = damaged(name, ())
    table, pool = sound.table, len(sound.plain[1])
    names = [name for name, x in table.items() if isinstance(x, torch.Tensor) and x.dtype != torch.bool]
    damage = []
    for _ in range(2):
        # Bad query bounds spoil every request, and would hide the other damage.
        target = pick(draw, names, [3 if name == "cu_seqlens_q" else 10 for name in names])
        tensor = table[target]
        index = tuple(pick(draw, (tensor >= 0).nonzero().tolist()))
        value = other_value(draw, tensor, index, pool)
        if value != tensor[index]:
            damage.append((target, index, value))
    return tuple(damage)


def other_value(draw, tensor, index, pool):
    old, limits = int(tensor[index]), torch.iinfo(tensor.dtype)
    near = [old - 1, old + 1, old + 16, 0, -1, pool - 1, pool, int(tensor.max()) + 1]
    far = [2**30, 2**31 - 1, 2**32 + old, 2**60 + old, old - 2**32, limits.min, limits.max]
    value = pick(draw, pick(draw, [[old], near, far], [1, 40, 40]))  # so that shrinking can undo it
    return min(max(value, limits.min), limits.max)


def alone(call, number, mask_start):
    """The call of one request, with its own part of each tensor."""
    start, stop = call.table["cu_seqlens_q"][number : number + 2].tolist()
    own = dict.fromkeys(
        ("block_table", "kv_lens", "last_page_lens", "req_indices"), slice(number, number + 1)
    )
    own |= dict.fromkeys(("kv_indptr", "cu_seqlens_k"), slice(number, number + 2))
    own |= {"key_ranges": slice(start, stop), "mask": slice(mask_start, None)}
    table = {name: x[own[name]] if name in own else x for name, x in call.table.items()}
    table["cu_seqlens_q"] = torch.tensor([0, stop - start])
    return dataclasses.replace(call, q=call.q[start:stop], table=table)


def refusal_of(call, every_key=False):
    table, case = call.batch()._table, call.case
    masking = None if every_key else describe_masking(case.causal, case.window, case.sink_tokens, table.rule)
    try:
        check_table(table, len(call.q), describe_cache(*call.plain[1:]), masking)
    except PagefillError as error:
        return error
    return None


@functools.cache
def damaged(name, damage):
    """A call on the host, and for each request its rows and what they must hold: None for NaN."""
    call = build(CASES[name], "cpu")
    for target, index, value in damage:
        call.table[target][index] = value
        call.table["max_kv_tokens"] = 5 * sum(call.case.kv_lens)
    bounds = call.table["cu_seqlens_q"].tolist()
    if bounds[0] != 0 or bounds != sorted(bounds) or bounds[-1] > len(call.q):
        return call, [(slice(None), None)]
    verdicts, mask_start = [], 0
    for number, rows in enumerate(map(slice, bounds, bounds[1:])):
        own = alone(call, number, mask_start)
        lost = call.case.rule == "mask" and mask_start > len(call.table["mask"])
        verdicts.append((rows, None if lost or refusal_of(own) else own.expected()))
        if call.case.rule == "mask" and len(own.q):  # a bad length hides where the later blocks start
            length, room = int(own.table["kv_lens"]), own.table["block_table"].shape[1] * call.case.page_size
            mask_start += len(own.q) * length if 0 <= length <= room else 2**40
    return call, verdicts


def moved(call, device):
    def move(value):
        return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

    tensors = {name: move(getattr(call, name)) for name in ("q", "k_cache", "v_cache", "out")}
    table, options = ({name: move(x) for name, x in named.items()} for named in (call.table, call.options))
    if call.packed is not None:
        tensors["packed"] = move(call.packed)
        tensors["k_cache"], tensors["v_cache"] = pagefill.packed_view(tensors["packed"], "deepseek_v32")
    return dataclasses.replace(call, table=table, options=options, **tensors)


@each_case
def test_attention(backend, path, name, monkeypatch):
    monkeypatch.delenv("PAGEFILL_CHECK", raising=False)

    def check(damage):
        host, verdicts = damaged(name, damage)
        call = moved(host, backend.device)
        if backend.name == "cpu" and any(expected is None for _, expected in verdicts):
            with pytest.raises(PagefillError, match=f"^({'|'.join(call.table)})"):
                call.run(backend, path)
            assert call.out.isnan().all(), "a refused call wrote to out"
            return
        out, lse = (x.cpu() for x in call.run(backend, path))
        for rows, expected in verdicts:
            if expected is None:
                assert out[rows].isnan().all() and lse[rows].isnan().all(), rows
            else:
                assert not faults(out[rows], expected.out, expected.out_bound).any(), rows
                assert not faults(lse[rows], expected.lse, expected.lse_bound).any(), rows

    for_all(damages(name), check, EXAMPLES, seed=name, on_gpu=backend.device.type == "cuda")


SPARSE = {
    "int64": BASE.but(top_k=150),
    "by_head": SLOTS.but(top_k=70, indices_by_head=True, holder="int32"),
    "vectorized_fp8": FP8.but(top_k=128, layout="vectorized"),
    "packed": PACKED.but(top_k=150, holder="int32"),
}


@pytest.mark.parametrize("name", SPARSE)
def test_key_indices(backend, name, monkeypatch):
    """A slot beyond the pool spoils its token alone. Any other number is a key, or none."""
    monkeypatch.delenv("PAGEFILL_CHECK", raising=False)
    if backend.name == "triton":  # which the interpreter gives tensors on the host, where they are checked
        monkeypatch.setattr("pagefill.runtime.dispatch.check_key_indices", lambda *_: None)
    host = build(SPARSE[name], "cpu")
    sound, pool = host.options["key_indices"], len(by_slot(*host.plain[1:])[0])
    tokens, outcomes = sum(host.case.q_lens), set()

    @st.composite
    def damaged_indices(draw):
        indices = sound.clone()
        for _ in range(2):
            index = tuple(pick(draw, range(size)) for size in sound.shape)
            indices[index] = other_value(draw, sound, index, pool)
        return indices

    def check(indices):
        host.options["key_indices"] = indices.where(indices < pool, -1)
        expected, bad = host.expected(), (indices[:tokens] >= pool).flatten(1).any(1).nonzero().flatten()
        outcomes.add(len(bad) > 0)
        host.options["key_indices"] = indices
        call = moved(host, backend.device)
        if backend.name == "cpu" and len(bad):
            with pytest.raises(PagefillError, match=r"^key_indices"):
                call.run(backend, "direct")
            assert call.out.isnan().all(), "a refused call wrote to out"
            return
        out, lse = (x.cpu() for x in call.run(backend, "direct"))
        # With indices by head, at least the query heads of the one that holds the slot.
        spoilt = (indices >= pool).any(-1).view(len(out), -1)[bad]
        spoilt = spoilt.repeat_interleave(out.shape[1] // spoilt.shape[1], 1)
        assert out[bad][spoilt].isnan().all() and lse[bad][spoilt].isnan().all()
        wrong = faults(out, expected.out, expected.out_bound).any(-1) | faults(
            lse, expected.lse, expected.lse_bound
        )
        wrong[bad] &= ~out[bad].isnan().all(-1)
        assert not wrong.any()

    for_all(damaged_indices(), check, EXAMPLES, seed=name, on_gpu=backend.device.type == "cuda")
    assert outcomes == {False, True}


@each_case
def test_the_damage_is_of_both_kinds(name):
    """Some requests are bad. Others only change, or are next to bad ones, and must be right."""
    drawn = []
    for_all(damages(name), drawn.append, EXAMPLES, seed=name)
    bad = [[expected is None for _, expected in damaged(name, damage)[1]] for damage in drawn]
    assert not any(bad[0]) and sum(any(batch) and not all(batch) for batch in bad) >= 3


@everywhere
@pytest.mark.parametrize("name", ["block_table", "vectorized", "page_list", "varlen"])
def test_gather(where, name, monkeypatch):
    """A sound request gets its keys, whatever the others hold. The host's check is off, as it is on a GPU."""
    monkeypatch.setattr("pagefill.runtime.gather_path.check_table", lambda *_: None)
    slow = where == "interpreter"  # so it gets one damaged table, and no sound one

    def check(damage):
        if slow and not damage:
            return
        host, _ = damaged(name, damage)
        host = dataclasses.replace(host, table=host.table | {"cu_seqlens_q": bounds_of(host.case.q_lens)})
        with running(where) as device:
            call = moved(host, device)
            *copies, starts = (x.cpu() for x in pagefill.gather(call.k_cache, call.v_cache, call.batch()))
        pools, size = by_slot(host.k_cache, host.v_cache), host.case.slots_a_page
        for number, rows in enumerate(map(slice, starts[:-1].tolist(), starts[1:].tolist())):
            own = alone(host, number, 0)
            if refusal_of(own, every_key=True):
                assert all(copy[rows].isnan().any() for copy in copies), number
                continue
            table = own.batch()._table
            (request,) = check_table(table, None, describe_cache(own.k_cache, own.v_cache), None)
            page, row = request.locate(table, torch.arange(request.kv_len), size)
            for copy, pool in zip(copies, pools, strict=True):
                assert_same(copy[rows], pool[page * size + row])

    for_all(damages(name), check, 2 if slow else EXAMPLES, seed=name, on_gpu=where == "gpu")


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["block_table", "vectorized"])
def test_the_write_kernel_skips_slots_outside_the_pool(where, name, monkeypatch):
    monkeypatch.setattr("pagefill.runtime.write._check_slots", lambda *_: None)
    host, _ = damaged(name, ())
    wanted = by_slot(host.k_cache, host.v_cache)
    pool = len(wanted[0])
    slots = torch.tensor([0, pool - 1, pool, -1, 2**31, 2**32 + 1, 2**62, -(2**32) + 2, -(2**63)])
    new = torch.randn(len(slots), 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with running(where) as device:
        call = moved(host, device)
        pagefill.write_kv(new.to(device), new.to(device), call.k_cache, call.v_cache, slots.to(device))
    for found, before in zip(by_slot(call.k_cache, call.v_cache), wanted, strict=True):
        assert_same(found, before.index_copy(0, slots[:2], new[:2]))


def test_a_pool_of_no_pages(backend, path):
    """Its tensors, and any view that has its shape, are at address 0."""
    q, scale = torch.ones(3, 4, 64).bfloat16().to(backend.device), torch.ones(2).to(backend.device)
    pool, batch = q.new_empty(0, 2, 64), pagefill.Batch.from_varlen([0, 2, 3], [0, 0, 0], max_kv_tokens=0)
    how = {"k_scale": scale, "v_scale": scale, "backend": backend.name, "path": path}
    out, lse = pagefill.attention(q, pool, pool, batch, return_lse=True, **how)
    assert (out.cpu() == 0).all() and (lse.cpu() == -torch.inf).all()
