"""What differs from one GPU to another."""

import re
from typing import Literal, NamedTuple

import torch

from pagefill.errors import refusal

Family = Literal["hopper", "blackwell", "ampere", "ada", "amd"]
"""Chips that take the same tiles. "ada" is any NVIDIA chip with under 160 KiB of shared memory."""


class Chip(NamedTuple):
    name: str
    family: Family
    shared_bytes: int
    """The most that one program can have."""
    fp8: torch.dtype | None
    """The format that its matrix units take. Any other is widened on load."""


_KIB = 1024
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx90a", "amd", 64 * _KIB, None),
        Chip("gfx942", "amd", 64 * _KIB, torch.float8_e4m3fnuz),
        Chip("gfx950", "amd", 160 * _KIB, torch.float8_e4m3fn),
        Chip("sm_80", "ampere", 163 * _KIB, None),
        Chip("sm_86", "ada", 99 * _KIB, None),
        Chip("sm_89", "ada", 99 * _KIB, torch.float8_e4m3fn),
        Chip("sm_90", "hopper", 227 * _KIB, torch.float8_e4m3fn),
        Chip("sm_100", "blackwell", 227 * _KIB, torch.float8_e4m3fn),
        Chip("sm_103", "blackwell", 227 * _KIB, torch.float8_e4m3fn),
        Chip("sm_120", "ada", 99 * _KIB, torch.float8_e4m3fn),
    )
}


def named(name: str) -> Chip:
    """A chip that is not listed is taken for the least of its maker's."""
    if name in CHIPS:
        return CHIPS[name]
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        return CHIPS["gfx90a"]._replace(name=name)
    if (found := re.fullmatch(r"sm_(\d+)", name)) and int(found[1]) >= 80:
        return CHIPS["sm_89" if int(found[1]) >= 89 else "sm_86"]._replace(name=name)
    raise refusal("chip", repr(name), f"a name such as {', '.join(CHIPS)}")
