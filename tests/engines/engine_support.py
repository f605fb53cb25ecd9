"""Runs an engine in a process of its own, on the CPU and on loopback, and judges it against transformers."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

HERE = Path(__file__).parent
NEW_TOKENS = 12
ENVIRONMENT = {
    # Without the host addresses, both engines probe an outside one to learn their own.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # each of an engine's processes imports thousands of modules
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_USE_CPU_ENGINE": "1",
}
TINY = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 256, "initializer_range": 0.2}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
WINDOWED = {"sliding_window": 9, "attn_logit_softcapping": 1.0}  # for Gemma 2
WINDOWED |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}


@functools.cache
def smollm():
    """The real model's folder, and two rounds of prompts. The second shares a prefix with the first."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    story = "The harbour master wrote down every ship that came in, and every ship that went out. " * 4
    first = [
        story + "The harbour master",
        "The capital of France is",
        "one two three one two four one two three one",
    ]
    return folder, [[encode(text) for text in texts] for texts in (first, [story + "In the morning,"])]


def tiny(folder, family="llama", lengths=(75, 5, 40), **changes):
    """The same for a model with random weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.get_input_embeddings().weight.data /= (
        32  # or a tied model would repeat its input, whatever it attends to
    )
    model.save_pretrained(folder / "model")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in lengths]
    return str(folder / "model"), [prompts, [prompts[0][:-4] + prompts[-1][:9]]]


def greedy(folder, prompts, attention="eager", cache=None):
    """The tokens that transformers gives, with its own attention."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )
    found = []
    for prompt in prompts:
        ids, kept = (
            torch.tensor([prompt]),
            cache() if cache else transformers.DynamicCache(config=model.config),
        )
        found.append([])
        for _ in range(NEW_TOKENS):
            with torch.no_grad():
                ids = model(ids, past_key_values=kept, logits_to_keep=1).logits.argmax(-1)
            found[-1].append(int(ids))
    return found


@contextlib.contextmanager
def started(engine, arguments, log, **variables):
    """A process with the engine's stand-ins, which is ended with all its workers."""
    paths = [HERE / "stand_ins" / engine, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables
    # Otherwise SGLang's ranks meet at a port that is open on every interface.
    environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = log.with_name("ranks").as_uri()
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def fail_with(log):
    pytest.fail(f"{log} ends:\n{log.read_text()[-6000:]}", pytrace=False)


def generate(engine, folder, model, rounds, variables=None, **settings):
    job, result, log = folder / "job.json", folder / "result.json", folder / "log.txt"
    job.write_text(
        json.dumps({"model": model, "rounds": rounds, "new_tokens": NEW_TOKENS, "settings": settings})
    )
    with started(engine, [HERE / f"run_{engine}.py", job, result], log, **variables or {}) as process:
        process.wait(timeout=1200)
    if not result.exists():
        fail_with(log)
    return json.loads(result.read_text())


def check(engine, folder, model, rounds, variables=None, judge=greedy, **settings):
    """Fail unless the tokens are transformers', and the last prompt began with a cached prefix."""
    result = generate(engine, folder, model, rounds, variables, **settings)
    assert result["tokens"] == judge(model, [prompt for prompts in rounds for prompt in prompts])
    assert len({token for tokens in result["tokens"] for token in tokens}) > NEW_TOKENS // 2
    assert result["cached"][-1] >= len(rounds[-1][-1]) // 2
    return result
