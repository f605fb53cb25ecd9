"""What the device does at best, timed as the contenders are: a large matrix product and a large copy."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from pagefill.bench.results import Ceilings, noting
from pagefill.bench.setups import is_fp8
from pagefill.bench.timing import Effort, graph_timer, race, repeated
from pagefill.spec.cache import dtype_name

# A square matrix's side, and a copy's bytes.
_SIZES = {"cuda": (8192, 2**30), "cpu": (1024, 2**28)}


def measure(dtypes: Iterable[torch.dtype], device: torch.device, effort: Effort, shrink: int = 1) -> Ceilings:
    side, size = (max(full // shrink // 16, 1) * 16 for full in _SIZES[device.type])
    if device.type == "cpu":  # where the arithmetic is float32, whatever is stored
        dtypes = [torch.float32]
    makers = {dtype_name(dtype): partial(_product, dtype, side, device) for dtype in dtypes}
    # A graph may hand a plain copy to the copy engines, which need not be as fast as a kernel.
    copies: dict[str, Callable[..., object]]
    copies = {"copy": torch.Tensor.copy_, "copy by a kernel": lambda to, source: torch.neg(source, out=to)}
    makers |= {name: partial(_copy, move, size, device) for name, move in copies.items()}
    found, timers = Ceilings(), {}
    for name, make in makers.items():
        with noting(found.absent, name):
            timers[name] = graph_timer(repeated(make()), device, effort)
    with noting(found.absent, "all"):
        for name, timing in race(timers, device, effort).items():
            if name in copies:
                found.gbps = max(found.gbps or 0, 2 * size / timing.ms / 1e6)
            else:
                found.tflops[name] = 2 * side**3 / timing.ms / 1e9
    return found


def _normal(device: torch.device, *shape: int) -> torch.Tensor:
    """Zeros would draw less power, and so run faster than real values do."""
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))


def _product(dtype: torch.dtype, side: int, device: torch.device) -> Callable[[], object]:
    a, b = _normal(device, 2, side, side).to(dtype)
    if not is_fp8(dtype):
        return partial(torch.mm, a, b.T)
    one = torch.ones((), device=device)
    return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _copy(move: Callable[..., object], size: int, device: torch.device) -> Callable[[], object]:
    source = _normal(device, size // 4)
    return partial(move, torch.empty_like(source), source)
