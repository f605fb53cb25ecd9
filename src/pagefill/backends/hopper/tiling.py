"""Chooses the tile shape and pipeline that fit an SM's registers and shared memory."""

import math
from typing import NamedTuple

import torch

from pagefill.spec.problem import Problem

SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 768  # barriers and items
_DOUBLE_BUFFERED = 2  # the usual stages of stored tiles and of metadata

# What a consumer thread's matrices may take of its registers.
_FULL_REGISTERS = 192  # beside a producer of 40 registers
_ROOMY_REGISTERS = 176  # beside one of 56, which options that keep values of their own need
_WIDENING_REGISTERS = 164  # beside a warpgroup that widens
_THIRD_REGISTERS = 128  # as one of three consumers


class Tiling(NamedTuple):
    tile_rows: int
    """Packed query rows: 64 for each consumer, or 64 in all if two share rows and halve the columns.
    With 16, the main loop is mainloop_few_heads.cuh's."""
    tile_keys: int
    value_width: int
    """The columns of V that are multiplied: a multiple of 64 for each consumer."""
    stages: int
    """Of K, and of V."""
    q_in_registers: bool
    fp8_loop: bool
    """Whether the main loop is mainloop_fp8.cuh's."""
    wide_loop: bool
    """Whether it is mainloop_wide.cuh's. If neither, it is mainloop_16bit.cuh's."""
    latent: bool
    """Whether V is read from K's tile."""
    product_width: int
    """The columns of P V that one instruction makes."""
    lazy_max: bool
    """Whether unmasked tiles skip the row max. A tile may then be redone, so its K is held longer."""
    producer_registers: int
    warpgroups: int
    stored_stages: int = _DOUBLE_BUFFERED
    """Of an 8-bit cache's tiles that wait to be converted."""
    metadata_stages: int = _DOUBLE_BUFFERED


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def shares_rows(problem: Problem) -> bool:
    """Whether two consumers take the same rows, and half of the columns each."""
    return max(problem.cache.head_size, problem.cache.value_size) > 256


def choose_tiling(problem: Problem, tile_keys: int | None = None) -> Tiling:
    """The widest key tile that fits, or the one given. Layout and page size have no say in its width."""
    cache, q_bytes = problem.cache, problem.q_dtype.itemsize
    shared_rows = shares_rows(problem)
    rows = 64 if shared_rows else 128
    width = round_up(cache.value_size, 128 if shared_rows else 64)
    own_width = width // 2 if shared_rows else width
    fp8_loop = q_bytes == 1 or (problem.q_dtype == torch.float16 and problem.features.v_scale == "token")
    wide_loop = shared_rows and not fp8_loop
    latent = wide_loop and (problem.latent or cache.packed is not None)
    widens = cache.dtype.itemsize < q_bytes
    if latent and problem.features.key_indices and problem.group <= 16 and not problem.features.invariant:
        return _few_heads(width, widens)
    plain = not (_metadata_words(problem) or problem.features.alibi or problem.rule in ("mask", "tree_mask"))
    budget = _WIDENING_REGISTERS if widens else _FULL_REGISTERS if plain else _ROOMY_REGISTERS
    budget -= 16 if fp8_loop and not plain else 0

    def registers(keys: int) -> int:
        """For O, S and P. In the FP8 loop, P takes the registers of S."""
        return own_width // 2 + keys // 2 + (0 if fp8_loop else keys * q_bytes // 8)

    def max_stages(keys: int) -> int:
        return _stages(problem, rows, keys, 0 if latent else width, wide_loop)

    def fits(keys: int) -> bool:
        return keys * q_bytes % 32 == 0 and registers(keys) <= budget and max_stages(keys) >= 2

    keys = tile_keys or next(filter(fits, (128, 96, 80, 64, 48, 32, 16)))
    # Where the matrix products are this short beside the softmax, two consumers leave the tensor cores idle.
    three = plain and not widens and cache.head_size * q_bytes <= 128 and registers(keys) <= _THIRD_REGISTERS
    three = three and not shared_rows and problem.rule == "none"
    rows = 192 if three else rows
    stages = min(max_stages(keys), 4)
    with_q = registers(keys) + round_up(cache.head_size * q_bytes, 32) // 8
    q_in_registers = with_q + 32 * fp8_loop <= budget and not (three or widens or wide_loop)
    needed = (with_q if q_in_registers else registers(keys)) + 32 * fp8_loop  # its P V lives beside P
    roomy = not plain if widens else needed <= _ROOMY_REGISTERS
    if fp8_loop:  # P V takes the registers of S
        product_width = 128 if own_width % 128 == 0 and keys == 128 else 64
    else:  # with four warpgroups, ptxas refuses an instruction of over 128 registers
        product_width = math.gcd(own_width, 128) if widens else own_width
    return Tiling(
        tile_rows=rows,
        tile_keys=keys,
        value_width=width,
        stages=stages,
        q_in_registers=q_in_registers,
        fp8_loop=fp8_loop,
        wide_loop=wide_loop,
        latent=latent,
        product_width=product_width,
        # ALiBi always moves the row max.
        lazy_max=not (fp8_loop or wide_loop or _metadata_words(problem) or problem.features.alibi)
        and stages > 2,
        producer_registers=32 if three else 56 if roomy else 40,
        warpgroups=3 + (three or widens),
    )


def _few_heads(value_width: int, widens: bool) -> Tiling:
    """Narrow tiles, so that most stages are being loaded at any time. They fit at the largest head size."""
    stages, stored_stages = (3, 3) if widens else (5, 0)
    return Tiling(
        tile_rows=16,
        tile_keys=32,
        value_width=value_width,
        stages=stages,
        q_in_registers=False,
        fp8_loop=False,
        wide_loop=True,
        latent=True,
        product_width=value_width // 2,
        lazy_max=False,
        producer_registers=40 if widens else 56,
        warpgroups=3 + widens,
        stored_stages=stored_stages,
        metadata_stages=stages + stored_stages,
    )


def _metadata_words(problem: Problem) -> int:
    """The words of smem.cuh's KeyMetadata for each key: scales, a position, and whether it is seen."""
    positions = problem.features.alibi and problem.rule == "tree_mask"
    return (
        [problem.features.k_scale, problem.features.v_scale].count("token")
        + int(positions)
        + int(problem.features.key_indices)
    )


def _stages(problem: Problem, rows: int, keys: int, width: int, wide_loop: bool) -> int:
    """How many stages of K and V fit beside the rest of smem.cuh."""
    head_size, packed = problem.cache.head_size, problem.cache.packed
    q_bytes, kv_bytes = problem.q_dtype.itemsize, problem.cache.dtype.itemsize

    def tile(count: int, row_bytes: int) -> int:
        return count * round_up(row_bytes, 128)

    double_buffered = _metadata_words(problem) * keys * 4
    double_buffered += tile(keys, packed.nbytes if packed else head_size) if kv_bytes < q_bytes else 0
    double_buffered += tile(keys, width) if kv_bytes == 1 and not problem.v_transposed else 0
    free = SHARED_BYTES - _BOOKKEEPING_BYTES - tile(rows, head_size * q_bytes)
    free -= _DOUBLE_BUFFERED * double_buffered
    free -= wide_loop * 128 * (keys + 8)
    values = tile(keys, width * q_bytes)
    if q_bytes == 1:  # by channel, with ones after each consumer's
        values = round_up(keys * (width + (16 if rows == 64 else 8)), 1024)
    return free // (tile(keys, head_size * q_bytes) + values)
