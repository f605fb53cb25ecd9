"""Reads a model's kinds of attention layer from its Hugging Face `config.json`."""

import json
from pathlib import Path
from typing import Any

from pagefill.errors import PagefillError, refusal, require_flag, require_integer, require_number, shown

Config = dict[str, Any]

# What models call each size. The first that is set counts.
_Q_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
_WIDTH = ("hidden_size", "n_embd", "d_model")
_TEXT_MODEL = ("text_config", "llm_config", "language_config", "thinker_config")

_KINDS: dict[str, dict[str, Any]] = {
    "full_attention": {},
    "sliding_attention": {"window": True},
    "chunked_attention": {"rule": "key_ranges"},
}
_NO_KV_CACHE = ("linear_attention", "mamba", "conv")


def read_layers(path: Path) -> list[dict[str, Any]]:
    """For each kind, the fields of a `Layer` that the config settles. `path` is the file or its folder."""
    file = path / "config.json" if path.is_dir() else path
    try:
        whole = json.loads(
            file.read_bytes()
        )  # from bytes, it tells UTF-8, with or without a BOM, from UTF-16
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else f"not JSON: {error}"
        raise refusal("--config", f"{file} ({why})", "a Hugging Face config.json, or its folder") from None
    try:
        layers = [layer for kind, config in _kinds(_text_model(whole)) for layer in _layers(kind, config)]
    except PagefillError as error:
        raise PagefillError(
            f"--config is {file}, in which {error}. Mend it, or describe the layers with flags alone"
        ) from None
    return [layer for n, layer in enumerate(layers) if layer not in layers[:n]]


def _text_model(whole: object) -> Config:
    """The language model's settings, out of a config that may have other parts."""
    config = _object("the top level", whole)
    while name := next((name for name in _TEXT_MODEL if config.get(name)), None):
        inner = _with_defaults(_object(name, config.pop(name)))
        config |= {key: value for key, value in inner.items() if value is not None}
    return config | _object("attn_config", config.get("attn_config") or {})


def _with_defaults(inner: Config) -> Config:
    """transformers may leave a model's defaults out of a nested config, and only it knows them."""
    try:
        from transformers import AutoConfig

        return dict(AutoConfig.for_model(**inner).to_dict()) | inner
    except Exception:  # not installed, or not a model that it knows; it raises errors of its own classes
        return inner


def _kinds(config: Config) -> list[tuple[str, Config]]:
    """Each attention layer's kind, and the config as that layer sees it."""
    types = config.get("layer_types") or _implied_types(config)
    if not isinstance(types, list):
        raise refusal("layer_types", shown(types), "a list")
    own = _object("per_layer_config", config.get("per_layer_config") or {})
    own = {str(key).lstrip("0") or "0": _object("per_layer_config", value) for key, value in own.items()}
    kinds = [
        (kind if kind in list(_KINDS) else "full_attention", config | own.get(str(number), {}))
        for number, kind in enumerate(types)
        if kind not in _NO_KV_CACHE
    ]
    if not kinds:
        raise refusal("layer_types", shown(types), "some layers with attention")
    return sorted(kinds, key=lambda kind: list(_KINDS).index(kind[0]))


def _implied_types(config: Config) -> list[str]:
    """Older configs do not say which layers are local, so the full kind is always among them."""
    slides = config.get("sliding_window") and _flag(config, "use_sliding_window", True)
    chunked = config.get("attention_chunk_size")
    return ["full_attention", *["sliding_attention"] * bool(slides), *["chunked_attention"] * bool(chunked)]


def _layers(kind: str, config: Config) -> list[dict[str, Any]]:
    heads = _size(config, *_Q_HEADS)
    common: dict[str, Any] = {
        "q_heads": heads,
        "softcap": require_number("attn_logit_softcapping", config.get("attn_logit_softcapping") or 0) != 0,
        "alibi": _flag(config, "alibi", config.get("model_type") == "bloom"),
        "sink_logits": config.get("model_type") == "gpt_oss",
        **_KINDS[kind],
    }
    if (dtype := config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16"):
        common["dtype"] = dtype
    if config.get("v_head_dim"):
        common["value_size"] = _size(config, "v_head_dim")
    if config.get("kv_lora_rank"):  # engines attend over the latent cache, or over keys made from it
        rank, rope = _size(config, "kv_lora_rank"), _size(config, "qk_rope_head_dim")
        return [
            common | {"kv_heads": heads, "head_size": _size(config, "qk_nope_head_dim") + rope},
            common | {"kv_heads": 1, "head_size": rank + rope, "value_size": rank},
        ]
    # Falcon's later models leave `multi_query` on, and go by their count of KV heads.
    shared = _flag(config, "multi_query", False) and not _flag(config, "new_decoder_architecture", False)
    kv_heads = 1 if shared else _size(config, *_KV_HEADS, *_Q_HEADS)
    size = _size(config, "head_dim") if config.get("head_dim") else _size(config, *_WIDTH) // heads
    return [common | {"kv_heads": kv_heads, "head_size": require_integer("the head size", size, 1)}]


def _size(config: Config, *names: str) -> int:
    for name in names:
        if (value := config.get(name)) is not None:
            return require_integer(name, int(value) if _is_whole(value) else value, 1)
    raise PagefillError(f"{names[0]} is missing")


def _is_whole(value: object) -> bool:
    """Other tools may write 8 as 8.0 or "8"."""
    return value.is_integer() if isinstance(value, float) else isinstance(value, str) and value.isdecimal()


def _flag(config: Config, name: str, default: bool) -> bool:
    return default if config.get(name) is None else require_flag(name, config[name])


def _object(name: str, value: object) -> Config:
    if not isinstance(value, dict):
        raise refusal(name, shown(value), "a JSON object")
    return dict(value)
