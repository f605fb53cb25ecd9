"""Builds the gather, transpose, write and merge kernels for GPUs without one, and reads their code."""

import contextlib
import re
import subprocess

import pytest
import torch

import pagefill
from api_support import problem_for, triton_on_cpu
from case_layouts import arrange
from case_tables import FORMS
from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, Case, build
from pagefill.kv import on_cpu
from pagefill.runtime.gather_path import copy_rows
from pagefill.spec.batch_state import Indices
from pagefill.spec.cache import describe_cache
from pagefill.spec.warm_flags import Layer

triton = pytest.importorskip("triton")
triton_support = pytest.importorskip("triton_support")


@contextlib.contextmanager
def building(chip="sm_90"):
    with triton_on_cpu(), triton_support.compiled(chip) as built:
        yield built


def caches(layout, dtype, size, heads=2):
    pool = torch.zeros(3, 16, heads, size)
    return arrange(layout, pool, pool, dtype, 0.0)


def accesses(kernel, verb):
    """The width in bytes of each of a kernel's global loads or stores."""
    found = re.findall(rf"\b{verb}\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


@pytest.mark.parametrize(
    ("layout", "dtype", "wide", "size"),
    [
        ("slots", BF16, BF16, 256),
        ("head_major", BF16, BF16, 72),
        ("paged", E4M3, BF16, 128),
        ("vectorized", BF16, BF16, 128),
        ("vectorized", E5M2, FP16, 256),
    ],
    ids=str,
)
def test_the_gather_moves_16_bytes_at_a_time(layout, dtype, wide, size):
    k, v = caches(layout, dtype, size)
    indices = Indices(torch.zeros(40, dtype=torch.int32), torch.tensor([0, 40], dtype=torch.int32))
    with building() as built:
        copy_rows(describe_cache(k, v), k, v, indices, wide)
    (kernel,) = built
    assert set(accesses(kernel, "st")) == {16}
    assert set(accesses(kernel, "ld")) == {4, 16}  # indices and data
    in_flight = kernel.asm["ptx"].split("st.global")[0].count("ld.global.v4")
    assert in_flight >= 8


def transpose_build(requests=3, rows=40, **changes):
    layer = Layer(8, 8, 128, dtype="float8_e4m3fn")._replace(**changes)
    _, v = layer.caches(16, "cpu")
    slots, starts = torch.zeros(rows, dtype=torch.int32), torch.zeros(requests + 1, dtype=torch.int32)
    with building() as built:
        on_cpu.transpose_v(problem_for(layer), v, slots, starts, v[: rows // 16 + 1])
    (kernel,) = built
    return kernel


@pytest.mark.parametrize(
    ("changes", "loads"),
    [
        ({}, {16}),
        ({"value_size": 64}, {16}),
        ({"value_size": 256, "page_size": 1, "kv_heads": 1}, {16}),
        ({"value_size": 72}, {8}),
        ({"layout": "vectorized", "value_size": 72, "page_size": 48}, {16}),
        ({"layout": "vectorized", "table": "token_table", "run": 16}, {1, 16}),  # bytes for a broken run
        ({"layout": "vectorized", "table": "token_table"}, {1}),
    ],
    ids=str,
)
def test_transposing_moves_16_bytes_at_a_time_where_it_can_and_spills_nothing(changes, loads, tmp_path):
    kernel = transpose_build(**changes)
    assert set(accesses(kernel, "st")) == {16}
    assert set(accesses(kernel, "ld")) == {4} | loads  # indices and data
    assert kernel.asm["ptx"].count("bar.sync") <= 8  # addresses that pass through shared memory take over 20
    (cubin := tmp_path / "transpose.cubin").write_bytes(kernel.asm["cubin"])
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    assert " STACK:0 " in subprocess.check_output([cuobjdump, "-res-usage", cubin], text=True)


def test_transposing_builds_once():
    sizes = (1, 1), (16, 32), (3, 41)
    assert len({transpose_build(requests, rows).hash for requests, rows in sizes}) == 1


@pytest.mark.parametrize("form", FORMS)
def test_lengths_and_table_addresses_cause_no_new_build(form):
    layout = "slots" if form in ("varlen", "page_list_full") else "paged"
    with building() as built:
        for requests, holder in (([(1, 1)], "int32"), ([(1, 16)] * 16, "strided"), ([(1, 33)] * 3, "int32")):
            call = build(Case(requests, form=form, layout=layout, holder=holder, spare_entries=0), "cpu")
            if len(requests) == 3:
                tensors = {name: x for name, x in call.table.items() if isinstance(x, torch.Tensor)}
                call.table |= {name: torch.cat([x[:1], x])[1:] for name, x in tensors.items()}
            pagefill.gather(call.k_cache, call.v_cache, call.batch())
    assert len({kernel.hash for kernel in built}) == len(built) // 3 > 0


@pytest.mark.parametrize(
    ("layout", "dtype", "scales"),
    [("paged", BF16, "none"), ("slots", E4M3_UZ, "given"), ("vectorized", E4M3, "computed")],
)
def test_write_builds_once(layout, dtype, scales):
    keywords = {
        "none": {},
        "given": {"k_scale": 0.5, "v_scale": torch.ones(2)},
        "computed": {
            "k_scale": torch.ones(3, 16, 2),
            "v_scale": torch.ones(3, 16, 2),
            "compute_scales": True,
        },
    }[scales]
    new = torch.zeros(20, 2, 128, dtype=BF16)
    with building() as built:
        for slots in (slice(1), slice(16), slice(1, 4)):
            pagefill.write_kv(new, new, *caches(layout, dtype, 128), torch.arange(20)[slots], **keywords)
    assert len({kernel.hash for kernel in built}) == 1
    assert layout != "paged" or set(accesses(built[0], "st")) == {16}


def test_one_write_serves_every_slice_of_a_cache():
    new = torch.zeros(1, 2, 128, dtype=BF16)
    with building() as built:
        for length in (2, 3, 16):
            pagefill.write_kv(new, new, *(cache[:, :length] for cache in caches("paged", BF16, 128)), [0])
    assert len({kernel.hash for kernel in built}) == 1


def test_positions_and_slots_build_once():
    with building() as built:
        for form in ("block_table", "page_list", "token_table"):
            batch = build(Case([(2, 20)], form=form), "cpu").batch()
            batch.positions(2, 16)
            batch.slots(70, 16)
    assert len({kernel.hash for kernel in built}) == 1


def test_merge_builds_once():
    with building() as built:
        for tokens in (1, 16, 7):
            lses = torch.zeros(2, 3, tokens).transpose(1, 2)
            pagefill.merge(torch.zeros(2, tokens, 3, 128, dtype=BF16), lses)
    assert len({kernel.hash for kernel in built}) == 1
    assert 16 in accesses(built[0], "st")


def test_the_kernels_build_for_amd():
    call = build(Case([(1, 20)], layout="vectorized", cache_dtype=E4M3_UZ), "cpu")
    new = torch.zeros(1, 2, 64, dtype=BF16)
    with building("gfx942") as built:
        pagefill.gather(call.k_cache, call.v_cache, call.batch())
        pagefill.write_kv(new, new, call.k_cache, call.v_cache, [0])
        pagefill.merge([new], [torch.zeros(1, 2)])
        call.batch().slots(1, 16)
    assert len(built) == 6 and all(kernel.asm["hsaco"] for kernel in built)
