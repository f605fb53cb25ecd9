"""Generates with SGLang: `run_sglang.py JOB.json RESULT.json`. Each round of prompts is one batch."""

import json
import sys
from pathlib import Path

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


def main(job):
    import sglang

    engine = sglang.Engine(model_path=job["model"], **ON_CPU | job["settings"])
    sampling = {"temperature": 0, "max_new_tokens": job["new_tokens"], "ignore_eos": True}
    outputs = [
        output
        for prompts in job["rounds"]
        for output in engine.generate(input_ids=prompts, sampling_params=sampling)
    ]
    passes = [output["meta_info"].get("spec_verify_ct", job["new_tokens"] - 1) for output in outputs]
    return {
        "tokens": [output["output_ids"] for output in outputs],
        "cached": [output["meta_info"]["cached_tokens"] for output in outputs],
        "accepted_drafts": sum(job["new_tokens"] - 1 - count for count in passes),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
