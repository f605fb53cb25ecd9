"""pagefill as an `attn_implementation` of Hugging Face transformers."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

import pagefill
from pagefill.compat._shared import refuse_given
from pagefill.engines._lazy_mask import lazy_mask
from pagefill.engines._padded import WAY_ROUND, attend_padded, only_selected, shared_by_layers
from pagefill.errors import PagefillError, refusal, shown

__all__ = ["continuous_batching", "register"]

# Continuous batching goes by what a name contains. With "flash" it passes lengths and builds no mask, and
# with "paged|" older releases leave the name alone. Loading a model under such a name would look for
# FlashAttention itself, so it is set for the length of a call.
_PACKED = "pagefill_paged|flash"
_NOT_PACKED = "A padded batch came inside continuous_batching(model); expected generate_batch"
_USE_GENERATE = "use generate, outside continuous_batching"
# What some models pass to change the scores or to choose keys.
_UNSUPPORTED = ("position_bias", "sinks", "block_indices")

_check_name = PreTrainedModel.get_correct_attn_implementation
# These hold names of Python modules.
_warned: set[str] = set()
_eager_only: set[str] = set()


def register() -> None:
    """Make `attn_implementation="pagefill"` known to transformers."""
    AttentionInterface.register("pagefill", _padded_attention)
    AttentionMaskInterface.register("pagefill", lazy_mask)
    PreTrainedModel.get_correct_attn_implementation = _on_loading


def _on_loading(model: Any, requested_attention: str | None, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for the method by which a model checks the name, since transformers has no hook for that."""
    if requested_attention == "pagefill":
        code = type(model).__module__
        for name, classes in getattr(sys.modules.get(code), "__dict__", {}).items():
            if name.endswith("_ATTENTION_CLASSES") and "eager" in classes:  # older code's table, by name
                classes.setdefault("pagefill", classes["eager"])
        if _is_shipped(model) and not (model._supports_sdpa or model._supports_flash_attn):
            _eager_only.add(code)
        is_whole = model.config.get_text_config() is model.config  # or its parts are checked as they are made
        if _has_own_attention(model) and is_whole and code not in _warned:
            _warned.add(code)
            logging.getLogger("pagefill").warning(f"{_own_attention(model)}, so it runs as with eager")
    return _check_name(model, requested_attention, *arguments, **keywords)


def _is_shipped(module: Any) -> bool:
    """Whether its code is transformers' own."""
    return type(module).__module__.startswith("transformers.")


def _has_own_attention(model: Any) -> bool:
    """Whether transformers' code for the model has attention layers, and none that calls a plugin."""
    return _is_shipped(model) and not model._can_set_attn_implementation()


def _own_attention(model: Any) -> str:
    return f"{type(model).__name__} has an attention of its own, which never calls pagefill"


@contextlib.contextmanager
def continuous_batching(model: Any) -> Iterator[None]:
    """Inside this, `model.generate_batch` and its managers use pagefill."""
    if all(_has_own_attention(part) for part in model.modules() if isinstance(part, PreTrainedModel)):
        raise PagefillError(f"{_own_attention(model)}; {_USE_GENERATE}")
    sees_images_whole = getattr(model.config.get_text_config(), "use_bidirectional_attention", "") == "vision"
    if sees_images_whole and model.config.model_type == "gemma4_unified":
        raise PagefillError(f"{type(model).__name__} needs a mask even for text alone; {_USE_GENERATE}")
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
    refuse_given(**{name: keywords.get(name) for name in ("dropout", "head_mask", "output_attentions")})
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise refusal(name, shown(keywords[name]), f"None; {WAY_ROUND}")
    return {
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap"),
        "sink_logits": keywords.get("s_aux"),
    }


def _is_causal(module: torch.nn.Module, keywords: dict[str, Any], default: bool) -> bool:
    given = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", default) if given is None else given)


def _padded_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """A mask says all that a query sees. Without one, `is_causal` does, as under sdpa.

    Eager attention never reads that, so a layer of transformers' that sees all keys may lack it, or may
    have it wrong if its model runs with nothing else.
    """
    said = type(module).__module__ not in _eager_only and _is_causal(
        module, keywords, not _is_shipped(module)
    )
    causal = said and query.shape[2] > 1
    if keywords.get("indices") is not None:
        attention_mask = only_selected(attention_mask, keywords["indices"], key.shape[2])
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
    refuse_given(
        attention_mask=attention_mask, **{name: keywords.get(name) for name in ("block_table", "indices")}
    )
    if not _is_causal(module, keywords, True):
        raise refusal("is_causal", False, "a causal model, for continuous batching")
    window = keywords.get("sliding_window") or _cached_window(module)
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


def _cached_window(module: Any) -> int | None:
    """The window that the paged cache gives a layer. Some models say theirs only through the mask."""
    config = getattr(module, "config", None)
    types = getattr(config, "layer_types", None)
    slides = types is None or types[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _rows(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return key[0].transpose(0, 1), value[0].transpose(0, 1)


def _no_mask(attention_mask: torch.Tensor | None = None, **_: Any) -> None:
    if attention_mask is not None:
        raise PagefillError(_NOT_PACKED)
