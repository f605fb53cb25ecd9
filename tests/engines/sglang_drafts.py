"""Draft models that compute what their target does, so that a fault in their attention loses drafts."""

import shutil

import torch
import transformers

from engine_models import NEW_TOKENS, TINY, change_weights, tiny
from sglang_models import GEMMA_4, change_config, gemma_4

STEPS = 3
CHAIN = {"speculative_num_steps": STEPS, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
TREE = CHAIN | {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 11}  # every candidate
EMBEDDING = "model.embed_tokens.weight"
IDENTITY, ZERO = torch.eye(TINY["hidden_size"]), torch.zeros(TINY["hidden_size"], TINY["hidden_size"])


def _with_unit_embeddings(folder, family, **changes):
    """Drafts add or leave out a norm of the embeddings, which then changes nothing."""
    model, rounds = tiny(folder, family, **changes)
    change_weights(model, lambda weights: weights[EMBEDDING].sign_())
    return model, rounds


def eagle(folder):
    """The target's own layers, fed with the token alone."""
    model, rounds = _with_unit_embeddings(folder, "llama")
    draft = shutil.copytree(model, folder / "draft")

    def convert(weights):
        kept = [name for name in weights if ".layers." in name and ".0.input_layernorm" not in name]
        own = {name.removeprefix("model."): weights[name] for name in kept}
        weights.clear()
        weights.update(own, **{"fc.weight": torch.cat([IDENTITY, ZERO], 1), "fc.bias": ZERO[0].clone()})

    change_weights(draft, convert)
    change_config(draft, architectures=["LlamaForCausalLMEagle"])
    return model, rounds, {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(draft)}


def mtp(folder):
    """MiMo, which is Qwen 2 with a layer for multi-token prediction in the same checkpoint."""
    model, rounds = _with_unit_embeddings(folder, "qwen2", num_hidden_layers=1)

    def add(weights):
        own = {name.removeprefix("model.layers.0."): weights[name] for name in weights if ".layers." in name}
        own |= {
            f"{name}_layernorm.weight": weights["model.norm.weight"] for name in ("token", "hidden", "final")
        }
        own["input_proj.weight"] = torch.cat([ZERO, IDENTITY], 1)
        weights.update({f"model.mtp_layers.0.{name}": value.clone() for name, value in own.items()})

    change_weights(model, add)
    change_config(model, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
    return model, rounds, {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": model}


def deepseek_mtp(folder, family, **changes):
    """SGLang gives this draft layer experts. The shared one is the target's MLP, and the others are zero."""
    changes |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1, "moe_intermediate_size": 128}
    changes |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    case = family(folder, (200, 90, 140), topk_method="noaux_tc", scoring_func="sigmoid", **changes)
    for model in folder.glob("*/model.safetensors"):
        change_weights(model.parent, lambda weights: weights[EMBEDDING].sign_())

    def convert(weights):
        own = {name.removeprefix("model.layers.0."): weights[name] for name in weights if ".layers." in name}
        own |= {f"{n}.weight": weights["model.norm.weight"] for n in ("enorm", "hnorm", "shared_head.norm")}
        own |= {"eh_proj.weight": torch.cat([IDENTITY, ZERO], 1), "mlp.gate.weight": ZERO[:2]}
        own["mlp.gate.e_score_correction_bias"] = torch.zeros(2)
        for name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
            own[f"mlp.shared_experts.{name}"] = own.pop(f"mlp.{name}")
            own |= {f"mlp.experts.{n}.{name}": ZERO for n in range(2)}
        weights.clear()  # with one layer in the config, SGLang takes the draft's from that place
        weights.update({f"model.layers.0.{name}": value.clone() for name, value in own.items()})

    change_weights(draft := shutil.copytree(case[0], folder / "draft"), convert)
    return case, {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(draft)}


def gemma_4_assistant(folder):
    """A draft that reads its target's cache. Its weights are random, so few drafts are accepted."""
    model, rounds = gemma_4(folder)
    layers = {
        "num_hidden_layers": 2,
        "layer_types": GEMMA_4["layer_types"][:2],
        "vocab_size_per_layer_input": 0,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=TINY | GEMMA_4 | layers | {"model_type": "gemma4_text"},
        backbone_hidden_size=len(IDENTITY),
    )
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(folder / "draft")
    return (
        model,
        rounds,
        {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": str(folder / "draft")},
    )


@torch.no_grad()
def accepted_in_chains(folder, rounds, answers, first_is_blank=False):
    """How many drafts such a model gets accepted. It never sees a prompt's first token."""
    model, accepted = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
    for prompt, answer in zip((prompt for prompts in rounds for prompt in prompts), answers, strict=True):
        embedded = model.get_input_embeddings()(torch.tensor([prompt[1:] + answer[:-1]]))
        embedded[:, 0] *= not first_is_blank
        guesses = model(inputs_embeds=embedded).logits[0, 1 - NEW_TOKENS :].argmax(-1).tolist()
        run = 0
        for guess, token in zip(guesses[:-1], answer[1:-1], strict=True):  # the last token saves no pass
            run = run + 1 if guess == token and run < STEPS else 0
            accepted += run > 0
    return accepted
