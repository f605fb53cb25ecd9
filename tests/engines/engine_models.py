"""The models and prompts that the engines are given, and the tokens that transformers finds for them."""

import functools
import json
import shutil
from pathlib import Path

import safetensors.torch
import torch
import transformers

NEW_TOKENS = 12
TINY = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 256, "initializer_range": 0.2}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
WINDOWED = {"sliding_window": 9, "attn_logit_softcapping": 1.0}  # for Gemma 2
WINDOWED |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}


@functools.cache
def smollm():
    """The real model's folder, and two rounds of prompts. The second shares a prefix with the first."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    story = "The harbour master wrote down every ship that came in, and every ship that went out. " * 4
    first = [
        story + "The harbour master",
        "The capital of France is",
        "one two three one two four one two three one",
    ]
    return folder, [[encode(text) for text in texts] for texts in (first, [story + "In the morning,"])]


def tiny(folder, family="llama", lengths=(75, 5, 40), **changes):
    """The same for a model with random weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Otherwise a tied model would repeat its input, whatever it attends to.
    model.get_input_embeddings().weight.data /= 32
    model.save_pretrained(folder / "model")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in lengths]
    return str(folder / "model"), [prompts, [prompts[0][:-4] + prompts[-1][:9]]]


def greedy(folder, prompts, attention="eager", cache=None, **changes):
    """The tokens that transformers gives, with its own attention."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention, **changes
    )
    found = []
    for prompt in prompts:
        ids, kept = (
            torch.tensor([prompt]),
            cache() if cache else transformers.DynamicCache(config=model.config),
        )
        found.append([])
        for _ in range(NEW_TOKENS):
            with torch.no_grad():
                ids = model(ids, past_key_values=kept, logits_to_keep=1).logits.argmax(-1)
            found[-1].append(int(ids))
    return found


def change_weights(model, change):
    file = Path(model, "model.safetensors")
    weights = safetensors.torch.load(file.read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def marked_at_the_windows_edge(folder):
    """A window of 4096, and a prompt of 5000 in which one token counts for far more than the rest.

    That token leaves the window half way through the answer. Also returns transformers' tokens, which a
    window of one key more or fewer would change.
    """
    sizes = {"sliding_window": 4096, "max_position_embeddings": 8192, "attn_logit_softcapping": None}
    model, [[prompt], _] = tiny(folder, "gemma2", [5000], **WINDOWED | sizes)
    marker = prompt[5000 + NEW_TOKENS // 2 - 4096] = 2

    def mark(weights):
        weights["model.embed_tokens.weight"][:, 0] = 0.01 * (torch.arange(256) == marker)
        weights["model.layers.0.self_attn.q_proj.weight"].zero_()  # so that all keys weigh the same
        weights["model.layers.0.self_attn.v_proj.weight"][:, 0] *= 2**16

    change_weights(model, mark)
    prompts = [prompt[:3000], prompt]
    tokens, *others = (greedy(model, prompts, "sdpa", sliding_window=n) for n in (4096, 4095, 4097))
    assert tokens not in others
    return model, [[prompt] for prompt in prompts], tokens


def with_scales_by_head(folder):
    """A checkpoint that brings its FP8 cache's scales, and a judge that rounds alike."""
    plain, rounds = tiny(folder)
    model, layers = shutil.copytree(plain, folder / "scaled"), range(TINY["num_hidden_layers"])
    scales = torch.tensor([[0.25, 0.3], [0.5, 0.7]])[..., None, None]
    named = {
        f"model.layers.{layer}.self_attn.{name}_scale": scale.clone()
        for layer in layers
        for name, scale in zip("kv", scales, strict=True)
    }
    change_weights(model, lambda weights: weights.update(named))
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "attn_head"}
    method = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "ignore": []}
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = method | {"kv_cache_scheme": scheme}
    (model / "config.json").write_text(json.dumps(config))

    class Fp8Cache(transformers.DynamicCache):
        def update(self, k, v, *arguments, **keywords):
            k, v = ((x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((k, v), scales, strict=True))
            return super().update(k, v, *arguments, **keywords)

    return str(model), rounds, lambda _, prompts: greedy(plain, prompts, cache=Fp8Cache)
