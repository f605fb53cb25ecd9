"""The real vLLM generates through pagefill."""

import functools
import json
import socket
import time
import urllib.request

from engine_models import (
    NEW_TOKENS,
    WINDOWED,
    greedy,
    marked_at_the_windows_edge,
    smollm,
    tiny,
    with_scales_by_head,
)
from engine_support import check, fail_with, generate, started
from pagefill.engines._vllm.ahead import BLOCK_SIZE
from run_vllm import ON_CPU

CHUNKED = {"max_model_len": 256, "max_num_batched_tokens": 32, "max_num_seqs": 4, "block_size": 16}
CHUNKED |= {"enable_chunked_prefill": True, "enable_prefix_caching": True}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # one import of vLLM, rather than three


def test_chunks_and_a_cached_prefix(tmp_path):
    check("vllm", tmp_path, *smollm(), **CHUNKED)


def test_warm_knows_the_default_block_size(tmp_path):
    """The default is what a GPU gets. vLLM's CPU platform sets its own."""
    result = generate("vllm", tmp_path, *tiny(tmp_path), IN_PROCESS, **CHUNKED)
    assert result["default_block_size"] == BLOCK_SIZE


def test_ngram_speculation(tmp_path):
    drafts = {
        "method": "ngram_gpu",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 3,
    }
    assert check("vllm", tmp_path, *smollm(), **CHUNKED, speculative_config=drafts)["accepted_drafts"] > 0


def test_a_draft_model_in_fused_steps(tmp_path):
    """The model drafts for itself, so a draft is rejected only if its step's attention was wrong."""
    model, rounds = tiny(tmp_path)
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 4}
    result = check(
        "vllm", tmp_path, model, rounds, variables=IN_PROCESS, **CHUNKED, speculative_config=drafts
    )
    assert result["accepted_drafts"] == result["drafts"] > 0
    assert "cannot update draft decode metadata" not in (tmp_path / "log.txt").read_text()


def test_tensor_parallelism_with_other_layers_between_pages(tmp_path):
    layout = {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}
    check("vllm", tmp_path, *tiny(tmp_path), variables=layout, **CHUNKED, tensor_parallel_size=2)


def test_windows_and_a_softcap_in_the_shuffled_layout(tmp_path):
    model = tiny(tmp_path, "gemma2", **WINDOWED)
    check("vllm", tmp_path, *model, variables={"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}, **CHUNKED)


def test_a_window_of_4096_at_length_5000(tmp_path):
    settings = CHUNKED | {"max_model_len": 8192, "max_num_batched_tokens": 512}
    model, rounds, tokens = marked_at_the_windows_edge(tmp_path)
    assert generate("vllm", tmp_path, model, rounds, **settings)["tokens"] == tokens


def test_an_fp8_cache_with_scales_by_head(tmp_path):
    check("vllm", tmp_path, *with_scales_by_head(tmp_path), **CHUNKED, kv_cache_dtype="fp8")


def test_40k_tokens_continued_over_pages_of_2048(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 43008}
    model, [[prompt], _] = tiny(tmp_path, lengths=[41500], **sizes)
    settings = CHUNKED | {"block_size": 2048, "max_model_len": 43008, "max_num_batched_tokens": 8192}
    judge = functools.partial(greedy, attention="sdpa")
    result = check("vllm", tmp_path, model, [[prompt[:40000]], [prompt]], judge=judge, **settings)
    assert result["cached"] == [0, 19 * 2048]


def test_the_speed_comparison(tmp_path):
    """On a CPU, pagefill is its own peer, so the two engines must agree."""
    model, _ = tiny(tmp_path, max_position_embeddings=512)
    settings = {name: value for name, value in ON_CPU.items() if name != "attention_backend"}
    log, saved = tmp_path / "log.txt", tmp_path / "times.json"
    line = f"-m pagefill bench-vllm {model} first-8k first-131000 decode-32x2k shared-16k --peer CUSTOM"
    line += f" --random-weights --together --shrink 64 --json {saved} --settings"
    with started("vllm", [*line.split(), json.dumps(settings)], log) as process:
        if process.wait(timeout=1200):
            fail_with(log)
    results = json.loads(saved.read_text())
    assert list(results["skipped"]) == ["first-131000"]
    for times in results["seconds"].values():
        assert {name: len(own) for name, own in times.items()} == {
            "first-8k": 4,
            "decode-32x2k": 4,
            "shared-16k": 1,
        }
    assert "The engines agree on 5 of 5 first tokens" in log.read_text()


def test_vllm_serve_answers(tmp_path):
    model, [[prompt, *_], _] = smollm()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port]
    for name, value in (ON_CPU | CHUNKED).items():
        arguments.append("--" + name.replace("_", "-"))
        arguments += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    body = {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    log, deadline = tmp_path / "log.txt", time.monotonic() + 600
    with started("vllm", arguments, log) as server:
        while "Application startup complete" not in log.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                fail_with(log)
            time.sleep(1)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answer = json.load(without_proxy.open(request, timeout=300))
    assert [answer["choices"][0]["token_ids"]] == greedy(model, [prompt])
