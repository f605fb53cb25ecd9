"""FlashInfer's forms of a paged cache, and the functions that append to one."""

import functools

import torch

import pagefill
from pagefill.compat._shared import missing_name, peer_names
from pagefill.compat._tokens import bounds_of, is_checked, locate, require_slots, slots_at, vector
from pagefill.errors import refusal, require_choice, require_integer, require_tensor, shown
from pagefill.spec.cache import describe_cache
from pagefill.spec.memory import require_writable

__getattr__ = functools.partial(missing_name, __name__)
LAYOUTS = ("NHD", "HND")
CACHE_NAMES = {"k_cache": "paged_kv_cache's K", "v_cache": "paged_kv_cache's V"}
PagedCache = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def split_cache(cache: PagedCache, kv_layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """K and V as `[P, S, H, D]` views. With pages of one token, FlashInfer lets that axis be left out."""
    if (
        isinstance(cache, torch.Tensor)
        and require_tensor("paged_kv_cache", cache).dim() in (4, 5)
        and cache.shape[1] == 2
    ):
        cache = cache.unbind(1)  # type: ignore[assignment]
    if not (
        isinstance(cache, tuple)
        and len(cache) == 2
        and all(isinstance(half, torch.Tensor) and half.dim() in (3, 4) for half in cache)
    ):
        raise refusal("paged_kv_cache", shown(cache), "a (k, v) tuple, or one tensor with K and V on axis 1")
    halves = (require_tensor("paged_kv_cache", half) for half in cache)
    k, v = (x[:, None] if x.dim() == 3 else x.transpose(1, 2) if kv_layout == "HND" else x for x in halves)
    return k, v


@peer_names()
def get_seq_lens(kv_indptr: torch.Tensor, kv_last_page_len: torch.Tensor, page_size: int) -> torch.Tensor:
    """Each request's count of keys."""
    pages = bounds_of("kv_indptr", kv_indptr).diff()
    last = vector("kv_last_page_len", kv_last_page_len, len(pages), pages.device)
    return (pages - 1).clamp(min=0) * require_integer("page_size", page_size, 1) + last


@peer_names()
def get_batch_indices_positions(
    append_indptr: torch.Tensor,
    seq_lens: torch.Tensor,
    nnz: int,
    batch_indices: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The request and position of each of `nnz` new tokens; past `append_indptr[-1]`, request -1."""
    bounds = bounds_of("append_indptr", append_indptr)
    lens = vector("seq_lens", seq_lens, len(bounds) - 1)
    lens = require_tensor(
        "seq_lens", lens.to(bounds.device, non_blocking=True) if lens.is_cpu else lens, bounds.device
    )
    nnz = require_integer("nnz", nnz, 0)
    indices, places = (
        bounds.new_empty(nnz, dtype=torch.int32) if given is None else vector(name, given, nnz, bounds.device)
        for name, given in (("batch_indices", batch_indices), ("positions", positions))
    )
    require_writable("batch_indices", indices, {"positions": places})
    require_writable("positions", places, {})
    if len(lens) == 0:
        return indices.fill_(-1), places.zero_()
    owner, place, real = locate(bounds, nnz)
    cached = lens - bounds.diff()
    return indices.copy_(torch.where(real, owner, -1)), places.copy_((cached[owner] + place) * real)


@peer_names(**CACHE_NAMES, k="append_key", v="append_value")
def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Store tokens `[n, H, D]` at their requests' positions, which the table must already cover."""
    k_cache, v_cache = split_cache(paged_kv_cache, require_choice("kv_layout", kv_layout, LAYOUTS))
    device = k_cache.device
    require_tensor("append_value", append_value)  # to `write_kv`, None would mean a latent cache
    owner = vector("batch_indices", batch_indices, "tokens", device)
    starts = bounds_of("kv_indptr", kv_indptr, device)
    requests = len(vector("kv_last_page_len", kv_last_page_len, len(starts) - 1, device))
    slots = slots_at(
        vector("kv_indices", kv_indices, "pages", device),
        starts[owner.clamp(0, requests)],
        starts[(owner + 1).clamp(0, requests)],  # so a request that is not there has no pages
        vector("positions", positions, len(owner), device),
        owner >= 0,
        describe_cache(k_cache, v_cache),
    )
    if is_checked(slots):
        require_slots("kv_indices", slots.where(owner >= 0, 0), 0, k_cache.shape[:2].numel())
    pagefill.write_kv(append_key, append_value, k_cache, v_cache, slots)
