"""The narrow floating-point formats, as bits in uint32."""

import functools

import numpy as np
import torch


def to_fp16(values):
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


def to_bf16(values):
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_fp8(values, chip, saturates):
    """Past the largest number, a finite value becomes that if the wave `saturates`, and else NaN."""
    dtype = _fp8_of(chip)
    largest = torch.finfo(dtype).max
    fits = np.isfinite(values) if saturates else abs(values) <= largest
    rounded = torch.from_numpy(np.where(fits, values.clip(-largest, largest), np.nan)).to(dtype)
    return rounded.view(torch.uint8).numpy().astype(np.uint32)


def from_fp8(bits, chip):
    return _fp8_values(chip)[bits]


def _fp8_of(chip):
    """What the chip's instructions mean by "fp8"."""
    return {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}[chip]


@functools.cache
def _fp8_values(chip):
    return torch.arange(256, dtype=torch.uint8).view(_fp8_of(chip)).float().numpy()
