"""A small engine: several requests in one batch, with chunked prefill, decode and a shared prefix.

Run `python examples/engine.py`. It needs transformers, and downloads a small model.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pagefill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What kind of text is this?", "Which version is it?", "Name one term that it defines."]


@dataclass
class Request:
    tokens: list[int]
    length: int  # at which it ends
    cached: int = 0  # tokens whose K and V are in its pages
    pages: list[int] = field(default_factory=list)


class Engine:
    """Greedy decoding, at most `budget` new tokens a step. Pages are never freed."""

    def __init__(self, model, pages=128, page_size=16, budget=256):
        model.set_attn_implementation("engine")
        config = model.config
        pool = pages, page_size, config.num_key_value_heads, config.head_dim
        self.caches = model.lm_head.weight.new_empty(config.num_hidden_layers, 2, *pool)
        self.model, self.page_size, self.budget = model, page_size, budget
        self.free = list(range(pages))
        self.full = {}  # each full page, by all the tokens up to its end

    def schedule(self, request, budget):
        """Give the request pages for its next tokens, at most `budget`, and return those tokens."""
        size, tokens = self.page_size, request.tokens
        while request.cached % size == 0 and (end := request.cached + size) < len(tokens):
            if (page := self.full.get(tuple(tokens[:end]))) is None:
                break
            request.pages.append(page)  # a shared prefix is only the same pages in two rows of the table
            request.cached = end
        start, stop = request.cached, min(request.cached + budget, len(tokens))
        while len(request.pages) * size < stop:
            request.pages.append(self.free.pop())
        for index in range(start // size, stop // size):
            self.full[tuple(tokens[: (index + 1) * size])] = request.pages[index]
        request.cached = stop
        return tokens[start:stop]

    @torch.inference_mode()
    def step(self, waiting):
        """One forward pass over prefill chunks and decode tokens together."""
        requests, ids, counts, device = [], [], [], self.model.device
        for request in waiting:
            if len(ids) < self.budget:
                ids += (new := self.schedule(request, self.budget - len(ids)))
                requests.append(request)
                counts.append(len(new))
        bounds = torch.tensor([0, *accumulate(counts)], device=device)
        # Made once, and shared by all layers.
        batch = pagefill.Batch.from_block_table(
            bounds, [r.pages for r in requests], [r.cached for r in requests]
        )
        positions, slots = batch.positions(len(ids), self.page_size), batch.slots(len(ids), self.page_size)
        logits = self.model(
            torch.tensor([ids], device=device), position_ids=positions[None], use_cache=False,
            logits_to_keep=bounds[1:] - 1, paged=(self.caches, batch, slots),
        ).logits  # fmt: skip
        for request, token in zip(requests, logits[0].argmax(-1).tolist(), strict=True):
            if request.cached == len(request.tokens):
                request.tokens.append(token)
                if token == self.model.config.eos_token_id:
                    request.length = len(request.tokens)

    def generate(self, prompts, count):
        requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
        while waiting := [request for request in requests if len(request.tokens) < request.length]:
            self.step(waiting)
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


def attend(module, query, key, value, attention_mask, *, scaling, paged, **_):
    """One layer. transformers brings the new tokens as [1, heads, tokens, head size]."""
    caches, batch, slots = paged
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    pagefill.write_kv(k, v, *caches[module.layer_idx], slots)
    return pagefill.attention(q, *caches[module.layer_idx], batch, scale=scaling)[None], None


AttentionInterface.register("engine", attend)

if __name__ == "__main__":
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    engine = Engine(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device))
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()[:300])
    chats = [[{"role": "user", "content": f"{text}\n\n{question}"}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    for question, answer in zip(QUESTIONS, engine.generate(prompts, 32), strict=True):
        print(question, repr(tokenizer.decode(answer, skip_special_tokens=True)))
    print(f"{sum(map(len, prompts))} prompt tokens and the answers fill {len(engine.full)} pages of 16")
