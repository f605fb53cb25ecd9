"""pagefill as an `attn_implementation` of Hugging Face transformers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import pagefill
from pagefill.compat._shared import refuse_given
from pagefill.engines._padded import attend_padded, shared_by_layers
from pagefill.errors import PagefillError, refusal

__all__ = ["continuous_batching", "register"]

# Continuous batching goes by what a name contains. With "flash" it passes lengths and builds no mask, and
# with "paged|" older releases leave the name alone. Loading a model under such a name would look for
# FlashAttention itself, so it is set for the length of a call.
_PACKED = "pagefill_paged|flash"
_NOT_PACKED = "A padded batch came inside continuous_batching(model); expected generate_batch"
# What some models pass to change the scores or to choose keys.
_UNSUPPORTED = ("position_bias", "sinks", "indices", "block_indices", "head_mask", "output_attentions")


def register() -> None:
    """Make `attn_implementation="pagefill"` known to transformers."""
    AttentionInterface.register("pagefill", _padded_attention)
    AttentionMaskInterface.register("pagefill", sdpa_mask)


@contextlib.contextmanager
def continuous_batching(model: Any) -> Iterator[None]:
    """Inside this, `model.generate_batch` and its managers use pagefill."""
    AttentionInterface.register(_PACKED, _packed_attention)
    AttentionMaskInterface.register(_PACKED, _no_mask)
    # Only the decoder runs on the paged cache, so other parts of the model keep their attention.
    before = [
        (config, config._attn_implementation) for config in (model.config, model.config.get_text_config())
    ]
    for config, _ in before:
        config._attn_implementation_internal = _PACKED
    try:
        yield
    finally:
        for config, name in before:
            config._attn_implementation_internal = name


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    refuse_given(**{name: keywords[name] for name in ("dropout", *_UNSUPPORTED) if name in keywords})
    return {
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap"),
        "sink_logits": keywords.get("s_aux"),
    }


def _is_causal(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    given = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _padded_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """A window is part of the mask, which is left out only where plain causality says the same."""
    causal = query.shape[2] > 1 and _is_causal(module, keywords)
    return attend_padded(query, key, value, attention_mask, causal, **_options(keywords)), None


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Over requests that lie end to end in a batch of one, as the paged cache hands them over."""
    refuse_given(attention_mask=attention_mask, block_table=keywords.get("block_table"))
    if not _is_causal(module, keywords):
        raise refusal("is_causal", False, "a causal model, for continuous batching")
    window = keywords.get("sliding_window")
    options = _options(keywords)
    options["window"] = (window - 1, 0) if window else None
    rows = query[0].transpose(0, 1)
    if keywords.get("read_index") is None:  # the cache learns its shapes from one plain prompt
        if len(query) != 1 or key.shape[2] != len(rows) or keywords.get("cu_seq_lens_q") is not None:
            raise PagefillError(_NOT_PACKED)
        prompt = pagefill.Batch.from_varlen([0, len(rows)])
        return pagefill.attention(rows, *_rows(key, value), prompt, **options)[None], None
    cu_q, cu_k = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    if isinstance(cu_k, dict):
        cu_k = cu_k["sliding_attention" if window else "full_attention"]
    if keywords.get("cache") is None:
        key, value = _rows(key, value)
    else:  # older releases leave the cache's update to the attention function
        indices = keywords["read_index"], keywords["write_index"]
        key, value = keywords["cache"].update(key, value, module.layer_idx, *indices)
    batch = shared_by_layers(cu_k, None, lambda: pagefill.Batch.from_varlen(cu_q, cu_k.detach()))
    return pagefill.attention(rows, key, value, batch, **options)[None], None


def _rows(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return key[0].transpose(0, 1), value[0].transpose(0, 1)


def _no_mask(attention_mask: torch.Tensor | None = None, **_: Any) -> None:
    if attention_mask is not None:
        raise PagefillError(_NOT_PACKED)
