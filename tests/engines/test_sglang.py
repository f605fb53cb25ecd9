"""The real SGLang generates through pagefill."""

import pytest
import torch
from torch.nn.functional import normalize

import sglang_drafts
import sglang_images
import sglang_models
from engine_models import WINDOWED, marked_at_the_windows_edge, smollm, tiny
from engine_support import check, generate
from vllm_latent import deepseek_v3, deepseek_v32

CHUNKED = {"context_length": 256, "chunked_prefill_size": 32, "max_running_requests": 4}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
DATA_PARALLEL = {"tp_size": 2, "attn_dp_size": 2, "max_running_requests": 8}


def test_chunks_and_a_cached_prefix(tmp_path):
    check("sglang", tmp_path, *smollm(), **CHUNKED, enable_mixed_chunk=True)


def test_ngram_speculation_in_trees_over_pages(tmp_path):
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6, "page_size": 4}
    assert check("sglang", tmp_path, *smollm(), **CHUNKED, **drafts)["accepted_drafts"] > 0


def test_tensor_parallelism_over_pages(tmp_path):
    check("sglang", tmp_path, *tiny(tmp_path), variables=TWO_RANKS, **CHUNKED, tp_size=2, page_size=16)


def test_a_softcap_and_windows_with_their_own_pool(tmp_path):
    model = tiny(tmp_path, "gemma2", **WINDOWED)
    check("sglang", tmp_path, *model, **CHUNKED, log_level="info")
    log = (tmp_path / "log.txt").read_text()
    assert "Use sliding window memory pool" in log
    assert log.count("attends with its cpu backend on the CPU") == 1


def test_a_window_of_4096_at_length_5000(tmp_path):
    settings = CHUNKED | {"context_length": 8192, "chunked_prefill_size": 512, "max_total_tokens": 16384}
    model, rounds, tokens = marked_at_the_windows_edge(tmp_path)
    assert generate("sglang", tmp_path, model, rounds, **settings)["tokens"] == tokens


@pytest.mark.parametrize("family", ["gpt_oss", "gemma_4", "llama_4", "exaone_4", "mimo_v2"])
def test_families(tmp_path, family):
    check(
        "sglang",
        tmp_path,
        *getattr(sglang_models, family)(tmp_path),
        **CHUNKED,
        page_size=4,
        log_level="info",
    )
    assert (
        "type=Transformers" not in (tmp_path / "log.txt").read_text()
    )  # its fallback for a model that fails


@pytest.mark.parametrize(("family", "chunk"), [("gemma_3", 32), ("gemma_4", -1)])
def test_images_are_seen_whole(tmp_path, family, chunk):
    model, rounds, image, judge = getattr(sglang_images, family)(tmp_path)
    check(
        "sglang",
        tmp_path,
        model,
        rounds,
        judge,
        **CHUNKED | {"chunked_prefill_size": chunk, "mem_fraction_static": 0.5},
        enable_multimodal=True,
        image=image,
    )


@pytest.mark.parametrize("family", ["bert", "gemma3_text"])
def test_encoders(tmp_path, family):
    model, rounds, expected = sglang_models.encoder(tmp_path, family)
    found = generate("sglang", tmp_path, model, rounds, context_length=256, is_embedding=True)["embeddings"]
    torch.testing.assert_close(normalize(torch.tensor(found)), normalize(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "shape"), [("eagle", "TREE"), ("mtp", "CHAIN")])
def test_drafts_with_no_second_backend(tmp_path, kind, shape):
    model, rounds, drafts = getattr(sglang_drafts, kind)(tmp_path)
    result = check(
        "sglang", tmp_path, model, rounds, **CHUNKED | drafts | getattr(sglang_drafts, shape), page_size=4
    )
    in_chains = sglang_drafts.accepted_in_chains(
        model, rounds, result["tokens"], first_is_blank=kind == "mtp"
    )
    assert result["accepted_drafts"] >= in_chains > 12


def test_drafts_that_read_the_targets_cache(tmp_path):
    model, rounds, drafts = sglang_drafts.gemma_4_assistant(tmp_path)
    check(
        "sglang",
        tmp_path,
        model,
        rounds,
        variables={"FROZEN_DRAFT": "1"},
        **CHUNKED | drafts | sglang_drafts.CHAIN,
    )


