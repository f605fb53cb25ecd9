"""What a run is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pagefill.bench.contender import Prepare
from pagefill.bench.results import Ceilings
from pagefill.bench.timing import Effort


@dataclass(frozen=True)
class Settings:
    device: torch.device
    backend: str = "auto"
    layers: int = 32
    """Of a step."""
    layouts: Sequence[str] = ("linear",)
    """Each variant that leaves its layout open races in all of these, and likewise on all `paths`."""
    paths: Sequence[str] = ("auto",)
    peers: Mapping[str, Prepare] = field(default_factory=dict)
    guests: Mapping[str, Prepare] = field(default_factory=dict)
    """Further contenders. They race as peers do, but ratios are taken to them only where no peer ran."""
    effort: Effort = field(default_factory=Effort)
    ceilings: Ceilings = field(default_factory=Ceilings)
