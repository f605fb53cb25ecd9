"""How far from float64 a correct kernel may be, element by element.

A kernel rounds each softmax weight w to q's dtype, with a relative error of at most u, before it multiplies
by V. Those errors are independent, so they move an output by about `0.4 * u * sqrt(sum(w^2 v^2))`, and the
bound allows ten times that. It shrinks as a row sees more keys, so one key too many or too few still shows.
"""

from functools import partial
from typing import NamedTuple

import torch

from pagefill import reference

TANH_ERROR = 2**-11  # relative, of the GPU's approximate tanh
FAST_EXP_ERROR = 2**-12  # relative, of the exponentials that 16-bit kernels use
FP32_ERROR = 2**-21  # relative, of a short fp32 sum
FP8_SUM_ERROR = 2**-13  # relative, of Hopper's accumulator for FP8 products


class Expected(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    out_bound: torch.Tensor
    lse_bound: torch.Tensor


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def expect(q, k_cache, v_cache, batch, options, out_dtype, largest_product):
    """The reference's result, and its bounds. `largest_product` bounds `|q . k|` of the real values."""
    out, lse = reference.attention(q, k_cache, v_cache, batch, **options, return_lse=True)
    scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]

    # Doubling every score squares the weights, so the reference gives the sums of squares too.
    squared = options | {"scale": 2 * scale, "sink_logits": None}
    for name, change in (
        ("softcap", lambda x: 2 * x),
        ("alibi_slopes", lambda x: 2 * x),
        ("v_scale", lambda x: x * x),
    ):
        if options.get(name) is not None:
            squared[name] = change(options[name])
    v_squares, squared_lse = reference.attention(
        q, k_cache, v_cache.float() ** 2, batch, **squared, return_lse=True
    )
    sees = squared_lse > -torch.inf
    weight_norm = torch.where(sees, torch.exp(squared_lse / 2 - lse), 0.0)
    if options.get("key_indices") is not None:  # a key that is listed again is rounded alike again
        weight_norm = weight_norm * _mean_repeats(options["key_indices"], q.shape[1]).sqrt()
    v_size = torch.maximum(v_squares, v_squares.mean(-1, keepdim=True)).sqrt()

    u, fp8 = roundoff(q.dtype), q.element_size() == 1
    largest_score = abs(scale) * largest_product
    score_error = (FP8_SUM_ERROR if fp8 else FP32_ERROR) * largest_score
    score_error += FP32_ERROR * (4 + lse.abs().nan_to_num(posinf=0))
    if q.dtype != torch.float32:
        score_error += FAST_EXP_ERROR
        score_error += TANH_ERROR * min(options.get("softcap") or 0, largest_score)

    weight_error = (u + score_error)[..., None]
    independent = 4 * weight_error * weight_norm[..., None] * v_size
    shared = (weight_error + 2 * roundoff(out_dtype)) * out.abs()  # equal weights round alike
    underflow = u * u / 4 * v_size + torch.finfo(out_dtype).smallest_normal * roundoff(out_dtype)
    out_bound = (independent + shared + underflow) * sees[..., None]
    # FP8 kernels sum the rounded weights, so that those that underflow leave the denominator too.
    lse_bound = score_error + (u * (4 * weight_norm).clamp(max=1.1) if fp8 else 0)
    if fp8 and q.is_cuda:  # where a row's weights are all within a factor of 2 or so, they round alike
        no_sink, lse_of = options | {"sink_logits": None}, partial(_lse, q, k_cache, v_cache, batch)
        variance = squared_lse - 2 * lse_of(no_sink) + lse_of(no_sink | {"scale": 0.0, "alibi_slopes": None})
        lse_bound = lse_bound + torch.where(sees, u * torch.exp(-20 * variance), 0.0)
    return Expected(out, lse, out_bound, lse_bound)


def _lse(q, k_cache, v_cache, batch, options):
    return reference.attention(q, k_cache, v_cache, batch, **options, return_lse=True)[1]


def _mean_repeats(key_indices, q_heads):
    """`[T, Hq]`: how often a row lists a key, as a mean over its entries."""
    slots = (key_indices if key_indices.dim() == 3 else key_indices[:, None]).sort().values.contiguous()
    repeats = torch.searchsorted(slots, slots, right=True) - torch.searchsorted(slots, slots)
    mean = (repeats * (slots >= 0)).sum(-1) / (slots >= 0).sum(-1).clamp(min=1)
    return mean.repeat_interleave(q_heads // slots.shape[1], 1)


def faults(found, wanted, bound):
    """Where `found` is out of bounds. NaN always is, and an infinity unless it is the one wanted."""
    found = found.double()
    return ~((found == wanted) | ((found - wanted).abs() <= bound))
