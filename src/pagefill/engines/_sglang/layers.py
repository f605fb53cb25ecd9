"""One attention layer of SGLang, with all that is the same at every step."""

import dataclasses
from typing import Any

import torch

import pagefill
from pagefill.engines._sglang.steps import Kind, Step, multiples


@dataclasses.dataclass(slots=True)
class Layer:
    kind: Kind
    q_shape: tuple[int, int, int]
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    options: dict[str, Any]
    """Keywords of `attention`, but for the scales and sinks."""
    k_scale: float | None = None
    v_scale: float | None = None
    q_scale: float | None = None
    """If given, queries are rounded to the cache's FP8."""

    def write(self, step: Step, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        if self.kind.window_pool:
            translated = step.tables(self.kind, len(k)).slots
            assert translated is not None
            slots = translated
        pagefill.write_kv(k, v, self.k_cache, self.v_cache, slots, k_scale=self.k_scale, v_scale=self.v_scale)

    def attend(
        self, step: Step, q: torch.Tensor, sinks: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        """`q` and `out` may have their heads flattened, as the result has."""
        q = q.reshape(self.q_shape)
        batch, _, branches = step.tables(self.kind, len(q))
        if out is not None:
            out = out.view(*q.shape[:2], -1)
        if self.q_scale is not None:
            out = q.new_empty(*q.shape[:2], self._value_size()) if out is None else out
            q = self._rounded(q)
        if branches is None:
            out = self._attention(q, batch, sink_logits=sinks, out=out, **self.options)
        else:
            whole = self.options | {"causal": False, "window": None, "return_lse": True}
            prefix = self._attention(q, batch, sink_logits=sinks, out=out, **whole)
            own = self._attention(
                q, branches, out=torch.empty_like(prefix[0]), return_lse=True, **self.options
            )
            out, _ = pagefill.merge(*zip(prefix, own, strict=True), out=prefix[0])
        assert out is not None
        return out.flatten(1)

    def _attention(self, q: torch.Tensor, batch: pagefill.Batch, **options: Any) -> Any:
        return pagefill.attention(
            q, self.k_cache, self.v_cache, batch,
            q_scale=self.q_scale, k_scale=self.k_scale, v_scale=self.v_scale, **options,
        )  # fmt: skip

    def _rounded(self, q: torch.Tensor) -> torch.Tensor:
        """Scaled, saturated and converted in one launch."""
        rounded = q.new_empty(q.shape, dtype=self.k_cache.dtype)
        pagefill.write_kv(q, None, rounded, None, multiples(len(q), 1, q.device), k_scale=self.q_scale)
        return rounded

    def _value_size(self) -> int:
        return self.v_cache.shape[3 if self.v_cache.dim() == 5 else -1]
