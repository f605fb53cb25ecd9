"""Stores the same number of new tokens after each request's cached keys, and counts them, in one kernel."""

import threading
from collections.abc import Callable

import torch
import triton.language as tl

from pagefill.jit.structs import I32, Struct, Words
from pagefill.jit.triton_kernel import variant
from pagefill.jit.triton_language import jit, overlap, pointer
from pagefill.kv.spans import FAR, TableArgs, key_slot, key_span, table_args
from pagefill.kv.write import WriteArgs, describe_kernel, lines, store_tokens
from pagefill.spec.cache import Cache
from pagefill.spec.scales import Written
from pagefill.spec.table import Table

Appender = Callable[[int, int, int, int, int, int, int], None]
"""Takes the addresses of k, v, both caches, the block table, the cached lengths, and int32 new lengths."""


class _Args(Struct):
    write: WriteArgs
    table: TableArgs
    """Its lengths are those of the cached keys."""
    lens: Words
    count: I32
    pages: I32


def appender(cache: Cache, k: Written, v: Written, table: Table) -> Appender:
    """For tensors that are laid out like these. A request without room stores nothing, and gets length -1."""
    assert table.form == "block_table" and table.entries is not None and table.kv_lens is not None
    build, write = describe_kernel(cache, k, v, compute_scales=False)
    write.tokens = len(k.new)
    count, bounds = write.tokens // table.requests, table_args(table, cache.pages, cache.page_size)
    layer, launch = _Args(write, bounds, 0, count, cache.pages), variant(append_lines, build)
    device, programs = k.new.get_device(), -(-write.tokens * cache.heads // build.tile)
    wide_entries, wide_lens = table.entries.dtype is torch.int64, table.kv_lens.dtype is torch.int64

    of_write, of_table, lock = layer.write, layer.table, threading.Lock()
    new_k, new_v, k_pool, v_pool = of_write.new_k, of_write.new_v, of_write.k.cache, of_write.v.cache
    of_entries, of_lens = of_table.entries, of_table.lens

    def append(k: int, v: int, k_cache: int, v_cache: int, entries: int, cached: int, lens: int) -> None:
        with lock:
            new_k.data, new_v.data, k_pool.data, v_pool.data, layer.lens = k, v, k_cache, v_cache, lens
            of_entries.data, of_lens.data = entries + wide_entries, cached + wide_lens
            launch(device, programs, layer)

    return append


@jit
def append_lines(a: _Args, B: tl.constexpr, PDL: tl.constexpr) -> None:
    overlap(PDL)
    token, head, real = lines(a.write, B)
    request, index = token // a.count, token % a.count
    span = key_span(a.table, request, real)
    length = span.length + a.count
    fits = span.sound & (length <= tl.minimum(a.table.row_keys, FAR))
    slot = key_slot(a.table, span.base, span.length + index, fits, a.write.page_size, a.pages)
    store_tokens(a.write, token, head, real, slot, B)
    is_first = real & (index == 0) & (head == 0)
    tl.store(pointer(a.lens, tl.int32, 4) + request, tl.where(fits, length, -1).to(tl.int32), is_first)
