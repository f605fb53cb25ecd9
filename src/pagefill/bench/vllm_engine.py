"""A vLLM engine in a process of its own, which takes samples of cases when it is asked to."""

import importlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from pagefill.bench.vllm_cases import Case, Sample, samples_of


class EngineFailed(Exception):
    pass


class Started(NamedTuple):
    seconds: float
    """After vLLM's import."""
    backends: str
    chip: str
    release: str
    max_length: int
    cache_tokens: int | None


class Engine:
    """It imports vLLM at once, and takes no GPU memory before `start`."""

    def __init__(self, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self._pipe, theirs) = name, context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs])
        self._process.start()
        theirs.close()

    def start(self, settings: dict[str, Any]) -> None:
        self._pipe.send(settings)

    def started(self) -> Started:
        started: Started = self._answer()
        return started

    def sample(self, name: str, case: Case) -> Sample:
        self._pipe.send((name, case))
        sample: Sample = self._answer()
        return sample

    def close(self) -> None:
        self._pipe.close()
        self._process.join()

    def _answer(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            answer = "its process ended"
        if isinstance(answer, str):
            raise EngineFailed(f"the {self.name} engine failed: {answer}")
        return answer


def _serve(pipe: Connection) -> None:
    os.dup2(2, 1)  # vLLM logs to standard output, which is for the results
    llm = None
    try:
        vllm = importlib.import_module("vllm")
        make, settings = vllm.LLM, pipe.recv()
        start = time.perf_counter()
        llm = make(**settings, worker_extension_cls=f"{__name__}.WorkerExtension")
        seconds, cache = time.perf_counter() - start, llm.llm_engine.vllm_config.cache_config
        if settings.get("load_format") == "dummy":
            llm.collective_rpc("redraw_weights")
        backends, chip = llm.collective_rpc("describe_attention")[0]
        limits = llm.model_config.max_model_len, cache.kv_cache_size_tokens
        pipe.send(Started(seconds, backends, chip, vllm.__version__, *limits))
        running: dict[str, Iterator[Sample]] = {}
        while True:
            name, case = pipe.recv()
            pipe.send(next(running.setdefault(name, samples_of(case, llm, name))))
    except (EOFError, ConnectionError):  # the command is done with this engine
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()


class WorkerExtension:
    """vLLM mixes this into its workers."""

    def redraw_weights(self: Any) -> None:
        """Dummy weights are under 0.001, which makes every score zero and every softmax flat."""
        generator = torch.Generator(self.device).manual_seed(0)
        for weight in self.get_model().parameters():
            if weight.is_floating_point() and weight.itemsize > 1:
                weight.data.fill_(1) if weight.dim() < 2 else weight.data.normal_(
                    0, 0.02, generator=generator
                )

    def describe_attention(self: Any) -> tuple[str, str]:
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        names = {
            layer.get_attn_backend().get_name() for layer in layers if hasattr(layer, "get_attn_backend")
        }
        chip = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        return " and ".join(sorted(names)), chip
