"""One attention layer of SGLang, with all that is the same at every step."""

import dataclasses
from typing import Any

import torch

import pagefill
from pagefill import env
from pagefill.engines._sglang.steps import Kind, Step, multiples

CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
"""Values of SGLang's --kv-cache-dtype."""

Parts = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
"""An MLA model may keep the rotary channels apart."""


@dataclasses.dataclass(slots=True)
class Layer:
    kind: Kind
    q_shape: tuple[int, int, int]
    dtype: torch.dtype
    """The model's."""
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    options: dict[str, Any]
    """Keywords of `attention`, but for the sinks. With a `q_scale`, queries are rounded to FP8."""
    sinks: torch.Tensor | None = None
    """Those that the model is expected to pass."""

    @property
    def value_size(self) -> int:
        return self.v_cache.shape[3 if self.v_cache.dim() == 5 else -1]

    def write(self, step: Step, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        if self.kind.window_pool:
            translated = step.tables(self.kind, k.shape[0]).slots
            assert translated is not None
            slots = translated
        k_scale, v_scale = self.options.get("k_scale"), self.options.get("v_scale")
        pagefill.write_kv(k, v, self.k_cache, self.v_cache, slots, k_scale=k_scale, v_scale=v_scale)

    def attend(
        self, step: Step, q: Parts, sinks: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        """`q` and `out` may have their heads flattened, as the result has."""
        q, out = self.queries(q, out)
        k, v, options = self.k_cache, self.v_cache, self.options
        batch, _, branches = step.tables(self.kind, (q[0] if isinstance(q, tuple) else q).shape[0])
        if branches is None:
            out = pagefill.attention(q, k, v, batch, sink_logits=sinks, out=out, **options)
        else:
            whole: dict[str, Any] = options | {"causal": False, "window": None}
            prefix = pagefill.attention(q, k, v, batch, sink_logits=sinks, out=out, return_lse=True, **whole)
            spare = torch.empty_like(prefix[0])
            own = pagefill.attention(q, k, v, branches, out=spare, return_lse=True, **options)
            out, _ = pagefill.merge(*zip(prefix, own, strict=True), out=prefix[0])
        assert out is not None
        return out.flatten(1)

    def queries(self, q: Parts, out: torch.Tensor | None) -> tuple[Parts, torch.Tensor | None]:
        """`q` and `out` as `attention` takes them."""
        q = q if isinstance(q, tuple) else q.reshape(self.q_shape)
        if out is not None:
            out = out.view(-1, self.q_shape[1], self.value_size)
        if "q_scale" not in self.options:
            return q, out
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return self._rounded(q), q.new_empty(*q.shape[:2], self.value_size) if out is None else out

    def _rounded(self, q: torch.Tensor) -> torch.Tensor:
        """Scaled, saturated and converted in one launch. `write_kv` checks each size of cache anew."""
        tokens, heads, size = q.shape
        rounded = q.new_empty(1 << (tokens - 1).bit_length(), heads, size, dtype=self.k_cache.dtype)
        slots = multiples(tokens, 1, q.device)
        pagefill.write_kv(q, None, rounded, None, slots, k_scale=self.options["q_scale"])
        return rounded[:tokens]


def scales(cache: torch.dtype, q: float | None, k: Any, v: Any) -> dict[str, float]:
    """The options that a cache of this type has, from those that came with the checkpoint."""
    if cache.itemsize > 1 or cache == torch.uint8:
        return {}
    found = {"k_scale": 1.0 if k is None else float(k), "v_scale": 1.0 if v is None else float(v)}
    if env.fp8_queries() and cache in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        found["q_scale"] = q or 1.0
    return found
