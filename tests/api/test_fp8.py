"""FP8 caches and queries, and scales of each kind."""

import pytest
import torch

from cases import BF16, E4M3, E4M3_UZ, E5M2, FP16, FP32, SCALE_KINDS, Case, build, check, check_call, draw
from pagefill import Batch, reference

REQUESTS = [(140, 600), (1, 333), (9, 4)]
ALL_FP8 = Case(REQUESTS, dtype=E4M3, head_size=128)
FP8_CACHE = Case(REQUESTS, cache_dtype=E4M3, head_size=128)


@pytest.mark.parametrize("layout", ["paged", "vectorized"])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_size"),
    [
        (E4M3, E4M3, 128),
        (E4M3, E4M3, 256),
        (BF16, E4M3, 128),
        (FP16, E5M2, 64),
        (FP32, E4M3, 64),
        (BF16, E4M3_UZ, 64),
        (E4M3_UZ, E4M3_UZ, 64),
        (E5M2, E5M2, 64),
    ],
    ids=str,
)
def test_dtypes(backend, path, layout, dtype, cache_dtype, head_size):
    case = Case(REQUESTS, layout=layout, dtype=dtype, cache_dtype=cache_dtype, head_size=head_size)
    check(case.but(k_scale="number", v_scale="number"), backend, path)


@pytest.mark.parametrize("out_dtype", [FP16, FP32], ids=str)
def test_fp8_queries_give_the_dtype_of_out(backend, out_dtype):
    out, _ = check(ALL_FP8.but(out_dtype=out_dtype), backend, "direct")
    assert out.dtype == out_dtype


@pytest.mark.parametrize("kind", SCALE_KINDS)
@pytest.mark.parametrize("case", [ALL_FP8, FP8_CACHE], ids=["all_fp8", "fp8_cache"])
def test_scales(backend, path, case, kind):
    q_kind = "token" if kind == "page" else kind
    check(case.but(padding=2, q_scale=q_kind, k_scale=kind, v_scale=kind), backend, path)


def test_scales_apply_to_16_bit_values_too(backend, path):
    check(Case(REQUESTS, q_scale="head", k_scale="token", v_scale="number"), backend, path)


def test_scales_that_broadcast_or_are_strided(backend, path):
    call = build(FP8_CACHE.but(q_scale="token", k_scale="page", v_scale="page"), backend.device)
    both = torch.stack([call.options["k_scale"], call.options["v_scale"]], -1)  # as AITER's [P, H, 2]
    call.options |= {
        "q_scale": call.options["q_scale"][:, :1],
        "k_scale": both[..., 0],
        "v_scale": both[..., :1, 1],
    }
    check_call(call, backend, path)


@pytest.mark.parametrize("case", [ALL_FP8, FP8_CACHE], ids=["all_fp8", "fp8_cache"])
def test_zero_and_negative_scales(backend, path, case):
    case = case.but(q_scale="token", k_scale="token", v_scale="token")
    data = draw(case, backend.device)
    for name in ("q_scale", "k_scale", "v_scale"):
        data.options[name][::3] *= -1
        data.options[name][::7] = 0
    check(case, backend, path, data)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_size"), [(BF16, E4M3, 128), (FP16, E5M2, 64)], ids=str
)
def test_every_stored_value_is_widened_exactly(backend, path, dtype, cache_dtype, head_size):
    """A row that sees one key gives that key's value: subnormals and the largest included."""
    case = Case([(1, 1)] * 2, dtype=dtype, cache_dtype=cache_dtype, head_size=head_size)
    data = draw(case, backend.device)
    every = torch.arange(256, dtype=torch.uint8).view(cache_dtype).float().nan_to_num(0, 0, 0)
    data.v = every.repeat(head_size // 64).view(data.v.shape).to(backend.device)
    out, _ = check(case, backend, path, data)
    assert torch.equal(out.float(), data.v.repeat_interleave(2, 1))


@pytest.mark.parametrize("layout", ["paged", "vectorized"])
@pytest.mark.parametrize("head_size", [128, 256])
def test_aiters_tolerance(backend, path, layout, head_size):
    """Uniform inputs, quantised by tensor, are within 0.055 of attention over what they were before."""
    case = ALL_FP8.but(requests=[(1024, 1024)], layout=layout, head_size=head_size)
    data, generator = draw(case, backend.device), torch.Generator().manual_seed(0)
    real = {
        name: torch.rand(getattr(data, name).shape, generator=generator).to(backend.device) for name in "qkv"
    }
    for name, values in real.items():
        scale = data.options[f"{name}_scale"] = float(values.max()) / 448
        setattr(data, name, (values / scale).clamp(max=448))
    out, _ = build(case, backend.device, data).run(backend, path)
    assert (out - reference.attention(*real.values(), Batch.from_varlen([0, 1024]))).abs().max() < 0.055


# Keys that are split are summed in short stretches, which hides these faults; invariant=True never splits.
@pytest.mark.parametrize("invariant", [False, True])
def test_no_drift_over_128k_keys(backend, invariant):
    def relative_error(kv_len):
        case = ALL_FP8.but(requests=[(16, kv_len)], q_heads=2, kv_heads=1, invariant=invariant)
        data = draw(case, backend.device)
        data.v += torch.linspace(0.5, 2, 128, device=backend.device)
        call = build(case, backend.device, data)
        exact = call.reference()
        return (call.run(backend, "direct")[0] - exact).norm() / exact.norm()

    assert relative_error(128 * 1024) <= 1.5 * relative_error(4096)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("lead", [7, 10, 14])
def test_weights_that_underflow_do_not_stay_in_the_denominator(backend, invariant, lead):
    case = ALL_FP8.but(requests=[(4, 30_000)], q_heads=2, kv_heads=1, scale=0.125, invariant=invariant)
    data = draw(case, backend.device)
    data.q *= 0.25
    data.q[..., 0], data.k[..., 0], data.k[5] = 8, 0, 0
    data.k[5, :, 0] = lead
    data.v.fill_(1)
    out, _ = build(case, backend.device, data).run(backend, "direct")
    assert (out.float() - 1).abs().max() <= 2**-7
