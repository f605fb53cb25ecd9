"""The cases of AITER's prefill test: their caches, their tolerances, and running one."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from pagefill.bench.inputs import vectorized
from pagefill.cli.check_values import SEED, Maths, dense_values, exact_result, quantised
from pagefill.compat.aiter import mha_batch_prefill_func
from pagefill.spec.cache import VECTOR_BYTES

_SPARE_PAGES = 2
_SPARE_ENTRIES = 128


class Tolerance(NamedTuple):
    relative: float
    absolute: float


_TOLERANCES = {"fp16": Tolerance(1e-3, 1e-3), "bf16": Tolerance(2e-2, 1e-2)}
_LSE = Tolerance(1e-3, 1e-3)
# AITER checks no FP8 lse. This is the 16-bit tolerance, plus what rounding all weights to e4m3 can add.
_FP8_LSE = Tolerance(1e-3, 1e-3 + math.log1p(2**-4))
_PEAKED_FP8 = 2**-4  # of the output's norm: the most that rounding to e4m3 changes a weight


@dataclass(frozen=True)
class Case:
    maths: Maths
    page_size: int
    table: str = "sglang"
    layout: str = "vectorized"
    quant_method: str = "none"
    contiguous: bool = True
    return_lse: bool = False

    @property
    def exists(self) -> bool:
        """Whether the layout can hold it: a vectorized page is made of whole 16-byte vectors."""
        x = VECTOR_BYTES if self.maths.fp8 else VECTOR_BYTES // 2
        return self.layout != "vectorized" or self.page_size % x == self.maths.head_dim % x == 0

    @property
    def tolerance(self) -> Tolerance:
        if not self.maths.fp8:
            return _TOLERANCES[self.maths.dtype]
        return Tolerance(0, 0.06 if self.quant_method == "pertensor" and self.maths.head_dim > 128 else 0.055)


class Outcome(NamedTuple):
    status: str
    error: float | None = None
    """The largest absolute difference from the reference."""
    lse_error: float | None = None
    peaked_error: float | None = None
    """Relative, of an FP8 case's second run."""
    reason: str = ""


def sink_cases(device: torch.device) -> list[Case]:
    """Windows with four sink tokens, with and without a sink logit."""
    return [
        Case(Maths(device, 128, kv_len, 8, 1, 128, "bf16", window=window, sink_size=4, sink_logit=logit), 16)
        for window, kv_len in ((128, 512), (1024, 2048))
        for logit in (None, 2.0)
    ]


def run_case(case: Case, backend: str) -> Outcome:
    """Whatever goes wrong is in the outcome, not raised."""
    if not case.exists:
        return Outcome("skipped")
    try:
        result = prepare(case, backend)()
        out, lse = result if case.return_lse else (result, None)
        expected, expected_lse = exact_result(case.maths)
        error, passed = _compare(out, expected, case.tolerance)
        lse_error = peaked_error = None
        if lse is not None:
            if case.maths.fp8:  # quantising moves the scores, so lse is judged on what the kernel was given
                _, expected_lse = exact_result(case.maths, _block(case))
            lse_error, lse_passed = _compare(lse, expected_lse.t(), _FP8_LSE if case.maths.fp8 else _LSE)
            passed = passed and lse_passed
        if case.maths.fp8:
            peaked_error = _peaked_error(replace(case, maths=replace(case.maths, peaked=True)), backend)
            passed = passed and peaked_error <= _PEAKED_FP8
    except Exception as problem:
        return Outcome("failed", reason=f"{type(problem).__name__}: {problem}")
    return Outcome("passed" if passed else "failed", error, lse_error, peaked_error)


def _peaked_error(case: Case, backend: str) -> float:
    result = prepare(case, backend)()
    expected, _ = exact_result(case.maths, _block(case))
    return float(((result[0] if case.return_lse else result) - expected).norm() / expected.norm())


def _compare(found: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> tuple[float, bool]:
    if found.shape != expected.shape:
        raise ValueError(f"the result has shape {list(found.shape)}, not {list(expected.shape)}")
    gap = (found.float() - expected).abs()
    return gap.max().item(), bool((gap <= tolerance.absolute + tolerance.relative * expected.abs()).all())


def prepare(case: Case, backend: str) -> Callable[[], Any]:
    """The call of AITER's entry point, over shuffled pages with NaN in all memory that it must not see."""
    maths, size = case.maths, case.page_size
    used = -(-maths.kv_len // size)
    order = torch.randperm(used + _SPARE_PAGES, generator=torch.Generator().manual_seed(SEED))
    pages = order[:used].to(maths.device)

    def integers(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=maths.device)

    keywords: dict[str, Any] = {"kv_last_page_lens": integers((maths.kv_len - 1) % size + 1)}
    if case.table == "vllm":
        keywords |= {"block_table": pages.int()[None], "seqlen_k": integers(maths.kv_len)}
    q, k, v = dense_values(maths)
    if maths.fp8:
        (q, q_scale), (k, k_scale), (v, v_scale) = quantised(maths, _block(case))
        keywords["q_descale"] = q_scale.reshape(1)
        if case.quant_method == "pertensor":
            keywords |= {"k_descale": k_scale.reshape(1), "v_descale": v_scale.reshape(1)}
        else:
            keywords["kv_block_descale"] = _poisoned((len(order), maths.kv_heads, 2), k_scale)
            keywords["kv_block_descale"][pages] = torch.cat([k_scale, v_scale], -1)[::size]
    return functools.partial(
        mha_batch_prefill_func,
        q,
        *_cache(case, _paged(k, pages, size), _paged(v, pages, size)),
        integers(0, maths.q_len),
        integers(0, used),
        torch.nn.functional.pad(pages.int(), (0, _SPARE_ENTRIES)),
        maths.q_len,
        maths.kv_len,
        causal=maths.causal,
        logits_soft_cap=maths.soft_cap,
        window_size=(maths.window, -1),
        sink_size=maths.sink_size,
        sink_ptr=maths.sink_logits,
        return_lse=case.return_lse,
        backend=backend,
        **keywords,
    )


def _poisoned(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Bytes of all ones, which are NaN in each dtype here."""
    size = math.prod(shape) * like.element_size()
    return torch.full((size,), 255, dtype=torch.uint8, device=like.device).view(like.dtype).view(shape)


def _paged(tokens: torch.Tensor, pages: torch.Tensor, size: int) -> torch.Tensor:
    pool = _poisoned((len(pages) + _SPARE_PAGES, size, *tokens.shape[1:]), tokens)
    slots = (pages[:, None] * size + torch.arange(size, device=pages.device)).flatten()[: len(tokens)]
    pool.flatten(0, 1).view(torch.uint8)[slots] = tokens.view(torch.uint8)
    return pool


def _cache(case: Case, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The pair in the case's layout. A strided pair lies in one tensor, with gaps wherever they may be."""
    pages, size, heads, dim = k.shape
    if case.layout == "vectorized":
        k, v = vectorized(k, v)
    if case.contiguous:
        return k, v
    if case.layout == "vectorized":
        both = _poisoned((pages, 2, 2, heads, 2, size * dim), k)[:, 1, :, :, 1]
    else:
        both = _poisoned((pages, 2, 2, 2, size, 2, heads, 2, dim), k)[:, 1, :, 1, :, 1, :, 1]
    return both[:, 0].view(k.shape).copy_(k), both[:, 1].view(v.shape).copy_(v)


def _block(case: Case) -> int:
    """How many keys of a head share a scale, or 0 if the whole tensor does."""
    return case.page_size if case.quant_method == "kv_blockscale" else 0
