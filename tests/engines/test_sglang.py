"""The real SGLang generates through pagefill."""

from engine_models import WINDOWED, marked_at_the_windows_edge, smollm, tiny
from engine_support import check, generate

CHUNKED = {"context_length": 256, "chunked_prefill_size": 32, "max_running_requests": 4}


def test_chunks_and_a_cached_prefix(tmp_path):
    check("sglang", tmp_path, *smollm(), **CHUNKED, enable_mixed_chunk=True)


def test_ngram_speculation_in_trees(tmp_path):
    drafts = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6}
    assert check("sglang", tmp_path, *smollm(), **CHUNKED, **drafts)["accepted_drafts"] > 0


def test_tensor_parallelism_over_pages(tmp_path):
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    check("sglang", tmp_path, *tiny(tmp_path), variables=cores, **CHUNKED, tp_size=2, page_size=16)


def test_a_softcap_and_windows_with_their_own_pool(tmp_path):
    model = tiny(tmp_path, "gemma2", **WINDOWED)
    check("sglang", tmp_path, *model, **CHUNKED, log_level="info")
    assert "Use sliding window memory pool" in (tmp_path / "log.txt").read_text()


def test_a_window_of_4096_at_length_5000(tmp_path):
    settings = CHUNKED | {"context_length": 8192, "chunked_prefill_size": 512, "max_total_tokens": 16384}
    model, rounds, tokens = marked_at_the_windows_edge(tmp_path)
    assert generate("sglang", tmp_path, model, rounds, **settings)["tokens"] == tokens
