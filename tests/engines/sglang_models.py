"""Tiny models of the families that SGLang treats in a way of their own."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from engine_models import TINY, change_weights, greedy, tiny

ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}


def change_config(model, **changes):
    file = Path(model, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def copied(plain):
    """A copy to change for SGLang, and a judge that reads the original."""
    return str(shutil.copytree(plain, f"{plain}-copy")), lambda _, prompts: greedy(plain, prompts)


def with_sinks(model):
    """Sinks that count, in values that SGLang's bf16 holds exactly."""

    def change(weights):
        for name in weights:
            if "sink" in name:
                weights[name] = torch.tensor([4.0, 6.0, 8.0, 10.0])

    change_weights(model, change)


def gpt_oss(folder):
    model, rounds = tiny(folder, "gpt_oss", **ALTERNATING, num_local_experts=4, num_experts_per_tok=2)
    with_sinks(model)
    return model, rounds


GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA_4 |= {"sliding_window": 9, "global_head_dim": 64, "tie_word_embeddings": True}
GEMMA_4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 256}


def gemma_4(folder):
    """Wider heads in the full layers, and two layers that read the others' caches."""
    return tiny(folder, "gemma4_text", **GEMMA_4)


def llama_4(folder):
    """Three layers in chunks of 16 tokens, and a full one. Its norm of q and K would round to bf16."""
    dense = {"interleave_moe_layer_step": 99, "intermediate_size_mlp": 128, "use_qk_norm": False}
    plain, rounds = tiny(folder, "llama4_text", num_hidden_layers=4, attention_chunk_size=16, **dense)

    def pair_by_halves(weights):
        """SGLang's rotary embedding needs this, and only its loader of the multimodal Llama 4 does it."""
        for name, weight in weights.items():
            if "q_proj" in name or "k_proj" in name:
                weights[name] = (
                    weight.unflatten(0, (-1, TINY["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
                )

    model, judge = copied(plain)
    change_weights(model, pair_by_halves)
    return model, rounds, judge


def exaone_4(folder):
    """SGLang takes these two constants from no config of today's form."""
    constants = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rms_norm_eps": 1e-6}
    return tiny(folder, "exaone4", **ALTERNATING, sliding_window_pattern="LG", **constants)


def mimo_v2(folder):
    """Values narrower than keys, and windows with sinks and twice the KV heads."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    ropes = dict.fromkeys(ALTERNATING["layer_types"], rope)
    sizes = {"head_dim": 48, "v_head_dim": 32, "mlp_layer_types": ["dense"] * 2}
    model, rounds = tiny(folder, "mimo_v2_flash", **ALTERNATING, **sizes, rope_parameters=ropes)
    with_sinks(model)
    model, judge = copied(model)
    # SGLang reads the names in Xiaomi's own config.
    windowed = {"head_dim": 48, "v_head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    names = {f"swa_{name}": value for name, value in windowed.items()}
    names |= {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [0, 0], "add_swa_attention_sink_bias": True}
    names |= {"sliding_window_size": 9, "attention_chunk_size": 9, "layernorm_epsilon": 1e-5}
    change_config(model, **names, partial_rotary_factor=0.5, rope_parameters=rope)
    return model, rounds, judge


def encoder(folder, family):
    """A model's folder, two rounds of prompts, and transformers' embedding of each prompt."""
    torch.manual_seed(0)
    windowed = ALTERNATING | {
        "sliding_window": 16,
        "use_bidirectional_attention": True,
        "query_pre_attn_scalar": 32,
    }
    config = transformers.AutoConfig.for_model(
        family,
        **TINY
        | (
            {"num_key_value_heads": 4, "position_embedding_type": "absolute"}
            if family == "bert"
            else windowed
        ),
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder / "model")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (75, 5, 40)]
    prompts.append(prompts[0][:-4] + prompts[-1][:9])  # whose shared prefix must not be reused
    with torch.no_grad():
        states = [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts]
    pooled = torch.stack([state[0] if family == "bert" else state.mean(0) for state in states])
    return str(folder / "model"), [prompts[:3], prompts[3:]], pooled
