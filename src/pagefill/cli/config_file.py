"""Finds a model's Hugging Face `config.json`, and in it the settings of its language model."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from pagefill.errors import refusal, shown

Config = dict[str, Any]

# What models call each size. The first that is set counts.
Q_HEADS = ("num_attention_heads", "n_head", "n_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
WIDTH = ("hidden_size", "n_embd", "d_model")

_TEXT_MODEL = ("text_config", "llm_config", "language_config", "thinker_config")
_COMPUTED = ("head_dim", "layer_types", "sliding_window")  # properties of some config classes
_ACCEPTED = "a Hugging Face config.json, its folder, or a model's id on the Hub"


def load(model: str | Path) -> tuple[Path, object]:
    """The file and what it holds. A name is looked for on the Hub only if nothing here has it."""
    file = Path(model, "config.json") if os.path.isdir(model) else Path(model)
    if not os.path.lexists(model) and file.suffix != ".json":
        file = _download(str(model))
    try:
        return file, json.loads(file.read_bytes())  # from bytes, it tells UTF-8 from UTF-16
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else f"not JSON: {error}"
        raise refusal("--config", f"{file} ({why})", _ACCEPTED) from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the client and its transport have errors of their own classes
        why = " ".join(str(error).split())
        raise refusal("--config", f"{name} (no such file or folder; as a Hub id: {why})", _ACCEPTED) from None


def text_model(whole: object) -> Config:
    """The language model's settings, out of a config that may have other parts."""
    config: Config = {}
    part = require_object("the top level", whole)
    while True:
        known = _as_transformers_reads(part)
        # transformers makes up a default language model if the file has its own in another place.
        name = _text_part(part) or (None if _is_set(part, Q_HEADS) else _text_part(known))
        for names in (Q_HEADS, KV_HEADS, WIDTH):  # nor may a default hide the file's size by another name
            if _is_set(part, names):
                known = {key: value for key, value in known.items() if key not in names}
        for settings in (part, known):
            config |= {key: value for key, value in settings.items() if value is not None}
        if name is None:
            return config | require_object("attn_config", config.get("attn_config") or {})
        part = require_object(name, config[name])


def _as_transformers_reads(part: Config) -> Config:
    """With the defaults, aliases and derived values of transformers' own class. No remote code is run."""
    try:
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as encoders

        config = AutoConfig.for_model(**copy.deepcopy(part))
        known: Config = config.to_dict()
        known |= {alias: known[name] for alias, name in config.attribute_map.items() if name in known}
        for name in _COMPUTED:
            if isinstance(getattr(type(config), name, None), property):
                known[name] = getattr(config, name)
    except Exception:  # not installed, or not a config that it takes; it raises errors of its own classes
        return {}
    if config.model_type in encoders and not (known.get("is_decoder") or known.get("is_encoder_decoder")):
        known["is_causal"] = False
    return known


def _text_part(config: Config) -> str | None:
    return next((name for name in _TEXT_MODEL if config.get(name)), None)


def _is_set(config: Config, names: tuple[str, ...]) -> bool:
    return any(config.get(name) is not None for name in names)


def require_object(name: str, value: object) -> Config:
    if not isinstance(value, dict):
        raise refusal(name, shown(value), "a JSON object")
    return dict(value)
