"""Builds any model type of transformers tiny, from its config class, with random weights."""

import dataclasses
import importlib
import inspect
import re

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import configuration_auto, modeling_auto

from tiny_settings import OWN

MODEL_TYPES = list(configuration_auto.CONFIG_MAPPING_NAMES)
VOCABULARY, WINDOW, WIDTH, HEADS = 128, 5, 64, 4
MAX_PARAMETERS = 20_000_000

# The first pattern that matches a whole name gives the most that its integer may be.
_SIZES = {
    r".*(token_id|token_index|_token|patch_id|pad_index|eos_index|bos_index)": None,
    r"(|.*_)vocab_size(|_.*)": VOCABULARY,
    r"sliding_window|sliding_window_size|attention_window_size|attention_chunk_size": WINDOW,
    r"local_attention|attention_window|index_topk|indexer_budget": 8,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r".*(head_dim|d_kv|kv_channels|dim_head|d_head|head_size|headdim|_rank|state_size|d_state)": WIDTH
    // HEADS,
    r".*(key_value_heads|kv_heads|query_groups|key_heads|attention_groups)": HEADS // 2,
    r".*heads?": HEADS,
    r".*(experts_per_tok|experts_per_token|moe_topk|moe_k|top_k_experts|shared_experts)": 2,
    r".*experts?(_num)?": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|d_model|n_embd).*|dim": WIDTH,
    r".*(intermediate|ffn|feedforward|feed_forward|mlp)_(size|dim).*": WIDTH,
    r"d_ff|dff|d_inner|n_inner|.*_expert_dim": WIDTH,
    r"projection_dim|output_dim|projection_size|.*codebook_size|.*chunk_size": WIDTH,
    r".*max_position_embeddings|n_positions|max_seq_len": 512,
    r"max_source_positions|base_channels": 32,
    r"upsample_groups|hidden_size_global": WIDTH,
    r"num_filters": 2,
}
# Defaults that real checkpoints always replace, and without which some models cannot be built.
_NEEDED = {"head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS // 2, "vocab_size": VOCABULARY}
_NEEDED |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2}
_NEEDED |= {"n_shared_experts": 1, "moe_intermediate_size": WIDTH, "prediction_length": 8}
# For models in stages, the most that each stage's may be.
_STAGES = {"depths": 2, "num_heads": 2, "hidden_sizes": 32}
_DEPTH = r"(|.*_)(layers|n_layer|depth)"
_NOT_DEPTH = r".*(shared|window|dense|nextn|mtp).*"
_HEADED = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")


def shrunk(config, recipe):
    """The keywords for a tiny `config`. A recipe's words say what is done besides shrinking sizes."""
    names = [field.name for field in dataclasses.fields(config)]
    values = {name: value for name, value in config.to_dict().items() if name in names}
    keywords = {}
    for name, value in values.items():
        if isinstance(part := config.__dict__.get(name), transformers.PreTrainedConfig):
            inherited = _chosen(part) if "deep" in recipe else {}
            keywords[name] = inherited | shrunk(part, recipe) | {"model_type": part.model_type}
        elif value is None and name in _NEEDED and "fill" in recipe:
            keywords[name] = _NEEDED[name]
        elif name in _STAGES and isinstance(value, list | tuple) and "deep" not in recipe:
            keywords[name] = [min(size, _STAGES[name]) for size in value]
        elif type(value) is int and _is_derived(config, name) and "derive" in recipe:
            continue
        elif type(value) is int and "wide" not in recipe:
            for pattern, most in _SIZES.items():
                if re.fullmatch(pattern, name):
                    # Special tokens stay apart from each other, and from the inputs.
                    token = value if value < 3 else VOCABULARY - 1 - names.index(name) % 40
                    keywords[name] = token if most is None else min(value, most)
                    break
    if type(values.get("image_size")) is type(values.get("patch_size")) is int and "fill" not in recipe:
        keywords["image_size"] = min(values["image_size"], max(4 * values["patch_size"], 64))
    if "multihead" in recipe or values.get("kv_lora_rank"):
        keywords |= {name: HEADS for name in keywords if name.endswith("key_value_heads")}
    if values.get("kv_lora_rank") and "head_dim" in keywords:
        keywords["head_dim"] = min(values["head_dim"], 8)
    if "window" in recipe and "sliding_window" in values:
        keywords |= {"sliding_window": WINDOW} | dict.fromkeys({"use_sliding_window"} & set(values), True)
    if "deep" not in recipe:
        keywords |= _shallow(config, values)
    if isinstance(rope := values.get("rope_parameters"), dict) and "sections" in recipe:
        keywords["rope_parameters"] = rope | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return keywords | OWN.get(config.model_type, {})


