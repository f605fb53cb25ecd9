"""pagefill as transformers' attention, against its own eager attention."""

import gc
import time
from unittest import mock

import pytest
import torch

import pagefill
import pagefill.reference
from compat_support import on_each_device

transformers = pytest.importorskip("transformers")
from pagefill.engines import _padded  # noqa: E402
from pagefill.engines.transformers import continuous_batching, register  # noqa: E402

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": 200, "initializer_range": 0.2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 20},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1},  # which has sinks
}
families = pytest.mark.parametrize("family", FAMILIES)
PROMPTS = [torch.randint(2, 200, (n,), generator=torch.Generator().manual_seed(n)) for n in (37, 5, 70)]


@pytest.fixture(autouse=True)
def registered_without_gradients():
    register()
    with torch.no_grad():
        yield


def small(family, attention="pagefill", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def padded(prompts, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, 0, side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, prompts, **keywords):
    keywords |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**padded(prompts), max_new_tokens=6, **keywords)


@families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "prompts", [PROMPTS, PROMPTS[:1], [PROMPTS[0], PROMPTS[2][:37]]], ids=["padded", "one", "even"]
)
def test_generate(family, cache, prompts):
    ours, theirs = (
        generate(small(family, name), prompts, cache_implementation=cache) for name in ("pagefill", "eager")
    )
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("hole", [False, True])
def test_right_padding_and_holes(use_cache, hole):
    inputs = padded(PROMPTS, "right")
    inputs["attention_mask"][:, 2] = not hole
    ours, theirs = (
        small("llama", name)(**inputs, use_cache=use_cache).logits for name in ("pagefill", "eager")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_an_encoder():
    config = transformers.BertConfig(**SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="pagefill").eval()
    for inputs in (padded(PROMPTS, "right"), padded(PROMPTS[:1])):
        model.set_attn_implementation("eager")
        expected = model(**inputs).last_hidden_state
        model.set_attn_implementation("pagefill")
        torch.testing.assert_close(model(**inputs).last_hidden_state, expected, rtol=0, atol=1e-3)


def test_a_compiled_model():
    model, inputs = small("llama"), padded(PROMPTS)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits, rtol=0, atol=1e-3)


def test_a_mask_that_is_changed_in_place_is_read_again():
    model, ids = small("llama"), PROMPTS[0][None]
    mask = torch.zeros(1, 1, 37, 37)
    model(ids, attention_mask=mask)
    mask += torch.full_like(mask, -torch.inf).triu(1)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits, model(ids).logits)


def test_a_models_window_holds_exactly_its_keys():
    model = small("mistral", sliding_window=4096, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
    with mock.patch.object(pagefill, "attention", wraps=pagefill.attention) as attention:
        model(torch.ones(1, 5000, dtype=torch.long), logits_to_keep=1)
    q, k, v, batch = attention.call_args.args
    _, lse = pagefill.reference.attention(q * 0, k, v, batch, return_lse=True, rows=[4999])
    assert lse.exp().round().unique().tolist() == [4096]


def test_layers_share_a_batch_and_read_the_cache_in_place():
    with mock.patch.object(pagefill, "attention", wraps=pagefill.attention) as attention:
        cache = generate(small("llama"), PROMPTS).past_key_values
    calls = [call.args for call in attention.call_args_list]
    assert (len(calls), len({id(batch) for *_, batch in calls})) == (12, 6)
    assert calls[-1][1].data_ptr() == cache.layers[-1].keys.data_ptr()
    gc.collect()
    assert len(_padded._by_tensor) == 0


@families
def test_generate_batch(family):
    model, prompts = small(family), [*PROMPTS, PROMPTS[2][:50]]
    expected = generate(small(family, "eager"), prompts).sequences[:, -6:].tolist()
    assert generate_batch(model, prompts) == expected
    assert generate(model, prompts).sequences[:, -6:].tolist() == expected


def generate_batch(model, prompts):
    settings = transformers.GenerationConfig(
        max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = transformers.ContinuousBatchingConfig(**{page: 16}, num_blocks=64, max_batch_tokens=32)
    with (
        continuous_batching(model),
        mock.patch.object(pagefill, "attention", wraps=pagefill.attention) as attention,
    ):
        results = model.generate_batch([p.tolist() for p in prompts], settings, batching, progress_bar=False)
    assert attention.called
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt.tolist())] for prompt in prompts]


