"""Bad input to each drop-in raises a PagefillError that uses the peer's names, and nothing is written."""

import inspect
import random
import re

import pytest
import torch

from compat_support import HEADS, Q_HEADS, SIZE, Ragged
from pagefill import PagefillError
from pagefill.compat import aiter, flash_attn, flash_attn_3, flashinfer, sgl_flash_attn, vllm_flash_attn

Paged, Dense = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithRaggedKVCacheWrapper
REQUESTS = [(2, 20), (2, 2), (2, 35)]
# These choose among a peer's kernels, repeat its tables, or matter only beside an argument that is refused.
UNREAD = """
    max_seqlen_q max_seqlen_k deterministic pack_gqa scheduler_metadata rotary_interleaved enable_pdl
    use_fp16_qk_reduction non_blocking rope_scale rope_theta max_token_per_sequence max_sequence_kv
    uniform_q_len qo_indptr_cpu kv_indptr_cpu mask_indptr_buf max_total_num_rows args max_seqlen
    rotary_seqlens use_tensor_cores fa_version ver cp_tot_seqused_k
""".split()  # noqa: SIM905
ANY_LAST_AXIS = ("v", "paged_kv_indices", "indices", "qkv")
DIFFERENTIABLE = [
    getattr(fa, name) for fa in (flash_attn, flash_attn_3) for name in fa.__all__ if name.endswith("_func")
]
TENSOR_FAULTS = {
    "more axes": lambda x: x[None, None, None].expand(2, 1, 1, *x.shape),
    "no axes": lambda x: x.flatten()[0],
    "complex": lambda x: x.to(torch.complex64),
    "sparse": lambda x: x.to_sparse(),
    "elsewhere": lambda x: x.to("meta"),
    "gradients": lambda x: x.clone().requires_grad_() if x.is_floating_point() else "none",
    "cut short": lambda x: x[..., :1],
}


def varlen(r):
    tables = {"cu_seqlens_q": r.cu_q, "cu_seqlens_k": r.cu_k, "max_seqlen_q": 2, "max_seqlen_k": 35}
    return {"q": r.q, "k": r.k, "v": r.v} | tables


def appending(r):
    q, k, v = (x.unflatten(0, (3, 2)) for x in (r.q, *r.take_newest(r.new)))
    return {"q": q, "k_cache": r.k_cache, "v_cache": r.v_cache, "k": k, "v": v, "cache_seqlens": r.lens - 2}


def descales():
    return {f"{name}_descale": torch.ones(3, HEADS) for name in "qkv"}


def fa2_varlen(r):
    return flash_attn.flash_attn_varlen_func, varlen(r) | {"alibi_slopes": torch.ones(Q_HEADS)}


def fa2_varlen_paged(r):
    paged = {"k": r.k_cache, "v": r.v_cache, "block_table": r.table}
    return flash_attn.flash_attn_varlen_func, varlen(r) | paged


def fa2_append(r):
    others = {"block_table": r.table, "alibi_slopes": torch.ones(Q_HEADS)}
    return flash_attn.flash_attn_with_kvcache, appending(r) | others


def fa2_append_to_rows(r):
    rows = {name: r.k.new_zeros(4, 40, HEADS, SIZE) for name in ("k_cache", "v_cache")}
    return flash_attn.flash_attn_with_kvcache, appending(r) | rows | {
        "cache_batch_idx": r.integers([3, 0, 1])
    }


def fa3_varlen(r):
    return flash_attn_3.flash_attn_varlen_func, varlen(r) | descales() | {"seqused_k": r.lens}, "num_splits"


def fa3_append(r):
    given = appending(r) | descales() | {"page_table": r.table}
    given |= {name: given[name].flatten(0, 1) for name in "qkv"}
    return flash_attn_3.flash_attn_with_kvcache, given | {
        "cu_seqlens_q": r.cu_q,
        "cu_seqlens_k_new": r.cu_q.clone(),
    }


def fa2_packed(r):
    qkv = torch.ones(3, 2, 3, HEADS, SIZE)
    return flash_attn.flash_attn_qkvpacked_func, {"qkv": qkv}


def fa2_varlen_packed(r):
    given = varlen(r)
    given["kv"] = torch.stack([given.pop("k"), given.pop("v")], 1)
    return flash_attn.flash_attn_varlen_kvpacked_func, given


def fa3_rectangular(r):
    k, v = r.k.new_ones(2, 3, 9, HEADS, SIZE)
    q = r.q.unflatten(0, (3, 2))
    return flash_attn_3.flash_attn_func, {"q": q, "k": k, "v": v, "qv": q}, "num_splits", *descales()


