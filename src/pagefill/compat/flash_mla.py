"""FlashMLA's dense decode, sparse decode over 656-byte tokens, and sparse prefill, on any backend."""

import functools

import torch

import pagefill
from pagefill.compat._shared import missing_name, peer_names, plain, refuse_given
from pagefill.compat._tokens import multiples, vector
from pagefill.errors import refusal, require_flag, require_integer, require_tensor, shown
from pagefill.spec.call import Cached
from pagefill.spec.table import as_integers

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
__getattr__ = functools.partial(missing_name, __name__)

_PACKED_BYTES, _PACKED_VALUES = 656, 512


class FlashMLASchedMeta:
    """Holds nothing. FlashMLA lets one outlive a change of the table, which a plan of pagefill's cannot."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments of earlier releases are taken and not read."""
    return FlashMLASchedMeta(), None


@peer_names(kv_lens="cache_seqlens", scale="softmax_scale", key_indices="indices", cache="k_cache")
def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`out` `[B, q_len, Hq, head_dim_v]` and lse `[B, Hq, q_len]`, for `q` `[B, q_len, Hq, D]`.

    With `indices` `[B, q_len, K]`, the cache is packed, and the table and its lengths are not read.
    """
    refuse_given(
        num_splits=num_splits,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
    )
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise refusal("tile_scheduler_metadata", shown(tile_scheduler_metadata), "get_mla_metadata()[0]")
    requests, q_len, heads, _ = _of_rank("q", q, "requests", "q_len", "heads", "head size").shape
    _of_rank("k_cache", k_cache, "pages", "page size", "heads", "head size")
    if require_flag("is_fp8_kvcache", is_fp8_kvcache) != (indices is not None):
        raise refusal("is_fp8_kvcache", is_fp8_kvcache, "True with indices, and False without")
    caches: tuple[Cached, Cached]
    if indices is None:
        refuse_given(attn_sink=attn_sink, topk_length=topk_length)
        caches = k_cache, _values("head_dim_v", head_dim_v, k_cache)
        table = as_integers("block_table", require_tensor("block_table", block_table), [requests, "pages"])
        lens = vector("cache_seqlens", require_tensor("cache_seqlens", cache_seqlens), requests)
        batch = pagefill.Batch.from_block_table(multiples(requests + 1, q_len, q), table, lens)
    else:
        if require_flag("causal", plain(causal)):
            raise refusal("causal", causal, "False with indices")
        caches, batch = _packed(k_cache, head_dim_v), _all_rows(requests * q_len, q)
        indices = _first(_indices(indices, q, requests, q_len), topk_length).flatten(0, 1)
    _check_sink(attn_sink, heads, q)
    shape = requests, q_len, heads, head_dim_v
    if out is not None and (require_tensor("out", out).shape != shape or not out.is_contiguous()):
        raise refusal("out", shown(out), f"a contiguous tensor of shape {list(shape)}")
    rows, lse = pagefill.attention(
        q.flatten(0, 1),
        *caches,
        batch,
        causal=plain(causal),
        scale=plain(softmax_scale),
        key_indices=indices,
        invariant=require_flag("enable_batch_invariant", enable_batch_invariant),
        out=None if out is None else out.flatten(0, 1),
        return_lse=True,
    )
    _apply_sink(rows, lse, attn_sink)
    return rows.view(shape) if out is None else out, lse.view(shape[:3]).mT.contiguous()


@peer_names(k_cache="kv", scale="sm_scale", key_indices="indices")
def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`out` `[T, Hq, d_v]`, an empty tensor in the place of `max_logits`, and lse `[T, Hq]`.

    `indices` `[T, H, K]` are rows of `kv` `[keys, H, D]`. Any that is out of its range is no key.
    """
    tokens, heads, _ = _of_rank("q", q, "tokens", "heads", "head size").shape
    keys, kv_heads, _ = _of_rank("kv", kv, "keys", "heads", "head size").shape
    indices = _first(_indices(indices, q, tokens, kv_heads), topk_length)
    _check_sink(attn_sink, heads, q)
    out, lse = pagefill.attention(
        q,
        kv,
        _values("d_v", d_v, kv),
        _all_rows(tokens, q),
        scale=plain(sm_scale),
        key_indices=torch.where(indices < keys, indices, -1),
        out=out,
        return_lse=True,
    )
    _apply_sink(out, lse, attn_sink)
    return out, lse.new_empty(0), lse


def _of_rank(name: str, tensor: torch.Tensor, *axes: str) -> torch.Tensor:
    if require_tensor(name, tensor).dim() != len(axes):
        raise refusal(name, shown(tensor), f"[{', '.join(axes)}]")
    return tensor


def _values(name: str, size: int, cache: torch.Tensor) -> torch.Tensor:
    """The first `size` columns. With no scale to go by, a cache of bytes cannot be meant."""
    if cache.itemsize == 1:
        raise refusal("k_cache", shown(cache), "q's dtype, since only sparse decode reads FP8")
    if require_integer(name, size, 1) > cache.shape[-1]:
        raise refusal(name, size, f"at most the head size, {cache.shape[-1]}")
    return cache[..., :size]


def _packed(k_cache: torch.Tensor, head_dim_v: int) -> tuple[Cached, Cached]:
    if k_cache.itemsize != 1 or k_cache.shape[2:] != (1, _PACKED_BYTES):
        raise refusal("k_cache", shown(k_cache), f"one head of {_PACKED_BYTES} bytes, as in DeepSeek V3.2")
    if require_integer("head_dim_v", head_dim_v, 1) != _PACKED_VALUES:
        raise refusal("head_dim_v", head_dim_v, f"{_PACKED_VALUES} for an FP8 cache")
    return pagefill.packed_view(k_cache.view(torch.uint8), "deepseek_v32")


def _all_rows(tokens: int, q: torch.Tensor) -> pagefill.Batch:
    """Beside key indices, a batch only says that no row is padding."""
    return pagefill.Batch.from_varlen(multiples(2, tokens, q))


def _indices(indices: torch.Tensor, q: torch.Tensor, *shape: int) -> torch.Tensor:
    return as_integers("indices", require_tensor("indices", indices, q.device), [*shape, "topk"])


def _first(indices: torch.Tensor, topk_length: torch.Tensor | None) -> torch.Tensor:
    if topk_length is None:
        return indices
    lengths = vector("topk_length", topk_length, len(indices), indices.device)
    return torch.where(multiples(indices.shape[-1], 1, indices) < lengths[:, None, None], indices, -1)


def _check_sink(attn_sink: torch.Tensor | None, heads: int, q: torch.Tensor) -> None:
    if attn_sink is not None:
        require_tensor("attn_sink", attn_sink, q.device)
        if attn_sink.shape != (heads,) or attn_sink.dtype != torch.float32:
            raise refusal("attn_sink", shown(attn_sink), f"float32 of shape [{heads}]")


def _apply_sink(out: torch.Tensor, lse: torch.Tensor, attn_sink: torch.Tensor | None) -> None:
    """Unlike `sink_logits`, it stays out of lse."""
    if attn_sink is not None:
        out.mul_(torch.sigmoid(lse - attn_sink).masked_fill_(lse == -torch.inf, 0)[..., None])
