"""What `pagefill bench-vllm` times. Prompts are random tokens, and the same for every engine."""

import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

Prompts = list[list[int]]


class Sample(NamedTuple):
    seconds: float
    tokens: list[int]
    """The first of each answer."""


class Case(NamedTuple):
    kind: str
    """`first` times the first token, `decode` one later step, and `whole` all the answers."""
    samples: int
    lengths: tuple[int, int]
    """The least and the most tokens that a prompt has to itself."""
    requests: int = 1
    prefix: int = 0
    """Tokens that all prompts begin with. A `first` case finds them cached."""
    answer: int = 1

    def shrunk(self, divisor: int) -> "Case":
        least, most = (max(length // divisor, 1) for length in self.lengths)
        requests = max(self.requests // divisor, 1)
        return self._replace(lengths=(least, most), requests=requests, prefix=self.prefix // divisor)

    @property
    def longest(self) -> int:
        return self.prefix + self.lengths[1] + self.answer

    @property
    def cached(self) -> int:
        """The tokens that the cache must hold. Only in a `whole` case may requests wait their turn."""
        return self.longest * (1 if self.kind == "whole" else self.requests)


def _first(length: int, samples: int, prefix: int = 0) -> Case:
    return Case("first", samples, (length, length), prefix=prefix)


def _decode(requests: int, length: int, samples: int) -> Case:
    return Case("decode", samples, (length, length), requests, answer=64)


CASES = {
    "first-64": _first(64, 40),
    "first-512": _first(512, 30),
    "first-2k": _first(2048, 10),
    "first-8k": _first(8192, 4),
    "first-32k": _first(32768, 2),
    "first-131000": _first(131000, 1),
    "first-1k-after-64k": _first(1024, 6, prefix=65536),
    "decode-1x1k": _decode(1, 1024, 4),
    "decode-1x4k": _decode(1, 4096, 4),
    "decode-1x64k": _decode(1, 65536, 2),
    "decode-32x2k": _decode(32, 2048, 4),
    "decode-256x1k": _decode(256, 1024, 2),
    "shared-16k": Case("whole", 1, (100, 300), 64, prefix=16384, answer=128),
    "chat": Case("whole", 1, (200, 4000), 256, answer=128),
}


def samples_of(case: Case, llm: Any, seed: str) -> Iterator[Sample]:
    """Without end. Each but a decode's has new prompts, so that no prefix is cached by accident."""
    draws, vocabulary = random.Random(seed), range(llm.model_config.get_vocab_size())

    def draw(prefix: list[int]) -> Prompts:
        lengths = [draws.randint(*case.lengths) for _ in range(case.requests)]
        return [prefix + draws.choices(vocabulary, k=length) for length in lengths]

    prefix = draws.choices(vocabulary, k=case.prefix)
    prompts = draw(prefix)
    if case.kind == "decode" or (case.kind == "first" and case.samples > 2):  # fills the cache, or warms up
        _generate(llm, prompts, 1)
    while True:
        if case.kind == "decode":
            yield _mean_step(llm, prompts, case.answer)
        else:
            prefix = prefix if case.kind == "first" else draws.choices(vocabulary, k=case.prefix)
            yield _generate(llm, draw(prefix), case.answer)


def _greedy(tokens: int, **others: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **others)


def _generate(llm: Any, prompts: Prompts, tokens: int) -> Sample:
    requests, sampling = [{"prompt_token_ids": ids} for ids in prompts], _greedy(tokens)
    start = time.perf_counter()
    outputs = llm.generate(requests, sampling, use_tqdm=False)
    return Sample(time.perf_counter() - start, [output.outputs[0].token_ids[0] for output in outputs])


def _mean_step(llm: Any, prompts: Prompts, tokens: int) -> Sample:
    """From when every request is decoding until the first one ends."""
    from vllm.sampling_params import RequestOutputKind

    engine, names = llm.llm_engine, [f"{time.monotonic_ns()}-{n}" for n in range(len(prompts))]
    for name, ids in zip(names, prompts, strict=True):
        sampling = _greedy(tokens, output_kind=RequestOutputKind.DELTA)
        engine.add_request(name, {"prompt_token_ids": ids}, sampling)
    begun, stamps, ended = set(), [], False
    while engine.has_unfinished_requests():
        outputs = engine.step()
        begun |= {output.request_id for output in outputs}
        ended = ended or any(output.finished for output in outputs)
        if outputs and len(begun) == len(names) and not ended:
            stamps.append(time.perf_counter())
    steady = stamps[2:]  # steps overlap, so the first ones may come at once
    if len(steady) < 2:
        raise RuntimeError(
            "the requests never decoded together; raise max_num_seqs or max_num_batched_tokens"
        )
    return Sample((steady[-1] - steady[0]) / (len(steady) - 1), [])
