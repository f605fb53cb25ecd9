"""Tiny DeepSeek models, and what transformers makes of them."""

import shutil
from unittest import mock

import torch
import transformers

from engine_models import change_weights, greedy, tiny

TOPK, MAX_LENGTH = 128, 768
SIZES = {
    "kv_lora_rank": 256,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 48,
    "max_position_embeddings": MAX_LENGTH,
}
SIZES |= {"head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 3, "initializer_range": 0.1}
SCORES = torch.rand(MAX_LENGTH, MAX_LENGTH, generator=torch.Generator().manual_seed(0)).add(1).tril()


def deepseek_v3(folder, lengths, **changes):
    return tiny(folder, "deepseek_v3", lengths, **SIZES | changes)


def with_mtp(folder, lengths):
    """One layer, and a copy that drafts from the token alone. It differs only in never seeing the first."""
    plain, rounds = deepseek_v3(folder, lengths, num_hidden_layers=1, num_nextn_predict_layers=1)
    change_weights(plain, lambda weights: weights["model.embed_tokens.weight"].sign_())  # a norm keeps these
    model = shutil.copytree(plain, folder / "mtp")

    def add(weights):
        ones = weights["model.norm.weight"]
        own = {name.removeprefix("model.layers.0."): weights[name] for name in weights if ".layers." in name}
        own |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = torch.eye(len(ones), 2 * len(ones))
        own["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        own["shared_head.head.weight"] = weights["lm_head.weight"]
        weights.update({f"model.layers.1.{name}": value.clone() for name, value in own.items()})

    change_weights(model, add)
    return str(model), rounds, lambda _, prompts: greedy(plain, prompts)


def chosen_keys(positions):
    """For each position, `TOPK` of those up to it, and -1 where there are fewer."""
    scores, keys = SCORES[positions].topk(TOPK)
    return torch.where(scores > 0, keys, -1).int()


def deepseek_v32(folder, lengths, **changes):
    """The model without its indexer's weights, its prompts, and a judge that takes `chosen_keys` too."""
    whole, rounds = tiny(folder, "deepseek_v32", lengths, **SIZES | changes, index_topk=TOPK, index_n_heads=2)
    model = shutil.copytree(whole, folder / "no-indexer")
    change_weights(model, lambda weights: [weights.pop(n) for n in list(weights) if "indexer" in n])

    def choose(self, hidden_states, q_resid, embeddings, mask, position_ids, **_):
        keys = chosen_keys(position_ids[0])
        return torch.where(keys < 0, keys[:, :1], keys)[None]

    def judge(_, prompts):
        indexer = transformers.models.deepseek_v32.modeling_deepseek_v32.DeepseekV32Indexer
        with mock.patch.object(indexer, "forward", choose):
            tokens = greedy(whole, prompts)
        assert tokens != greedy(whole, prompts, index_topk=MAX_LENGTH)
        return tokens

    return str(model), rounds, judge
