"""Runs an engine in a process of its own, on the CPU and on loopback, and judges it against transformers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine_models import NEW_TOKENS, greedy

HERE = Path(__file__).parent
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


def check(engine, folder, model, rounds, judge=greedy, variables=None, **settings):
    """Fail unless the tokens are transformers', and the last prompt began with a cached prefix."""
    result = generate(engine, folder, model, rounds, variables, **settings)
    assert result["tokens"] == judge(model, [prompt for prompts in rounds for prompt in prompts])
    assert len({token for tokens in result["tokens"] for token in tokens}) > NEW_TOKENS // 2
    assert result["cached"][-1] >= len(rounds[-1][-1]) // 2
    return result
