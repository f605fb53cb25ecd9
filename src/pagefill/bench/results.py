"""What a run finds. These classes are the saved JSON's fields too."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pagefill.bench.contender import NotApplicableError
from pagefill.bench.setups import Setup
from pagefill.bench.timing import Timing
from pagefill.spec.cache import dtype_name

Role = Literal["pagefill", "peer", "peer by hand", "guest"]


@dataclass
class Ceilings:
    tflops: dict[str, float] = field(default_factory=dict)
    """Of a large matrix product, by dtype. On a CPU, float32's stands for all."""
    gbps: float | None = None
    """Of a large copy, counting bytes read and written."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each that was not measured was not."""

    def floor_ms(self, setup: Setup) -> float | None:
        """The time of the arithmetic or of the traffic at these rates, whichever is longer."""
        name = dtype_name(setup.q_dtype)
        tflops = None if name in self.absent else self.tflops.get(name) or self.tflops.get("float32")
        return (
            max(setup.flops / tflops / 1e9, setup.bytes / self.gbps / 1e6) if tflops and self.gbps else None
        )


@dataclass
class Row:
    """One contender's line. Rates and ratios are of whole steps, or of a layer where there is no step."""

    name: str
    role: Role
    ms: float
    """One layer's, without the planning that is known."""
    spread: float
    tflops: float
    gbps: float
    error: float | None
    """None if it is not finite, or could not be found."""
    right: bool
    share: float | None = None
    """Of the ceiling that binds."""
    copies: int = 1
    step_ms: float | None = None
    """Planning and all layers. Version 1 timed only a layer."""
    planning_ms: float | None = None
    planning_host_ms: float | None = None
    """Of version 1."""
    layer_host_ms: float | None = None
    first_host_ms: float | None = None
    write_host_ms: float | None = None
    peak_mib: float | None = None
    scratch_mib: float | None = None
    path: str | None = None
    build: str | None = None
    versus: str | None = None
    time_ratio: float | None = None
    rate_ratio: float | None = None

    @classmethod
    def of(
        cls, name: str, step: Timing, layers: int, setup: Setup, error: float, ceilings: Ceilings
    ) -> "Row":
        ms, floor = step.ms / layers, ceilings.floor_ms(setup)
        return cls(
            name,
            "pagefill",
            ms,
            step.spread,
            step_ms=step.ms,
            tflops=setup.flops / ms / 1e9,
            gbps=setup.bytes / ms / 1e6,
            error=error if math.isfinite(error) else None,
            right=error <= setup.wrong_above,
            share=floor and floor / ms,
        )

    @property
    def raced_ms(self) -> float:
        return self.ms if self.step_ms is None else self.step_ms

    def compare(self, other: "Row") -> None:
        self.versus = other.name
        self.time_ratio, self.rate_ratio = self.raced_ms / other.raced_ms, self.tflops / other.tflops


@dataclass
class Result:
    workload: str
    group: str
    description: str
    entrant: str | None = None
    """The row of pagefill's that is held against the peers, if they race: always its first variant."""
    layers: int | None = None
    """Of each step that was timed."""
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """Single measurements. Each name ends with its unit."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each peer that did not run did not."""
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong in pagefill or in the benchmark."""
    fatal: list[str] = field(default_factory=list)
    """The contenders whose faults ended the GPU's context. A resumed run leaves them out."""
    finished: bool = True
    """False if one of them has just done so, and the others have yet to race."""

    def fastest(self, role: Role, name: str = "") -> Row | None:
        """Of those whose output is right, and whose names begin so."""
        rivals = (row for row in self.rows if row.role == role and row.right and row.name.startswith(name))
        return min(rivals, key=lambda row: row.raced_ms, default=None)


@dataclass
class Check:
    """One call of a model's layer, held against float64."""

    layer: str
    description: str
    path: str | None = None
    build: str | None = None
    error: float | None = None
    """None if it is not finite, or could not be found."""
    failure: str | None = None


@dataclass
class Report:
    device: str
    backend: str
    versions: dict[str, str]
    """Of pagefill, torch and the peers' packages."""
    rounds: int
    shrink: int
    ceilings: Ceilings = field(default_factory=Ceilings)
    results: list[Result] = field(default_factory=list)
    chip: str | None = None
    """Such as sm_90 or gfx942, since a device's name may not tell."""
    checks: list[Check] = field(default_factory=list)


@contextlib.contextmanager
def noting(problems: dict[str, str], name: str) -> Iterator[None]:
    """Record an exception under `name` and go on, so that one contender cannot cost all results."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, NotApplicableError) else f"{type(error).__name__}: "
        problems[name] = kind + " ".join(str(error).split())[:600]
