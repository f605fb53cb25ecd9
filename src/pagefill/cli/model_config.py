"""Reads a model's kinds of attention layer from its Hugging Face `config.json`."""

import json
from pathlib import Path
from typing import Any

from pagefill.errors import refusal


def read_layers(path: Path) -> list[dict[str, Any]]:
    """For each kind, the fields of a `Layer` that the config settles. `path` is the file or its folder."""
    try:
        whole = json.loads((path / "config.json" if path.is_dir() else path).read_text("utf-8"))
        return _layers(whole | (whole.get("text_config") or {}))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        found = f"{path}, which cannot be used ({type(error).__name__}: {error})"
        raise refusal("--config", found, "a Hugging Face config.json, or its folder") from None


def _layers(config: dict[str, Any]) -> list[dict[str, Any]]:
    heads = int(config["num_attention_heads"])
    common: dict[str, Any] = {
        "q_heads": heads,
        "kv_heads": 1 if config.get("multi_query") else int(config.get("num_key_value_heads") or heads),
        "head_size": int(config.get("head_dim") or config["hidden_size"] // heads),
        "softcap": bool(config.get("attn_logit_softcapping")),
        "alibi": bool(config.get("alibi")),
        "sink_logits": config.get("model_type") == "gpt_oss",
    }
    if (dtype := config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16"):
        common["dtype"] = dtype
    if rank := config.get("kv_lora_rank"):  # engines attend over the latent cache, or over keys made from it
        rope = config["qk_rope_head_dim"]
        expanded = {"head_size": config["qk_nope_head_dim"] + rope, "value_size": config["v_head_dim"]}
        return [
            common | expanded | {"kv_heads": heads},
            common | {"kv_heads": 1, "head_size": rank + rope, "value_size": rank},
        ]
    kinds: dict[str, dict[str, Any]] = {
        "full_attention": {},
        "sliding_attention": {"window": True},
        "chunked_attention": {"rule": "key_ranges"},
    }
    used = config.get("layer_types") or _implied_types(config)
    return [common | fields for name, fields in kinds.items() if name in used] or [common]


def _implied_types(config: dict[str, Any]) -> list[str]:
    """Older configs do not say which layers are local, so the full kind is always among them."""
    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    chunked = config.get("attention_chunk_size")
    return ["full_attention", *["sliding_attention"] * bool(slides), *["chunked_attention"] * bool(chunked)]