def fa3_varlen_in_chunks(r):
    given = varlen(r) | {"seqused_q": r.integers([2, 1, 0]), "attention_chunk": 8}
    return flash_attn_3.flash_attn_varlen_func, given, "num_splits"


def fa3_rotate_and_append(r):
    given = appending(r) | {"page_table": r.table.flip(0), "cache_batch_idx": r.integers([2, 1, 0])}
    given |= {"rotary_cos": torch.ones(40, 8), "rotary_sin": torch.ones(40, 8), "rotary_seqlens": r.lens - 2}
    given |= {"cache_leftpad": r.integers([3, 0, 17])}
    return flash_attn_3.flash_attn_with_kvcache, given


def vllm_paged(r):
    given = varlen(r) | {"k": r.k_cache, "v": r.v_cache, "cu_seqlens_k": None, "block_table": r.table}
    given |= {"seqused_k": r.lens, "out": torch.zeros_like(r.q), "s_aux": torch.ones(Q_HEADS)}
    return vllm_flash_attn.flash_attn_varlen_func, given, "cu_seqlens_k", *descales()


def sgl_append(r):
    given = appending(r) | {"page_table": r.table, "sinks": torch.ones(Q_HEADS)}
    return sgl_flash_attn.flash_attn_with_kvcache, given | {"out": torch.zeros_like(given["q"])}, *descales()


def aiter_page_list(r):
    given = {"q": r.q, "k": r.k_cache, "v": r.v_cache, "cu_seqlens_q": r.cu_q, "kv_indptr": r.indptr}
    given |= {
        "kv_page_indices": r.indices,
        "max_seqlen_q": 2,
        "max_seqlen_k": 35,
        "kv_last_page_lens": r.last,
    }
    given |= {"out": torch.zeros_like(r.q), "sink_ptr": torch.ones(Q_HEADS)}
    return aiter.mha_batch_prefill_func, given, "seqlen_k", "block_table"


def aiter_block_table(r):
    function, given, *_ = aiter_page_list(r)
    given |= {"block_table": r.table, "seqlen_k": r.lens}
    return function, given, "kv_indptr", "kv_page_indices", "kv_last_page_lens"


def tables(kind, r):
    if kind is Dense:
        return {"qo_indptr": r.cu_q, "kv_indptr": r.cu_k}
    paged = {"paged_kv_indptr": r.indptr, "paged_kv_indices": r.indices, "paged_kv_last_page_len": r.last}
    return {"qo_indptr": r.cu_q} | paged


def for_each_wrapper(step):
    return [
        pytest.param(lambda r, k=kind: step(k, r), id=f"{step.__name__}-{kind.__name__}")
        for kind in (Paged, Dense)
    ]


def making(kind, r):
    buffers = {f"{name}_buf": torch.zeros_like(table) for name, table in tables(kind, r).items()}
    workspace = {"float_workspace_buffer": torch.zeros(8), "use_cuda_graph": True}
    return kind, workspace | buffers, "backend", "float_workspace_buffer"


def planning(kind, r):
    _, made, *_ = making(kind, r)
    r.buffers = list(made.values())
    sizes = {"num_qo_heads": Q_HEADS, "num_kv_heads": HEADS, "head_dim_qk": SIZE, "q_data_type": "bfloat16"}
    return (
        kind(**made).plan,
        tables(kind, r) | sizes | ({"page_size": r.page} if kind is Paged else {}),
        "has_sinks",
    )


def running(kind, r):
    plan, given, _ = planning(kind, r)
    plan(**given)
    keys = (
        {"k": r.k, "v": r.v} if kind is Dense else {"paged_kv_cache": torch.stack([r.k_cache, r.v_cache], 1)}
    )
    results = {"out": torch.zeros_like(r.q), "lse": torch.zeros(r.q.shape[:2])}
    return plan.__self__.run, {"q": r.q} | keys | results


def decode_wrapper(r):
    made = making(Paged, r)[1]
    r.buffers = [made[f"paged_kv_{name}_buf"] for name in ("indptr", "indices", "last_page_len")]
    return flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(r.q, *r.buffers)


def planning_decode(r):
    given = {"indptr": r.indptr, "indices": r.indices, "last_page_len": r.last, "page_size": r.page}
    given |= {"num_qo_heads": Q_HEADS, "num_kv_heads": HEADS, "head_dim": SIZE, "q_data_type": "bfloat16"}
    return decode_wrapper(r).plan, given | {"q_len_per_req": 2}, "has_sinks"


def running_decode(r):
    plan, given, _ = planning_decode(r)
    plan(**given)
    return plan.__self__.run, running(Paged, r)[1]


