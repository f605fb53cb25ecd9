"""The real SGLang generates through pagefill."""

import pytest
import torch
from torch.nn.functional import normalize

import sglang_drafts
import sglang_images
import sglang_models
from engine_models import WINDOWED, marked_at_the_windows_edge, smollm, tiny
from engine_support import check, generate

CHUNKED = {"context_length": 256, "chunked_prefill_size": 32, "max_running_requests": 4}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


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


def test_an_idle_data_parallel_rank(tmp_path):
    """Rank 1 gets no prompt, and goes through every kind of step."""
    model, rounds, drafts = sglang_drafts.eagle(tmp_path)
    ranks = {"tp_size": 2, "attn_dp_size": 2, "rank": 0, "page_size": 4, "max_running_requests": 8}
    check(
        "sglang",
        tmp_path,
        model,
        rounds,
        variables=TWO_RANKS,
        **CHUNKED | drafts | sglang_drafts.TREE | ranks,
    )


def test_a_refusal_comes_while_the_engine_starts(tmp_path):
    model, _ = tiny(tmp_path, "deepseek_v3", first_k_dense_replace=2, num_key_value_heads=4)
    with pytest.raises(pytest.fail.Exception):
        generate("sglang", tmp_path, model, [], **CHUNKED)
    assert (
        "does not support latent attention (MLA) in SGLang; leave out" in (tmp_path / "log.txt").read_text()
    )