def test_refusals():
    model, ids = small("llama", attention_dropout=0.1), PROMPTS[1][None]
    for name, keywords in [
        ("attention_mask", {"attention_mask": torch.randn(1, 1, 5, 5)}),
        ("attention_mask", {"attention_mask": torch.ones(1, 4, 5, 5, dtype=torch.bool)}),
        ("position_bias", {"position_bias": torch.zeros(1, 4, 5, 5)}),
    ]:
        with pytest.raises(pagefill.PagefillError, match=f"^{name} "):
            model(ids, **keywords)
    with pytest.raises(pagefill.PagefillError, match="expected generate_batch"), continuous_batching(model):
        model(**padded(PROMPTS[:1]))
    with pytest.raises(pagefill.PagefillError, match=r"^dropout "):
        model.train()(ids)


@on_each_device
def test_in_16_bits_the_error_is_at_most_twice_eagers(device):
    inputs = {name: tensor.to(device) for name, tensor in padded(PROMPTS).items()}
    real = inputs["attention_mask"].bool()
    for family in ("llama", "gemma2"):
        exact = small(family, "eager").bfloat16().to(device, torch.float32)(**inputs).logits
        ours, theirs = (
            small(family, name).to(device, torch.bfloat16)(**inputs).logits for name in ("pagefill", "eager")
        )
        assert (ours - exact)[real].norm() <= 2 * (theirs - exact)[real].norm()


def test_generate_batch_in_graphs(gpu):
    """Rounding may change a token, so each need only be as good as the best in fp32."""
    model = small("llama").to(gpu, torch.float16)
    found = generate_batch(model, PROMPTS)
    model.float().set_attn_implementation("eager")
    for prompt, tokens in zip(PROMPTS, found, strict=True):
        logits = model(torch.tensor([[*prompt.tolist(), *tokens]], device=gpu)).logits[0, -7:-1]
        assert (logits.amax(-1) - logits[range(6), tokens]).max() < 0.1


def test_a_model_of_real_width(gpu, record_property, capsys):
    """Llama 3 8B's layers. The times are only reported."""
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    with torch.device(gpu):
        model = small("llama", **sizes, head_dim=128, num_hidden_layers=4, initializer_range=0.02).bfloat16()
    for lengths in ([8192], [4096, 700, 2500, 64]):
        generator = torch.Generator().manual_seed(0)
        prompts = [torch.randint(2, 200, (n,), generator=generator) for n in lengths]
        inputs = {name: tensor.to(gpu) for name, tensor in padded(prompts).items()}
        model.float().set_attn_implementation("sdpa")
        exact = model(**inputs, logits_to_keep=64).logits
        errors = {}
        for name in ("sdpa", "pagefill"):
            model.bfloat16().set_attn_implementation(name)
            errors[name] = float((model(**inputs, logits_to_keep=64).logits - exact).norm() / exact.norm())
            seconds = min(time_to_first_token(model, inputs) for _ in range(5))
            record_property(f"{name} {lengths}", seconds)
            with capsys.disabled():
                print(f"\n{name} {lengths}: first token in {seconds * 1e3:.1f} ms, error {errors[name]:.4f}")
        assert errors["pagefill"] <= 2 * errors["sdpa"]


def time_to_first_token(model, inputs):
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(**inputs, max_new_tokens=1, do_sample=False).cpu()
    return time.perf_counter() - start
