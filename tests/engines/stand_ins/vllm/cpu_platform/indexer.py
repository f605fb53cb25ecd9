"""DeepSeek V3.2's indexer needs a GPU. This one has no weights, and chooses keys by their positions."""

import torch
from vllm.model_executor.models import deepseek_v2

from vllm_latent import chosen_keys


class Indexer(torch.nn.Module):
    def __init__(self, vllm_config, config, *arguments, **_):
        super().__init__()
        self.topk_tokens, self.topk_indices_buffer = config.index_topk, arguments[4]

    def forward(self, hidden_states, qr, positions, rotary_emb):
        self.topk_indices_buffer[: len(positions)] = chosen_keys(positions)


deepseek_v2.Indexer = Indexer
