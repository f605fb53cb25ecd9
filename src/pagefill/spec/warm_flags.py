"""A kind of attention layer, as the flags of `pagefill warm` describe it, and a call that stands for it."""

import math
from typing import Any

import torch

from pagefill.errors import refusal
from pagefill.spec.batch import Batch
from pagefill.spec.cache import VECTOR_BYTES, describe_cache, dtype_name
from pagefill.spec.option_kinds import Sizes, make_tuple
from pagefill.spec.options import KINDS, Features
from pagefill.spec.packed import FORMATS, Packed, packed_view
from pagefill.spec.problem import Problem
from pagefill.spec.table import Table

# Those that are None follow from the others.
_DEFAULTS = {
    "value_size": None,
    "dtype": "bfloat16",
    "kv_dtype": None,
    "out_dtype": None,
    "page_size": 16,
    "layout": "linear",
    "table": "block_table",
    "run": 1,
    "rule": "none",
    **Features._field_defaults,
    "alignment": None,
    "out_alignment": None,
}
_Flags: Any = make_tuple(
    "_Flags", ["q_heads", "kv_heads", "head_size", *_DEFAULTS], defaults=_DEFAULTS.values()
)


class Layer(_Flags):  # type: ignore[misc]
    """Each field is a flag."""

    @classmethod
    def of(cls, problem: Problem) -> "Layer":
        cache = problem.cache
        dtype, kv_dtype, out_dtype = map(dtype_name, (problem.q_dtype, cache.dtype, problem.out_dtype))
        return cls(
            *(problem.q_heads, cache.heads, cache.head_size),
            value_size=None if cache.value_size == cache.head_size else cache.value_size,
            dtype=dtype,
            kv_dtype=None if kv_dtype == dtype else kv_dtype,
            out_dtype=None if out_dtype == dtype else out_dtype,
            page_size=cache.page_size,
            layout=cache.order,
            table=problem.form,
            run=problem.run,
            rule=problem.rule,
            **problem.features._asdict(),
            alignment=None if problem.alignment == VECTOR_BYTES else problem.alignment,
            out_alignment=None if problem.out_alignment == VECTOR_BYTES else problem.out_alignment,
        )

    def flags(self) -> str:
        given = (item for item in self._asdict().items() if item[1] != _DEFAULTS.get(item[0]))
        return " ".join(
            f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in given
        )

    def caches(self, pages: int, device: torch.device | str) -> tuple[Any, Any]:
        """Dense, and not filled."""
        if self.layout in FORMATS:
            shape = pages, self.page_size, self.kv_heads, FORMATS[self.layout].nbytes
            return packed_view(torch.empty(shape, dtype=torch.uint8, device=device), self.layout)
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
        k, v = (_empty(shape, dtype, device, "--alignment", self.alignment) for shape in shapes)
        return k, v

    def example(self) -> dict[str, Any]:
        """The arguments of a call of `attention` on meta tensors. The call's own checks judge the flags."""
        if self.q_heads % self.kv_heads:
            raise refusal("--q-heads", self.q_heads, f"a multiple of --kv-heads, {self.kv_heads}")
        meta, tokens, dtype = torch.device("meta"), 2, getattr(torch, self.dtype)
        k, v = self.caches(max(self.run, 16), meta)
        q: Any = torch.empty(tokens, self.q_heads, self.head_size, dtype=dtype, device=meta)
        if not 0 <= self.q_split < self.head_size:
            raise refusal("--q-split", self.q_split, f"less than --head-size, {self.head_size}")
        sizes = Sizes(
            meta,
            tokens,
            self.q_heads,
            1,
            describe_cache(k.data, None, k.format) if isinstance(k, Packed) else describe_cache(k, v),
        )
        out_dtype = getattr(torch, self.out_dtype or ("bfloat16" if dtype.itemsize == 1 else self.dtype))
        out_shape = (tokens, self.q_heads, sizes.cache.value_size)
        return {
            "q": q.tensor_split([self.q_split], -1) if self.q_split else q,
            "k_cache": k,
            "v_cache": v,
            "batch": self._batch(tokens),
            "out": _empty(out_shape, out_dtype, meta, "--out-alignment", self.out_alignment),
            **{
                n: o.example_for(getattr(self, o.switch), sizes)
                for n, o in KINDS.items()
                if o.switch and n != "q_rest"
            },
        }

    def misaligned(self, q: Any) -> Any:
        """Like `q`, but no better aligned than the flag says."""
        if isinstance(q, tuple):
            return tuple(map(self.misaligned, q))
        return _empty(tuple(q.shape), q.dtype, q.device, "", max(self.alignment or 16, q.itemsize))

    def _batch(self, tokens: int) -> Batch:
        def integers(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device="meta")

        bounds, one = integers(2), integers(1)
        entries, starts, lens = {
            "block_table": (integers(1, 1), None, one),
            "page_list": (one, bounds, one),
            "token_table": (integers(1, 1), one, one),
            "varlen": (None, bounds, None),
        }[self.table]
        data = (
            None if self.rule == "none" else integers(tokens, 2) if self.rule == "key_ranges" else one.bool()
        )
        table = Table(self.table, bounds, entries, starts, lens, None, self.run, 1024, self.rule, data)
        return Batch(table)


def _empty(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, flag: str, alignment: int | None
) -> torch.Tensor:
    """A dense tensor that starts `alignment` bytes into its memory."""
    skipped, stray = divmod(alignment or 0, dtype.itemsize)
    if stray:
        raise refusal(flag, "less than an element", "a whole number of elements")
    return torch.empty(skipped + math.prod(shape), dtype=dtype, device=device)[skipped:].view(shape)
