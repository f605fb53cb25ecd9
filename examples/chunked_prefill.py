"""A real model over a paged cache: prefill a text in chunks, through shuffled pages, then decode greedily.

Run `python examples/chunked_prefill.py [FILE]`. It needs transformers, and downloads a small model.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pagefill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENSE = Path(__file__).resolve().parents[1] / "LICENSE"


class PagedSequence:
    """An engine's part, for one request: a pool for each layer, and the pages that it was given."""

    def __init__(self, model, capacity, page_size):
        config, pages = model.config, -(-capacity // page_size)
        pool = (2 * pages, page_size, config.num_key_value_heads, config.head_dim)
        # NaN stands for what other requests keep there: none of it may reach the output.
        self.caches = model.lm_head.weight.new_full((config.num_hidden_layers, 2, *pool), torch.nan)
        self.pages = torch.randperm(2 * pages, device=model.device)[:pages]
        self.model, self.page_size, self.length = model, page_size, 0

    def extend(self, tokens):
        """One forward pass over new tokens. Returns the logits after the last."""
        self.length += len(tokens)
        # Made once, and shared by all layers.
        self.batch = pagefill.Batch.from_block_table([0, len(tokens)], self.pages[None], [self.length])
        self.slots = self.batch.slots(len(tokens), self.page_size)
        positions = self.batch.positions(len(tokens), self.page_size)
        step = self.model(
            tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=1, paged=self
        )
        return step.logits[0, -1]


def paged_attention(module, query, key, value, attention_mask, *, scaling, paged, **_):
    """One layer's attention. transformers brings the new tokens as [1, heads, tokens, head size]."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    k_cache, v_cache = paged.caches[module.layer_idx]
    pagefill.write_kv(k, v, k_cache, v_cache, paged.slots)
    return pagefill.attention(q, k_cache, v_cache, paged.batch, scale=scaling)[None], None


AttentionInterface.register("pagefill", paged_attention)


@torch.inference_mode()
def generate_paged(model, prompt, count, chunk=256, page_size=16):
    """`count` greedy tokens with pagefill's attention, and the logits that each was chosen from."""
    model.set_attn_implementation("pagefill")
    sequence = PagedSequence(model, len(prompt) + count, page_size)
    for tokens in prompt.split(chunk):
        last = sequence.extend(tokens)
    logits = [last]
    while len(logits) < count:
        logits.append(sequence.extend(logits[-1].argmax(keepdim=True)))
    return torch.stack(logits).argmax(-1), torch.stack(logits)


@torch.inference_mode()
def generate_plain(model, prompt, count):
    """The same with the model's own attention and cache, and the prompt in one piece."""
    model.set_attn_implementation("sdpa")
    result = model.generate(
        prompt[None],
        attention_mask=torch.ones_like(prompt[None]),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, len(prompt) :], torch.cat(result.logits)


def load():
    return AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32
    )


def prompt_for(tokenizer, text):
    chat = [{"role": "user", "content": f"{' '.join(text.split())}\n\nWhat is this text about?"}]
    return torch.tensor(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=LICENSE)
    parser.add_argument("--chunk", type=int, default=256, help="tokens a prefill step")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    arguments = parser.parse_args()

    tokenizer, model = load()
    prompt = prompt_for(tokenizer, arguments.file.read_text())
    print(f"{len(prompt)} tokens, in chunks of {arguments.chunk} and pages of {arguments.page_size}")
    paged, _ = generate_paged(model, prompt, arguments.tokens, arguments.chunk, arguments.page_size)
    print(f"pagefill:  {tokenizer.decode(paged)!r}")
    plain, _ = generate_plain(model, prompt, arguments.tokens)
    print(f"the model: {tokenizer.decode(plain)!r}")
    sys.exit(0 if torch.equal(paged, plain) else "The tokens differ.")


if __name__ == "__main__":
    main()
