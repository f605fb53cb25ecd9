"""Generates with vLLM: `run_vllm.py JOB.json RESULT.json`. Each round of prompts is one batch."""

import json
import sys
from pathlib import Path

ON_CPU = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def main(job):
    from vllm import LLM, SamplingParams

    engine = LLM(
        job["model"], **ON_CPU | {"skip_tokenizer_init": True, "disable_log_stats": False} | job["settings"]
    )
    sampling = SamplingParams(temperature=0, max_tokens=job["new_tokens"], ignore_eos=True, detokenize=False)
    outputs = [
        output
        for prompts in job["rounds"]
        for output in engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False
        )
    ]

    def total(name):
        return sum(m.value for m in engine.get_metrics() if m.name == f"vllm:spec_decode_num_{name}_tokens")

    return {
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "cached": [output.num_cached_tokens for output in outputs],
        "drafts": total("draft"),
        "accepted_drafts": total("accepted"),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
