"""The real vLLM serves more than dense decoders through pagefill."""

import functools

import pytest
import torch
import transformers

from engine_models import NEW_TOKENS, change_weights, greedy, tiny
from engine_support import check, generate
from test_vllm import CHUNKED, IN_PROCESS
from vllm_latent import deepseek_v3, deepseek_v32, with_mtp
from vllm_models import CacheScaledByToken, block_diffusion, encoder, gemma3, gemma4, whisper, with_images

WHOLE = {"max_model_len": 256, "max_num_seqs": 4, "block_size": 16, "skip_tokenizer_init": False}


def served(folder, model, rounds, variables=IN_PROCESS, **settings):
    result = generate("vllm", folder, model, rounds, variables, **settings)
    assert "attends with its cpu backend" in (folder / "log.txt").read_text()
    return result


@pytest.mark.parametrize("family", [gemma3, gemma4])
def test_an_image_sees_itself_whole(tmp_path, family):
    model, rounds, judge = with_images(tmp_path, family)
    limits = {"image": 1, "video": 0} if family is gemma4 else {"image": 1}
    settings = CHUNKED | {"max_num_batched_tokens": 80, "limit_mm_per_prompt": limits}
    variables = IN_PROCESS | {"WITH_TORCHVISION": "1"}
    result = served(tmp_path, model, rounds, variables, **settings, skip_tokenizer_init=False)
    assert result["tokens"] == judge(result["prompts"]) != judge(result["prompts"], spans=0)


def test_an_encoder_with_windows(tmp_path):
    sizes = {"local_attention": 16, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
    model, rounds, states = encoder(tmp_path, transformers.AutoModel, "modernbert", **sizes)
    pooler = {"task": "token_embed", "use_activation": False}
    result = served(tmp_path, model, rounds, **WHOLE, runner="pooling", pooler_config=pooler)
    torch.testing.assert_close(list(map(torch.tensor, result["pooled"])), states, atol=1e-4, rtol=0)


def test_a_reranker(tmp_path):
    reranker = transformers.AutoModelForSequenceClassification
    model, rounds, scores = encoder(tmp_path, reranker, "bert", num_labels=1)
    pooler = {"task": "classify", "use_activation": False}
    result = served(tmp_path, model, rounds, **WHOLE, runner="pooling", pooler_config=pooler)
    torch.testing.assert_close(list(map(torch.tensor, result["pooled"])), scores, atol=1e-4, rtol=0)


def test_whispers_cross_attention(tmp_path):
    model, rounds, tokens = whisper(tmp_path)
    settings = WHOLE | {"max_num_seqs": 2, "max_num_batched_tokens": 2048}
    assert served(tmp_path, model, rounds, **settings)["tokens"] == tokens
    assert len({token for answer in tokens for token in answer}) > NEW_TOKENS // 2


def test_causality_by_request(tmp_path):
    diffusion = {"model_options": {"selection_policy": "leftmost"}}
    check("vllm", tmp_path, *block_diffusion(tmp_path), IN_PROCESS, **CHUNKED, diffusion_config=diffusion)


def test_an_fp8_cache_with_scales_by_token(tmp_path):
    judge = functools.partial(greedy, cache=CacheScaledByToken)
    settings = CHUNKED | {"kv_cache_dtype": "fp8_per_token_head"}
    check("vllm", tmp_path, *tiny(tmp_path), judge, IN_PROCESS, **settings)


def test_decode_context_parallelism(tmp_path):
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    check("vllm", tmp_path, *tiny(tmp_path, num_key_value_heads=1), greedy, IN_PROCESS, **CHUNKED | ranks)


def test_windows_and_sink_logits(tmp_path):
    """Granite has gpt-oss's attention without its experts, which need vLLM's compiled operators."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
    model, rounds = tiny(tmp_path, "granite_swa", **kinds, attention_multiplier=0.05)
    change_weights(model, lambda weights: [w.uniform_(1, 4) for n, w in weights.items() if "sinks" in n])
    check("vllm", tmp_path, model, rounds, greedy, IN_PROCESS, **CHUNKED)


def test_llama_4s_chunks(tmp_path):
    sizes = {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "intermediate_size_mlp": 128}
    model, rounds = tiny(tmp_path, "llama4_text", **sizes, moe_layers=[], interleave_moe_layer_step=3)
    check("vllm", tmp_path, model, rounds, greedy, IN_PROCESS, **CHUNKED)


# Chunks of over 256 tokens attend over projected keys, and the others over the latent cache.
LATENT = CHUNKED | {"max_model_len": 768, "max_num_batched_tokens": 288, "block_size": 64}


def test_mla(tmp_path):
    check("vllm", tmp_path, *deepseek_v3(tmp_path, (700, 5, 140)), greedy, IN_PROCESS, **LATENT)
    assert "Using CUSTOM MLA prefill backend" in (tmp_path / "log.txt").read_text()


def test_mla_with_mtp_drafts_in_fused_steps(tmp_path):
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    result = check("vllm", tmp_path, *with_mtp(tmp_path, (330, 90, 140)), IN_PROCESS, **LATENT | drafts)
    assert result["accepted_drafts"] > result["drafts"] * 0.6
    assert "cannot update draft decode metadata" not in (tmp_path / "log.txt").read_text()


def test_sparse_mla(tmp_path):
    check("vllm", tmp_path, *deepseek_v32(tmp_path, (300, 5, 140)), IN_PROCESS, **LATENT)


def test_a_refusal_comes_at_start_with_a_way_round(tmp_path):
    with pytest.raises(
        pytest.fail.Exception, match=r"takes a --kv-cache-dtype of.*leave out --attention-backend"
    ):
        served(tmp_path, *deepseek_v3(tmp_path, [5]), **LATENT, kv_cache_dtype="fp8_e5m2")


QWEN3_NEXT = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
QWEN3_NEXT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
NEMOTRON_H = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"], "chunk_size": 16}
NEMOTRON_H |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_next", QWEN3_NEXT), ("nemotron_h", NEMOTRON_H)])
def test_a_hybrid_sets_its_own_page_size(tmp_path, family, sizes):
    model, [prompts, _] = tiny(tmp_path, family, lengths=(150, 5, 40), **sizes)
    result = served(tmp_path, model, [prompts], **CHUNKED | {"enable_prefix_caching": False})
    assert result["tokens"] == greedy(model, prompts)
    assert "Setting attention block size" in (tmp_path / "log.txt").read_text()