def refusal(folder, model, **settings):
    """What pagefill told the user. With no prompts, only the start can fail."""
    with pytest.raises(pytest.fail.Exception):
        generate("sglang", folder, model, [], **CHUNKED | settings)
    return (folder / "log.txt").read_text().partition("PagefillError: ")[2].partition("\n")[0]


def test_a_setting_is_refused_at_start_with_a_way_round(tmp_path):
    model, _, drafts = sglang_drafts.eagle(tmp_path)
    message = refusal(tmp_path, model, **drafts | sglang_drafts.CHAIN, speculative_draft_window_size=16)
    assert "does not support --speculative-draft-window-size" in message
    assert "pass --speculative-draft-attention-backend triton" in message


def test_a_model_without_data_parallel_attention_is_refused_at_start(tmp_path):
    message = refusal(tmp_path, tiny(tmp_path)[0], variables=TWO_RANKS, **DATA_PARALLEL)
    assert "does not support data-parallel attention for a model" in message


LATENT = CHUNKED | {"context_length": 512, "page_size": 4}
# On a CPU, SGLang has no other rotary embedding for these models.
ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
YARN = {"rope_parameters": ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 4096}
STAND_IN = {"INDEXER": "1", "SGLANG_OPT_USE_TOPK_V2": "0"}  # which would build a CUDA kernel for the indexer


def test_mla(tmp_path):
    """As a prefix grows, it is attended as latent vectors, then projected whole, then projected in chunks."""
    limits = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "48", "SGLANG_MAX_KV_CHUNK_CAPACITY": "100"}
    model = deepseek_v3(tmp_path, (150, 5, 40), **YARN)
    check("sglang", tmp_path, *model, variables=limits, **LATENT, log_level="info")
    assert "Chunked prefix cache is turned on" in (tmp_path / "log.txt").read_text()


def test_mla_with_mtp_drafts(tmp_path):
    (model, rounds), drafts = sglang_drafts.deepseek_mtp(tmp_path, deepseek_v3, **YARN)
    result = check("sglang", tmp_path, model, rounds, **LATENT | drafts | sglang_drafts.TREE)
    exact = sglang_drafts.accepted_in_chains(model, rounds, result["tokens"])
    assert result["accepted_drafts"] >= exact > 12


def test_an_idle_data_parallel_rank(tmp_path):
    """Rank 1 gets no prompt, and goes through every kind of step."""
    case, drafts = sglang_drafts.deepseek_mtp(tmp_path, deepseek_v3, **YARN)
    settings = LATENT | drafts | sglang_drafts.TREE | DATA_PARALLEL
    check("sglang", tmp_path, *case, variables=TWO_RANKS, **settings, rank=0)


def test_sparse_mla(tmp_path):
    """The first chunks are so short that every key counts, and attend over projected keys."""
    settings = LATENT | {"page_size": 64, "chunked_prefill_size": 64}
    check("sglang", tmp_path, *deepseek_v32(tmp_path, (300, 5, 140), **YARN), STAND_IN, **settings)


def test_sparse_mla_with_mtp_drafts(tmp_path):
    case, drafts = sglang_drafts.deepseek_mtp(tmp_path, deepseek_v32, **YARN)
    settings = LATENT | drafts | sglang_drafts.CHAIN | {"page_size": 64, "chunked_prefill_size": 64}
    assert check("sglang", tmp_path, *case, STAND_IN, **settings)["accepted_drafts"] > 12


def test_trees_with_sparse_mla_are_refused_at_start_with_a_way_round(tmp_path):
    (model, *_), drafts = sglang_drafts.deepseek_mtp(tmp_path, deepseek_v32, **YARN)
    settings = LATENT | drafts | sglang_drafts.TREE | {"page_size": 64, "chunked_prefill_size": 64}
    message = refusal(tmp_path, model, variables=STAND_IN, **settings)
    assert "does not support trees of drafts with sparse MLA" in message
    assert "--speculative-eagle-topk 1" in message