def _chosen(part):
    """What a config sets for its `part`, beyond that part's own defaults."""
    plain, names = type(part)().to_dict(), {field.name for field in dataclasses.fields(part)}
    chosen = {name: value for name, value in part.to_dict().items() if value != plain.get(name)}
    return {name: value for name, value in chosen.items() if name in names or name == "out_indices"}


def _is_derived(config, name):
    return type(config).__dataclass_fields__[name].default is None


def _shallow(config, values):
    """The first two layers and the last, and one of every other kind."""
    depths = {
        name: value
        for name, value in values.items()
        if type(value) is int and re.fullmatch(_DEPTH, name) and not re.fullmatch(_NOT_DEPTH, name)
    }
    keywords = {name: min(value, 2) for name, value in depths.items()}
    depth = depths.get("num_hidden_layers", max(depths.values(), default=0))
    lists = {name: value for name, value in values.items() if type(value) is list and 4 < len(value) == depth}
    if lists:
        kinds = list(zip(*lists.values(), strict=True))
        kept = sorted({0, *sorted(map(kinds.index, kinds))[:depth], depth - 1})[-6:]
        keywords |= {name: [value[layer] for layer in kept] for name, value in lists.items()}
        keywords |= {name: len(kept) for name, value in depths.items() if value == depth}
    return keywords


def model_class(model_type):
    """The one that generates text if there is one, and else the plainest."""
    for task in (*(f"FOR_{task}_" for task in _HEADED), ""):
        name = getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").get(model_type)
        encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        seq2seq = model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        if name and not (task == "FOR_CAUSAL_LM_" and (encoder or seq2seq or model_type == "whisper")):
            found = getattr(transformers, name if isinstance(name, str) else name[0], None)
            if found and found.config_class is transformers.CONFIG_MAPPING[model_type]:
                return found
    config = transformers.CONFIG_MAPPING[model_type]
    code = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    classes = [
        each
        for each in vars(code).values()
        if inspect.isclass(each) and issubclass(each, transformers.PreTrainedModel)
        if each.forward is not torch.nn.Module.forward
    ]
    takes = [each for each in classes if config.__name__ in str(inspect.signature(each.__init__))]
    return (takes or [each for each in classes if each.config_class is config])[0]


def build(model_type, recipe, attention):
    """The same weights for any `attention`, large enough that attention shows in the output."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind(), recipe))
    total = 0

    def count(module, name, parameter):  # before its memory is touched
        nonlocal total
        total += 0 if parameter is None else parameter.numel()
        if total > MAX_PARAMETERS:
            raise MemoryError(f"not tiny: {type(module).__name__}.{name} is {list(parameter.shape)}")

    torch.manual_seed(0)
    with register_module_parameter_registration_hook(count):
        model = model_class(model_type)._from_config(
            config, attn_implementation=attention, dtype=torch.float32
        )
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            inputs = max(parameter.shape[-1], parameter[0].numel() ** 0.5) if parameter.dim() > 1 else 25
            parameter.data.add_(torch.randn_like(parameter), alpha=max(inputs, 25) ** -0.5)
    return model.eval()
