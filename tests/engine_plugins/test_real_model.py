"""A real model's tokens and activations.

`PAGEFILL_TEST_ACTIVATIONS` names a file for the activations. It is read if it exists and written otherwise,
so a machine that has the model can prepare it for one that has not.
"""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import pagefill
from pagefill import reference
from pagefill.bench.inputs import vectorized

ROOT = Path(__file__).parents[2]
LAYERS = (0, 9, 19, 29)
PAGE = 16


@pytest.fixture(scope="module")
def real():
    """The example's functions, its model, and a prompt of several hundred tokens."""
    pytest.importorskip("transformers")

    example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "chunked_prefill.py")))
    try:
        tokenizer, model = example.load()
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be had: {error}")
    prompt = example.prompt_for(tokenizer, (ROOT / "LICENSE").read_text()[:4500])
    return SimpleNamespace(example=example, model=model, prompt=prompt)


@pytest.fixture(scope="module")
def activations(request):
    """Layer: its bf16 q, K and V, each [tokens, heads, head size]."""
    saved = os.environ.get("PAGEFILL_TEST_ACTIVATIONS")
    if saved and os.path.exists(saved):
        return torch.load(saved)
    real = request.getfixturevalue("real")
    from transformers import AttentionInterface

    captured = {}

    def capture(module, query, key, value, *arguments, **keywords):
        if module.layer_idx in LAYERS:
            tensors = query, key, value
            captured[module.layer_idx] = [x[0].transpose(0, 1).bfloat16().contiguous() for x in tensors]
        return AttentionInterface()["sdpa"](module, query, key, value, *arguments, **keywords)

    AttentionInterface.register("capture", capture)
    real.model.set_attn_implementation("capture")
    with torch.no_grad():
        real.model(real.prompt[None], use_cache=False, logits_to_keep=1)
    if saved:
        torch.save(captured, saved)
    return captured


def test_chunks_through_shuffled_pages_give_the_models_own_tokens(real):
    torch.manual_seed(0)
    tokens, logits = real.example.generate_paged(real.model, real.prompt, 12, chunk=200, page_size=PAGE)
    expected_tokens, expected_logits = real.example.generate_plain(real.model, real.prompt, 12)
    assert len(real.prompt) > 3 * 200
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logits, expected_logits, rtol=0, atol=2e-3)


def test_the_example_engine_shares_a_prefix_and_gives_the_models_own_tokens(real):
    prompts = [real.prompt[:70], torch.cat([real.prompt[:50], real.prompt[-9:]]), real.prompt[200:205]]
    engine = runpy.run_path(str(ROOT / "examples" / "engine.py"))["Engine"](real.model, pages=7, budget=40)
    engine.caches.fill_(torch.nan)  # seven pages are enough only if three are shared
    found = engine.generate([prompt.tolist() for prompt in prompts], 4)
    assert found == [real.example.generate_plain(real.model, prompt, 4)[0].tolist() for prompt in prompts]


def test_error_on_real_activations_is_at_most_twice_pytorchs(backend, activations):
    for layer in LAYERS:
        q, k, v = (tensor.to(backend.device) for tensor in activations[layer])
        count = -(-len(q) // PAGE)
        pages = torch.randperm(count, generator=torch.Generator().manual_seed(layer)).to(q.device)
        slots = (pages[:, None] * PAGE + torch.arange(PAGE, device=q.device)).flatten()[: len(q)]
        caches = k.new_full((2, count, PAGE, *k.shape[1:]), torch.nan)
        caches.flatten(1, 2)[:, slots] = torch.stack([k, v])
        batch = pagefill.Batch.from_block_table([0, len(q)], pages[None], [len(q)])

        expected = reference.attention(q, *caches, batch)
        dense = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        pytorch = torch.nn.functional.scaled_dot_product_attention(*dense, is_causal=True, enable_gqa=True)
        allowed = 2 * (pytorch[0].transpose(0, 1) - expected).norm().item()
        for layout, pair in (("linear", caches), ("vectorized", vectorized(*caches))):
            out = pagefill.attention(q, *pair, batch, backend=backend.name)
            assert (out - expected).norm().item() <= allowed, f"layer {layer}, {layout}"