def single_prefill(r):
    given = {"q": r.q, "k": r.k, "v": r.v, "custom_mask": torch.ones(6, 57, dtype=torch.bool)}
    return flashinfer.single_prefill_with_kv_cache, given, "backend"


def single_decode(r):
    return flashinfer.single_decode_with_kv_cache, {"q": r.q[0], "k": r.k, "v": r.v}


def merging_in_place(r):
    lse, mask = torch.zeros(r.q.shape[:2]), torch.ones(6, dtype=torch.bool)
    given = {"v": r.q.clone(), "s": lse.clone(), "v_other": r.q, "s_other": lse, "mask": mask}
    return flashinfer.merge_state_in_place, given


def merging_many(r):
    return flashinfer.merge_states, {"v": r.q.unflatten(0, (3, 2)), "s": torch.zeros(3, 2, Q_HEADS)}


def merging(r):
    lse = torch.zeros(r.q.shape[:2])
    return flashinfer.merge_state, {"v_a": r.q, "s_a": lse, "v_b": r.q, "s_b": lse}


def counting(r):
    return flashinfer.get_seq_lens, {"kv_indptr": r.indptr, "kv_last_page_len": r.last, "page_size": r.page}


def locating(r):
    results = {name: r.integers([7] * 6) for name in ("batch_indices", "positions")}
    return flashinfer.get_batch_indices_positions, {
        "append_indptr": r.cu_q,
        "seq_lens": r.lens,
        "nnz": 6,
    } | results


def flashinfer_append(r):
    given = dict(zip(("append_key", "append_value"), r.take_newest(r.new), strict=True))
    given["batch_indices"], given["positions"] = flashinfer.get_batch_indices_positions(r.cu_q, r.lens, 6)
    given |= {"paged_kv_cache": torch.stack([r.k_cache, r.v_cache], 1), "kv_indices": r.indices}
    return flashinfer.append_paged_kv_cache, given | {"kv_indptr": r.indptr, "kv_last_page_len": r.last}


WITH_TABLES = [fa2_varlen, fa2_varlen_paged, fa2_append, fa2_append_to_rows, fa3_varlen, fa3_append]
WITH_TABLES += [aiter_page_list, aiter_block_table, flashinfer_append]
WITH_TABLES += [fa3_varlen_in_chunks, fa3_rotate_and_append, vllm_paged, sgl_append]
ALL = [*WITH_TABLES, fa2_packed, fa2_varlen_packed, fa3_rectangular, merging, merging_in_place, merging_many]
ALL += [counting, locating, planning_decode, running_decode, single_prefill, single_decode]
ALL += [case for step in (making, planning, running) for case in for_each_wrapper(step)]


class Call:
    """A good call, which may be made with some arguments changed."""

    def __init__(self, make):
        self.r = Ragged("cpu", REQUESTS, spare=1.0)
        self.function, self.given, *unread = make(self.r)
        self.names = [
            name for name in inspect.signature(self.function).parameters if name not in UNREAD + unread
        ]

    def refusal(self, **changes):
        """The refusal's text, or None if the call ran. Fails if a refused call has written."""
        values = [*self.given.values(), *getattr(self.r, "buffers", ())]
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in tensors]
        try:
            self.function(**self.given | changes)
        except PagefillError as error:
            assert all(map(torch.equal, tensors, before)), f"wrote before: {error}"
            return str(error)
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(old)
        return None


@pytest.mark.parametrize("make", ALL)
def test_a_value_of_the_wrong_kind(make):
    call = Call(make)
    assert call.refusal() is None
    texts = [
        (name, call.refusal(**{name: bad}))
        for name in call.names
        for bad in ("none", 1j, torch.ones(2, 2, 2, 2, 2, 2))
    ]
    assert [(name, text) for name, text in texts if not re.search(rf"\b{name}\b", text or "")] == []


@pytest.mark.parametrize("make", ALL)
def test_a_bad_tensor(make):
    call, missed = Call(make), []
    for name in call.names:
        if isinstance(good := call.given.get(name), torch.Tensor):
            for fault, spoil in TENSOR_FAULTS.items():
                if fault == "cut short" and (name in ANY_LAST_AXIS or name.endswith("_buf")):
                    continue  # V has a head size of its own, and the others are judged by a later call
                if fault == "gradients" and call.function in DIFFERENTIABLE and re.fullmatch("[qkv]+", name):
                    continue
                text = call.refusal(**{name: spoil(good)})
                # Of two tensors that disagree, either may be named.
                if text is None or (name not in text and fault not in ("elsewhere", "cut short")):
                    missed.append((name, fault, text))
    assert not missed, missed


