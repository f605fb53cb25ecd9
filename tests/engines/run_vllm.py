"""Runs vLLM: `run_vllm.py JOB.json RESULT.json`. Each round of prompts is one batch.

A prompt is a list of tokens, or those under "tokens" with the .npy file of an "image" or of "audio".
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ON_CPU = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def request(prompt):
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if "image" in prompt:
        image = Image.fromarray(np.load(prompt["image"]))
        return {"prompt_token_ids": prompt["tokens"], "multi_modal_data": {"image": image}}
    audio = {"prompt": "", "multi_modal_data": {"audio": (np.load(prompt["audio"]), 16000)}}
    return {"encoder_prompt": audio, "decoder_prompt": request(prompt["tokens"])}


def main(job):
    from vllm import LLM, SamplingParams

    engine = LLM(
        job["model"], **ON_CPU | {"skip_tokenizer_init": True, "disable_log_stats": False} | job["settings"]
    )
    rounds = [list(map(request, prompts)) for prompts in job["rounds"]]
    if pooler := job["settings"].get("pooler_config"):
        outputs = [out for batch in rounds for out in engine.encode(batch, pooling_task=pooler["task"])]
        return {"pooled": [output.outputs.data.tolist() for output in outputs]}
    sampling = SamplingParams(temperature=0, max_tokens=job["new_tokens"], ignore_eos=True, detokenize=False)
    outputs = [output for batch in rounds for output in engine.generate(batch, sampling, use_tqdm=False)]

    def total(name):
        return sum(m.value for m in engine.get_metrics() if m.name == f"vllm:spec_decode_num_{name}_tokens")

    return {
        "prompts": [output.prompt_token_ids for output in outputs],
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "cached": [output.num_cached_tokens for output in outputs],
        "default_block_size": engine.llm_engine.vllm_config.cache_config.DEFAULT_BLOCK_SIZE,
        "drafts": total("draft"),
        "accepted_drafts": total("accepted"),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
