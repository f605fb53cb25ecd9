"""Generates with SGLang: `run_sglang.py JOB.json RESULT.json`. Each round of prompts is one batch."""

import json
import os
import sys
from pathlib import Path

import torch
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

ON_CPU = {
    "attention_backend": "pagefill",
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "max_total_tokens": 2048,
    "skip_tokenizer_init": True,
}

torch.cuda.synchronize = lambda *_: None  # DeepSeek's draft model calls it on any device
rotated = RotaryEmbedding.forward_native


def rotate(self, positions, q, k, *others, **keywords):
    """As the compiled operator does. Llama 4 drops the result, and an idle rank has no tokens."""
    if len(positions):
        for old, new in zip((q, k), rotated(self, positions, q, k, *others, **keywords), strict=True):
            old.copy_(new)
    return q, k


RotaryEmbedding.forward_native = rotate

if os.environ.get("FROZEN_DRAFT"):  # SGLang's processes all run this
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # With any backend, SGLang's scheduler for the CPU passes this worker a keyword that it lacks.
    HookRegistry.register(
        "sglang.srt.speculative.frozen_kv_mtp_worker_v2.FrozenKVMTPWorkerV2.forward_batch_generation",
        lambda forward, worker, batch, pp_proxy_tensors: forward(worker, batch),
        HookType.AROUND,
    )

if os.environ.get("INDEXER"):
    import sglang_indexer

    sglang_indexer.stand_in()


def main(job):
    """Two settings are ours: `image` is every prompt's embedded image, and `rank` takes all prompts."""
    import sglang

    settings = ON_CPU | job["settings"]
    image, rank = settings.pop("image", None), settings.pop("rank", None)
    engine = sglang.Engine(model_path=job["model"], **settings)
    if settings.get("is_embedding"):
        outputs = [output for prompts in job["rounds"] for output in engine.encode(input_ids=prompts)]
        return {"embeddings": [output["embedding"] for output in outputs]}

    def generate(prompts):
        sampling = {"temperature": 0, "max_new_tokens": job["new_tokens"], "ignore_eos": True}
        images = image and [
            [{"format": "precomputed_embedding", "feature": torch.tensor(image)}] for _ in prompts
        ]
        return engine.generate(
            input_ids=prompts, image_data=images, sampling_params=sampling, routed_dp_rank=rank
        )

    outputs = [output for prompts in job["rounds"] for output in generate(prompts)]
    passes = [output["meta_info"].get("spec_verify_ct", job["new_tokens"] - 1) for output in outputs]
    return {
        "tokens": [output["output_ids"] for output in outputs],
        "cached": [output["meta_info"]["cached_tokens"] for output in outputs],
        "accepted_drafts": sum(job["new_tokens"] - 1 - count for count in passes),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