@pytest.mark.parametrize("make", WITH_TABLES)
def test_any_table_entry_runs_or_is_refused(make):
    call, draw = Call(make), random.Random(0)
    names = [name for name in call.names if getattr(call.given.get(name), "dtype", None) == torch.int32]
    refused = 0
    for name in names * 8:
        table = call.given[name].long()
        table.view(-1)[draw.randrange(table.numel())] = draw.choice(
            [-(2**62), -7, -1, 0, 5, 99, 2**31, 2**60]
        )
        refused += call.refusal(**{name: table}) is not None
    assert refused >= 2 * len(names)


@pytest.mark.parametrize(
    ("make", "name", "place", "value"),
    [
        (fa2_append, "block_table", (2, 0), -1),  # a page that is only read
        (fa2_append, "block_table", (2, 2), 2**60),  # whose slots would wrap round to page 0
        (fa2_append, "cache_seqlens", 1, -1),
        (fa2_append_to_rows, "cache_batch_idx", 2, 4),
        (fa3_append, "page_table", (2, 0), 99),
        (fa3_append, "cu_seqlens_q", 3, 7),
        (fa3_append, "cu_seqlens_k_new", 3, 7),
        (fa3_append, "cu_seqlens_k_new", 1, 5),
        (fa3_rotate_and_append, "cache_batch_idx", 0, 3),
        (fa3_rotate_and_append, "cache_leftpad", 1, 1),
        (fa3_rotate_and_append, "rotary_seqlens", 2, 39),
        (fa3_varlen_in_chunks, "seqused_q", 1, 3),
        (flashinfer_append, "kv_indices", 5, 2**60),
        (aiter_page_list, "kv_last_page_lens", 0, 17),
    ],
)
def test_bad_contents_are_refused_by_name(make, name, place, value):
    call = Call(make)
    table = call.given[name].long()
    table[place] = value
    assert call.refusal(**{name: table}).startswith(name)


@pytest.mark.parametrize("make", for_each_wrapper(running))
def test_an_lse_buffer_must_be_writable(make):
    call = Call(make)
    for lse in (torch.zeros(1, 1).expand(6, Q_HEADS), call.given["out"].view(torch.float32)[..., 0]):
        assert call.refusal(lse=lse).startswith("lse ")


@pytest.mark.parametrize("make", for_each_wrapper(planning))
def test_a_packed_mask_must_cover_every_request(make):
    assert (
        Call(make)
        .refusal(packed_custom_mask=torch.zeros(14, dtype=torch.uint8))
        .startswith("packed_custom_mask ")
    )


@pytest.mark.parametrize(
    "owner",
    [aiter, flash_attn, flash_attn.bert_padding, flash_attn_3, sgl_flash_attn, vllm_flash_attn, flashinfer,
     flashinfer.prefill, flashinfer.decode, Paged(torch.empty(0))],
)  # fmt: skip
def test_a_missing_name_is_an_attribute_error_that_points_to_the_manual(owner):
    with pytest.raises(AttributeError, match=r"'novelty'.*docs/drop-ins\.md"):
        _ = owner.novelty


@pytest.mark.parametrize("make", ALL)
def test_a_missing_keyword_is_a_type_error_that_points_to_the_manual(make):
    with pytest.raises(
        TypeError, match=r"unexpected keyword argument 'novelty'[^;]*; [^;]*docs/drop-ins\.md[^;]*$"
    ):
        Call(make).refusal(novelty=1)


@pytest.mark.parametrize("name", ["cache_batch_idx", "cache_leftpad", "rotary_seqlens"])
def test_without_checks_a_bad_entry_spoils_only_its_request(name, gpu):
    r = Ragged(gpu, REQUESTS, spare=1.0)
    function, given = fa3_rotate_and_append(r)
    given = {name: value.to(gpu) for name, value in given.items()}
    given[name][1] = 99
    before = r.k_cache[r.table[1, 0]].clone()
    assert function(**given).isnan().flatten(1).all(1).tolist() == [False, True, False]
    assert torch.equal(r.k_cache[r.table[1, 0]], before)


def test_without_checks_bad_bounds_of_new_keys_write_nothing_and_give_nan(gpu):
    r = Ragged(gpu, REQUESTS, spare=1.0)
    function, given = fa3_append(r)
    given = {name: value for name, value in given.items() if not name.endswith("descale")}
    before = r.k_cache.clone()
    assert function(**given | {"cu_seqlens_k_new": r.integers([0, 2, 4, 7])}).isnan().all()
    assert torch.equal(r.k_cache, before)
