"""pagefill as transformers' attention, against its own eager attention."""

import gc
import threading
from unittest import mock

import pytest
import torch

import pagefill
import pagefill.reference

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


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "one"])
def test_layers_that_are_compiled_one_by_one(prompts):
    model, inputs = small("llama"), padded(prompts) | {"use_cache": False}
    expected = model(**inputs).logits
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-3)


def test_generate_compiled_over_a_static_cache():
    """As on a GPU, where the masks are made outside the compiled code. They must cause no second compile."""
    graphs = []
    compiling = transformers.CompileConfig(
        True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    compiling._compile_all_devices = True
    ours = generate(small("llama"), PROMPTS, cache_implementation="static", compile_config=compiling)
    torch.testing.assert_close(
        ours.logits, generate(small("llama", "eager"), PROMPTS).logits, rtol=0, atol=1e-3
    )
    assert len(graphs) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hidden", [-torch.inf, -1e4, False])
@pytest.mark.parametrize("through", [torch.Tensor.detach, torch.Tensor.numpy])
def test_a_mask_that_is_changed_in_place_is_read_again(mode, hidden, through):
    model, ids = small("llama"), PROMPTS[0][None]
    with mode():
        mask = torch.full((1, 1, 37, 37), True if hidden is False else 0.0)
        model(ids, attention_mask=mask)
        through(mask)[0, 0][tuple(through(torch.triu_indices(37, 37, 1)))] = hidden
        found = model(ids, attention_mask=mask).logits
    torch.testing.assert_close(found, small("llama", "eager")(ids).logits, rtol=0, atol=1e-3)


def test_a_mask_hides_keys_with_minus_1e4_as_bf16_rounds_it():
    model, ids = small("llama").bfloat16(), PROMPTS[0][None]
    mask = torch.full((1, 1, 37, 37), -1e4, dtype=torch.bfloat16).triu(1)
    assert torch.equal(model(ids, attention_mask=mask).logits, model(ids).logits)


def test_a_mask_that_is_only_handed_on_is_never_made_as_floats():
    with mock.patch.object(torch, "full", wraps=torch.full) as full:
        for cache in ("dynamic", "static"):
            generate(small("gemma2"), PROMPTS, cache_implementation=cache)
        small("llama")(PROMPTS[0][None])
    assert {len(call.args[0]) for call in full.call_args_list if call.args} & {0, 4} == {0}


def test_a_decoders_layer_is_causal_without_a_mask():
    def layer(attention):
        model, x = small("llama", attention).model, torch.randn(1, 9, 64)
        return model.layers[0](x, position_embeddings=model.rotary_emb(x, torch.arange(9)[None]))

    torch.testing.assert_close(layer("pagefill"), layer("sdpa"), rtol=0, atol=1e-3)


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
    # Wherever there is a GPU, transformers would otherwise use graphs, even for a model on the CPU.
    batching = transformers.ContinuousBatchingConfig(
        **{page: 16}, num_blocks=64, max_batch_tokens=32, use_cuda_graph=model.device.type == "cuda"
    )
    results = {}

    def work():
        results.update(
            model.generate_batch([p.tolist() for p in prompts], settings, batching, progress_bar=False)
        )

    # transformers waits for its own thread without a limit. Started from a daemon, that is a daemon too.
    thread = threading.Thread(target=work, daemon=True)
    with (
        continuous_batching(model),
        mock.patch.object(pagefill, "attention", wraps=pagefill.attention) as attention,
    ):
        thread.start()
        thread.join(60)
    assert attention.called and not thread.is_alive()
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt.tolist())] for prompt in prompts]


def test_generate_batch_padded_as_for_graphs():
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    with mock.patch.object(runner, "pad_inputs", mock.PropertyMock(return_value=True), create=True):
        found = generate_batch(small("gemma2"), PROMPTS)
    assert found == generate(small("gemma2", "eager"), PROMPTS).sequences[:, -6:].tolist()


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


def errors_in_16_bits(model, prompts, theirs):
    """How far the logits of real tokens are from fp32's, with pagefill and with the attention `theirs`."""
    inputs = {name: tensor.to(model.device) for name, tensor in padded(prompts).items()}

    def logits(attention, dtype):
        model.to(dtype).set_attn_implementation(attention)
        return model(**inputs).logits[inputs["attention_mask"].bool()]

    found = [logits(attention, torch.bfloat16) for attention in ("pagefill", theirs)]
    exact = logits(theirs, torch.float32)
    return [float((x - exact).norm() / exact.norm()) for x in found]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_in_16_bits_the_error_is_at_most_twice_eagers(family):
    ours, theirs = errors_in_16_bits(small(family), PROMPTS, "eager")
    assert ours <= 2 * theirs


def test_generate_batch_in_graphs(gpu):
    """Rounding may change a token, so each need only be nearly as good as the best in fp32."""
    model = small("llama").to(gpu, torch.float16)
    found = generate_batch(model, PROMPTS)
    model.float().set_attn_implementation("eager")
    for prompt, tokens in zip(PROMPTS, found, strict=True):
        logits = model(torch.tensor([[*prompt.tolist(), *tokens]], device=gpu)).logits[0, -7:-1]
        assert (logits.amax(-1) - logits[range(6), tokens]).max() < 0.1


def test_a_model_of_real_width(gpu):
    """Two of Llama 3 8B's layers, for one prompt and for a padded batch."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128, "initializer_range": 0.02}
    with torch.device(gpu):
        model = small("llama", **sizes, num_attention_heads=32, num_key_value_heads=8)
    generator = torch.Generator().manual_seed(0)
    for lengths in ([2048], [1500, 700, 64]):
        prompts = [torch.randint(2, 200, (n,), generator=generator) for n in lengths]
        ours, theirs = errors_in_16_bits(model, prompts, "sdpa")
        assert ours <= 2 * theirs
