"""What first calls cost: in a new process with empty kernel caches, then in another with those it left."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import pagefill
from pagefill.bench.inputs import make_inputs
from pagefill.bench.results import Result
from pagefill.bench.settings import Settings
from pagefill.bench.setups import Workload
from pagefill.bench.timing import synchronize
from pagefill.bench.workloads import WORKLOADS

_PATIENCE_SECONDS = 180


def measure(workload: Workload, settings: Settings, result: Result) -> None:
    command = [sys.executable, "-m", __name__, workload.name, settings.backend, str(settings.device)]
    paths = str(Path(pagefill.__file__).parents[1]), os.environ.get("PYTHONPATH")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "PAGEFILL_CACHE_DIR": f"{folder}/pagefill",
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "PAGEFILL_NO_JIT": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        for state in ("cold", "cached"):
            child = subprocess.run(
                command, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
            )
            if child.returncode:
                raise RuntimeError(f"the {state} process failed: {child.stderr[-400:]}")
            first, further = json.loads(child.stdout.splitlines()[-1])
            result.figures[f"one attention kernel, {state}, ms"] = further
            result.figures[f"a process's first call, {state}, ms"] = first


def _first_call_ms(name: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    inputs = make_inputs(replace(WORKLOADS[name].setup, q_dtype=dtype, kv_dtype=dtype), device)
    synchronize(device)
    started = time.perf_counter()
    pagefill.attention(inputs.q, *inputs.caches, inputs.batch(), backend=backend)
    synchronize(device)
    return (time.perf_counter() - started) * 1e3


if __name__ == "__main__":
    # The first call starts the compilers and needs the planner too. The second needs one more kernel alone.
    _name, _backend, _device = sys.argv[1:]
    _dtypes = torch.float16, torch.bfloat16
    print(json.dumps([_first_call_ms(_name, _backend, torch.device(_device), dtype) for dtype in _dtypes]))
