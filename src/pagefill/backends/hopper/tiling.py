"""Chooses the tile shape and pipeline that fit an SM's registers and shared memory."""

from typing import NamedTuple

import torch

from pagefill.problem import Problem

SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 1024  # barriers, items and the tile of ones

# What a consumer thread's matrices may take of its 232 registers, in a plain build and with options that keep
# values of their own.
_PLAIN_REGISTERS = 192
_BUSY_REGISTERS = 176


class Tiling(NamedTuple):
    tile_rows: int
    """Packed query rows: 64 for each consumer, or 64 in all if they share rows and halve the columns."""
    tile_keys: int
    value_width: int
    """The columns of V that are multiplied: whole 128-byte slabs of 16-bit values for each consumer."""
    stages: int
    """Of K, and of V."""
    q_in_registers: bool
    folds: bool
    """Whether the loop is folded.cuh's rather than overlapped.cuh's."""
    fold_width: int
    early_scores: bool
    lazy: bool
    """Whether solid tiles skip the maximum. A tile may then be redone, so its K is held longer."""
    producer_registers: int

    @property
    def threads(self) -> int:
        return 128 * (1 + max(2, self.tile_rows // 64))

    @property
    def own_width(self) -> int:
        """The columns of O that one consumer holds."""
        return self.value_width // 2 if self.tile_rows == 64 else self.value_width


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def choose_tiling(problem: Problem, tile_keys: int | None = None) -> Tiling:
    """The widest key tile that fits, or the one given. Neither layout nor page size has a say in its width."""
    cache, q_bytes = problem.cache, problem.q_dtype.itemsize
    shares_rows = max(cache.head_size, cache.value_size) > 256
    rows = 64 if shares_rows else 128
    width = round_up(cache.value_size, 128 if shares_rows else 64)
    own_width = width // 2 if shares_rows else width
    folds = q_bytes == 1 or (problem.q_dtype == torch.float16 and problem.v_scale == "token")
    plain = _is_plain(problem)
    budget = _PLAIN_REGISTERS if plain else _BUSY_REGISTERS

    def registers(keys: int) -> int:
        """For O, the scores and the weights. The folded loop's weights replace its scores."""
        return own_width // 2 + keys // 2 + (0 if folds else keys * q_bytes // 8)

    def stages(keys: int) -> int:
        return _stages(problem, rows, keys, width)

    widths = [keys for keys in (128, 96, 80, 64, 48, 32, 16) if keys * q_bytes % 32 == 0]
    keys = tile_keys or next(keys for keys in widths if registers(keys) <= budget and stages(keys) >= 2)
    q_registers = round_up(cache.head_size * q_bytes, 32) // 8
    held = q_registers if registers(keys) + q_registers <= budget and cache.dtype.itemsize == q_bytes else 0
    return Tiling(
        tile_rows=rows,
        tile_keys=keys,
        value_width=width,
        stages=min(stages(keys), 4),
        q_in_registers=held > 0,
        folds=folds,
        fold_width=128 if own_width % 128 == 0 and keys == 128 else 64,
        early_scores=False,
        lazy=not folds and not problem.alibi and stages(keys) > 2,  # ALiBi outgrows its peak all the time
        producer_registers=40 if registers(keys) + held > _BUSY_REGISTERS else 56,
    )


def _is_plain(problem: Problem) -> bool:
    keyed = "token" in (problem.k_scale, problem.v_scale)
    return not (keyed or problem.alibi or problem.rule in ("mask", "tree_mask"))


def _stages(problem: Problem, rows: int, keys: int, width: int) -> int:
    """How many stages of K and V fit beside the rest of shared.cuh."""
    head_size, q_bytes, kv_bytes = problem.cache.head_size, problem.q_dtype.itemsize, problem.cache.dtype.itemsize

    def tile(count: int, row_bytes: int) -> int:
        return count * round_up(row_bytes, 128)

    notes = (problem.k_scale == "token") + (problem.v_scale == "token")
    notes += problem.alibi and problem.rule == "tree_mask"
    doubled = notes * keys * 4
    doubled += tile(keys, head_size) if kv_bytes < q_bytes else 0
    doubled += tile(keys, width) if kv_bytes == 1 else 0
    free = SHARED_BYTES - _BOOKKEEPING_BYTES - tile(rows, head_size * q_bytes) - 2 * doubled
    return free // (tile(keys, head_size * q_bytes) + tile(keys, width * q_bytes))
