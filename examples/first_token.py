"""Time to first token in transformers, with pagefill's attention and with its own `sdpa`.

    python examples/first_token.py

The model is Llama 3 8B's shape, with random weights and fewer layers, so nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from pagefill.engines.transformers import register

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
VOCABULARY, ATTENTIONS = 1024, ("sdpa", "pagefill")


def padded(lengths, device):
    prompts = [torch.randint(1, VOCABULARY, (length,)) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, 0, "left").to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def first_token(model, attention, inputs):
    """Seconds until the first token's logits are on the host, and those logits."""
    model.set_attn_implementation(attention)
    start = time.perf_counter()
    result = model.generate(
        **inputs, max_new_tokens=1, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    logits = result.logits[0].cpu()
    return time.perf_counter() - start, logits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    batches = ["2048", "8192", "32768", "8192,700,2500,64"]
    parser.add_argument("batches", nargs="*", default=batches, help="each batch's lengths, with commas")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    register()
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = LlamaConfig(
        **SHAPE,
        num_hidden_layers=arguments.layers,
        vocab_size=VOCABULARY,
        pad_token_id=0,
        max_position_embeddings=2**17,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, {arguments.layers} layers, bf16, median of {arguments.repeats} runs taken in turn")
    print(f"{'prompts':>20} {'sdpa, ms':>10} {'pagefill, ms':>13} {'speedup':>8} {'logits differ by':>17}")
    for batch in arguments.batches:
        inputs = padded(map(int, batch.split(",")), device)
        theirs, ours = (first_token(model, attention, inputs)[1] for attention in ATTENTIONS)  # and warm up
        runs = [
            [first_token(model, each, inputs)[0] for each in ATTENTIONS] for _ in range(arguments.repeats)
        ]
        sdpa, pagefill = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
        difference = (ours - theirs).norm() / theirs.norm()
        print(f"{batch:>20} {sdpa:10.1f} {pagefill:13.1f} {sdpa / pagefill:7.2f}x {difference:17.1%}")


if __name__ == "__main__":
    main()
