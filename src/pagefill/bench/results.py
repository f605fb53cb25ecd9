"""What a run is told and what it finds."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pagefill.bench.peers import NotApplicableError, Prepare
from pagefill.bench.timing import Effort, Timing
from pagefill.bench.workloads import Setup


@dataclass(frozen=True)
class Settings:
    device: torch.device
    backend: str = "auto"
    layouts: Sequence[str] = ("linear",)
    """Each variant that leaves its layout open races in all of these, and likewise on all `paths`."""
    paths: Sequence[str] = ("auto",)
    peers: Mapping[str, Prepare] = field(default_factory=dict)
    guests: Mapping[str, Prepare] = field(default_factory=dict)
    """Further contenders. They race as peers do, but ratios are taken to them only where no peer ran."""
    effort: Effort = field(default_factory=Effort)


@dataclass
class Row:
    """One contender's line. Times are for one call, or for one pass where the workload has layers."""

    name: str
    ms: float
    spread: float
    tflops: float
    gbps: float
    error: float
    planning_ms: float | None = None
    path: str | None = None
    build: str | None = None
    versus: str | None = None
    time_ratio: float | None = None
    rate_ratio: float | None = None

    @classmethod
    def of(cls, name: str, timing: Timing, setup: Setup, error: float, calls: int = 1) -> "Row":
        seconds = timing.ms / 1e3 / calls
        return cls(name, *timing, setup.flops / seconds / 1e12, setup.bytes / seconds / 1e9, error)

    def compare(self, other: "Row") -> None:
        self.versus = other.name
        self.time_ratio, self.rate_ratio = self.ms / other.ms, self.tflops / other.tflops


@dataclass
class Result:
    workload: str
    description: str
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """Single measurements. Each name ends with its unit."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each peer that did not run did not."""
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong in pagefill or in the benchmark."""


@contextlib.contextmanager
def noting(problems: dict[str, str], name: str) -> Iterator[None]:
    """Record an exception under `name` and go on, so that one contender cannot cost all results."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, NotApplicableError) else f"{type(error).__name__}: "
        problems[name] = kind + " ".join(str(error).split())[:600]
