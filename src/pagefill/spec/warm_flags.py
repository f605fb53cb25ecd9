"""A kind of attention layer, as the flags of `pagefill warm` describe it: all that a build depends on."""

import math
from typing import NamedTuple

import torch

from pagefill.errors import refusal
from pagefill.spec.cache import VECTOR_BYTES, describe_cache, dtype_name
from pagefill.spec.masking import describe_masking
from pagefill.spec.problem import Problem
from pagefill.spec.scales import ScaleKind
from pagefill.spec.table import Form, Rule


class Layer(NamedTuple):
    """Each field is a flag. One that is None follows from the others."""

    q_heads: int
    kv_heads: int
    head_size: int
    value_size: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    out_dtype: str | None = None
    page_size: int = 16
    layout: str = "linear"
    table: Form = "block_table"
    run: int = 1
    rule: Rule = "none"
    not_causal: bool = False
    window: bool = False
    softcap: bool = False
    alibi: bool = False
    sink_logits: bool = False
    q_scale: ScaleKind = "number"
    k_scale: ScaleKind = "number"
    v_scale: ScaleKind = "number"
    any_sign: bool = False
    invariant: bool = False
    alignment: int | None = None
    out_alignment: int | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Layer":
        cache = problem.cache
        layer = cls(
            problem.q_heads,
            cache.heads,
            cache.head_size,
            cache.value_size,
            dtype_name(problem.q_dtype),
            dtype_name(cache.dtype),
            dtype_name(problem.out_dtype),
            page_size=cache.page_size,
            layout="vectorized" if cache.layout == "vectorized" else "linear",
            table=problem.form,
            run=problem.run,
            rule=problem.rule,
            not_causal=not problem.masking.causal and problem.rule == "none",
            window=problem.masking.windowed,
            softcap=problem.capped,
            alibi=problem.alibi,
            sink_logits=problem.sink_logits,
            q_scale=problem.q_scale,
            k_scale=problem.k_scale,
            v_scale=problem.v_scale,
            any_sign=not problem.positive,
            invariant=problem.invariant,
            alignment=problem.alignment,
            out_alignment=problem.out_alignment,
        )
        for name in ("value_size", "kv_dtype", "out_dtype", "alignment", "out_alignment"):
            shorter = layer._replace(**{name: None})  # type: ignore[arg-type]
            layer = shorter if shorter.problem(problem.device) == layer.problem(problem.device) else layer
        return layer

    def flags(self) -> str:
        given = (item for item in self._asdict().items() if item[1] != self._field_defaults.get(item[0]))
        return " ".join(
            f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in given
        )

    def caches(self, pages: int, device: torch.device | str) -> tuple[torch.Tensor, torch.Tensor]:
        """Dense, and not filled."""
        dtype: torch.dtype = getattr(torch, self.kv_dtype or self.dtype)
        heads, size, x = self.kv_heads, self.page_size, VECTOR_BYTES // dtype.itemsize
        d, dv = self.head_size, self.value_size or self.head_size
        shapes: list[tuple[int, ...]] = [(pages, size, heads, d), (pages, size, heads, dv)]
        if self.table == "varlen":
            shapes = [(pages, heads, d), (pages, heads, dv)]
        elif self.layout == "vectorized":
            if size % x or d % x:
                found = f"vectorized, with pages of {size} and heads of {d}"
                raise refusal("--layout", found, f"both to be multiples of {x}")
            shapes = [(pages, heads, d // x, size, x), (pages, heads, size // x, dv, x)]
        k, v = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        return k, v

    def problem(self, device: torch.device) -> Problem:
        if self.q_heads % self.kv_heads:
            raise refusal("--q-heads", self.q_heads, f"a multiple of --kv-heads, {self.kv_heads}")
        k, v = self.caches(16, "meta")
        q_dtype: torch.dtype = getattr(torch, self.dtype)
        out_dtype = getattr(torch, self.out_dtype or ("bfloat16" if q_dtype.itemsize == 1 else self.dtype))
        cache = describe_cache(k, v)
        rows = self.head_size * q_dtype.itemsize, k.shape[-1] * k.itemsize, v.shape[-1] * v.itemsize
        return Problem(
            device=device,
            q_dtype=q_dtype,
            out_dtype=out_dtype,
            q_heads=self.q_heads,
            cache=cache,
            alignment=self.alignment or math.gcd(VECTOR_BYTES, *rows),
            out_alignment=self.out_alignment or math.gcd(VECTOR_BYTES, cache.value_size * out_dtype.itemsize),
            form=self.table,
            run=self.run,
            rule=self.rule,
            masking=describe_masking(not self.not_causal, (1, 1) if self.window else None, 0, self.rule),
            capped=self.softcap,
            alibi=self.alibi,
            sink_logits=self.sink_logits,
            q_scale=self.q_scale,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
            positive=not self.any_sign,
            invariant=self.invariant,
        )
