"""A model's kinds of attention layer, from its Hugging Face config."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pagefill.cli.config_file import KV_HEADS, Q_HEADS, WIDTH, Config, load, require_object, text_model
from pagefill.errors import PagefillError, refusal, require_flag, require_integer, require_number, shown

T = TypeVar("T")

HELP = "a model's id on the Hugging Face Hub, its folder, or its config.json"

_HEAD_SIZE = ("head_dim", "attention_head_dim", "kv_channels")
_KINDS: dict[str, dict[str, Any]] = {
    "full": {},
    "sliding": {"window": True},
    "chunked": {"rule": "key_ranges"},
}
_NO_KV_CACHE = ("linear_attention", "mamba", "conv", "moe", "mlp")
# Only these models' code says that they have sink logits.
_SINKS = (
    "deepseek_v4", "flint", "gpt_oss", "granite_swa", "granitemoe_swa", "hy_v4", "hy_v4_vl_text",
    "openai_privacy_filter",
)  # fmt: skip


class Attention(NamedTuple):
    """A kind of layer, with its options' values."""

    q_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: str
    """float16 if the config says so, and otherwise bfloat16."""
    causal: bool
    window: tuple[int, int] | None
    """As `attention` takes it."""
    chunk: int | None
    """A query sees only the keys in its own chunk of this many positions."""
    softcap: float | None
    alibi: bool
    sink_logits: bool
    latent: bool
    """Whether V is the first `value_size` channels of K."""


def read_layers(model: str | Path) -> list[dict[str, Any]]:
    """For each kind, the fields of `pagefill warm` that the config settles. `HELP` says what `model` is."""
    return _read(model, _fields)


def read_attention(model: str | Path) -> list[Attention]:
    """The same kinds, for a command that runs them."""
    return _read(model, _attention)


def _read(model: str | Path, describe: Callable[[str, Config], list[T]]) -> list[T]:
    file, whole = load(model)
    try:
        layers = [layer for kind, config in _kinds(text_model(whole)) for layer in describe(kind, config)]
    except PagefillError as error:
        raise PagefillError(
            f"--config is {file}, in which {error}. Mend it, or describe the layers with flags alone"
        ) from None
    return [layer for n, layer in enumerate(layers) if layer not in layers[:n]]


def _kinds(config: Config) -> list[tuple[str, Config]]:
    """Each attention layer's kind, and the config as that layer sees it."""
    types = config.get("layer_types") or _implied_types(config)
    if not isinstance(types, list):
        raise refusal("layer_types", shown(types), "a list")
    own = require_object("per_layer_config", config.get("per_layer_config") or {})
    own = {key.lstrip("0") or "0": require_object("per_layer_config", value) for key, value in own.items()}
    kinds = []
    for number, name in enumerate(types):
        if name not in _NO_KV_CACHE:
            kind = next((kind for kind in _KINDS if kind in str(name).split("_")), "full")
            kinds.append((kind, config | _own_to_kind(kind, config) | own.get(str(number), {})))
    if not kinds:
        raise refusal("layer_types", shown(types), "some layers with attention")
    return sorted(kinds, key=lambda kind: list(_KINDS).index(kind[0]))


def _implied_types(config: Config) -> list[str]:
    """Older configs do not say which layers are local, so the full kind is always among them."""
    slides = config.get("sliding_window") and _flag(config, "use_sliding_window", True)
    return ["full", *["sliding"] * bool(slides), *["chunked"] * bool(config.get("attention_chunk_size"))]


def _own_to_kind(kind: str, config: Config) -> Config:
    """Some models give their windowed layers other heads, or sinks."""
    if kind != "sliding":
        return {"has_sinks": _flag(config, "add_full_attention_sink_bias", False)}
    mimo = config.get("model_type") == "mimo_v2_flash"
    own: Config = {"has_sinks": _flag(config, "add_swa_attention_sink_bias", mimo)}
    if mimo:
        own["num_key_value_heads"] = 2 * _size(config, *KV_HEADS, *Q_HEADS)
    return own | {key.removeprefix("swa_"): value for key, value in config.items() if key.startswith("swa_")}


def _fields(kind: str, config: Config) -> list[dict[str, Any]]:
    heads = _size(config, *Q_HEADS)
    common: dict[str, Any] = {
        "q_heads": heads,
        "softcap": _softcap(config) is not None,
        "alibi": _flag(config, "alibi", config.get("model_type") == "bloom"),
        "sink_logits": config["has_sinks"] or config.get("model_type") in _SINKS,
        **_KINDS[kind],
    }
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all"):
        common["not_causal"] = True
    if (dtype := config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16"):
        common["dtype"] = dtype
    if config.get("v_head_dim"):
        common["value_size"] = _size(config, "v_head_dim")
    if config.get("kv_lora_rank"):  # engines attend over the latent cache, or over keys made from it
        rank, rope = _size(config, "kv_lora_rank"), _size(config, "qk_rope_head_dim", least=0)
        return [
            common | {"kv_heads": heads, "head_size": _size(config, "qk_nope_head_dim") + rope},
            common | {"kv_heads": 1, "head_size": rank + rope, "value_size": rank},
        ]
    # Falcon's later models leave `multi_query` on, and go by their count of KV heads.
    shared = _flag(config, "multi_query", False) and not _flag(config, "new_decoder_architecture", False)
    kv_heads = 1 if shared else _size(config, *KV_HEADS, *Q_HEADS)
    named = [name for name in _HEAD_SIZE if config.get(name)]
    size = _size(config, *named) if named else _size(config, *WIDTH) // heads
    return [common | {"kv_heads": kv_heads, "head_size": require_integer("the head size", size, 1)}]


def _attention(kind: str, config: Config) -> list[Attention]:
    return [
        Attention(
            q_heads=fields["q_heads"],
            kv_heads=fields["kv_heads"],
            head_size=fields["head_size"],
            value_size=fields.get("value_size", fields["head_size"]),
            dtype=fields.get("dtype", "bfloat16"),
            causal="not_causal" not in fields,
            window=_window(config, "not_causal" not in fields) if kind == "sliding" else None,
            chunk=_size(config, "attention_chunk_size") if kind == "chunked" else None,
            softcap=_softcap(config),
            alibi=fields["alibi"],
            sink_logits=fields["sink_logits"],
            latent=number == 1,
        )
        for number, fields in enumerate(_fields(kind, config))
    ]


def _window(config: Config, causal: bool) -> tuple[int, int]:
    """A decoder's size counts the query. An encoder's is the reach to one side, but Gemma's to both."""
    size = _size(config, "sliding_window")
    if causal:
        return size - 1, 0
    reach = size // 2 if config.get("use_bidirectional_attention") else size
    return reach, reach


def _softcap(config: Config) -> float | None:
    return require_number("attn_logit_softcapping", config.get("attn_logit_softcapping") or 0) or None


def _size(config: Config, *names: str, least: int = 1) -> int:
    for name in names:
        if (value := config.get(name)) is not None:
            return require_integer(name, int(value) if _is_whole(value) else value, least)
    raise PagefillError(f"{names[0]} is missing")


def _is_whole(value: object) -> bool:
    """Other tools may write 8 as 8.0 or "8"."""
    return value.is_integer() if isinstance(value, float) else isinstance(value, str) and value.isdecimal()


def _flag(config: Config, name: str, default: bool) -> bool:
    return default if config.get(name) is None else require_flag(name, config[name])
