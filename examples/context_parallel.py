"""Context parallelism: each rank keeps some pages of a long request, and `merge` joins their results.

    python examples/context_parallel.py

This starts two ranks, on two GPUs if there are that many and otherwise on the CPU.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import pagefill
import pagefill.reference

RANKS, PAGE_SIZE = 2, 16
TOKENS, NEW_TOKENS, Q_HEADS, KV_HEADS, HEAD_SIZE = 3000, 200, 8, 2, 128


def sharded_attention(q, k_cache, v_cache, positions, own_positions):
    """Causal attention of queries at `positions`, where this rank has the keys at `own_positions`."""
    # A rank's keys are in order, so each query sees a leading run of them.
    stops = torch.searchsorted(own_positions, positions, right=True)
    ranges = torch.stack([torch.zeros_like(stops), stops], 1)
    table = [list(range(len(k_cache)))]
    batch = pagefill.Batch.from_block_table([0, len(q)], table, [len(own_positions)], key_ranges=ranges)
    out, lse = pagefill.attention(q, k_cache, v_cache, batch, return_lse=True)

    outs, lses = ([torch.empty_like(part) for _ in range(dist.get_world_size())] for part in (out, lse))
    dist.all_gather(outs, out)
    dist.all_gather(lses, lse)
    return pagefill.merge(outs, lses)[0]


def run_rank(rank, meeting_place):
    on_gpus = torch.cuda.device_count() >= RANKS
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", meeting_place, world_size=RANKS, rank=rank)

    torch.manual_seed(0)  # every rank has the same activations
    q = torch.randn(NEW_TOKENS, Q_HEADS, HEAD_SIZE).to(device, torch.bfloat16)
    k, v = torch.randn(2, TOKENS, KV_HEADS, HEAD_SIZE).to(device, torch.bfloat16)

    # Pages are dealt out in turn.
    positions = torch.arange(TOKENS, device=device)
    own = positions[positions // PAGE_SIZE % RANKS == rank]
    k_cache, v_cache = k.new_empty(2, -(-len(own) // PAGE_SIZE), PAGE_SIZE, KV_HEADS, HEAD_SIZE)
    pagefill.write_kv(k[own], v[own], k_cache, v_cache, torch.arange(len(own)))
    out = sharded_attention(q, k_cache, v_cache, positions[-NEW_TOKENS:], own)

    exact = pagefill.reference.attention(q, k, v, pagefill.Batch.from_varlen([0, NEW_TOKENS], [0, TOKENS]))
    error = (out - exact).norm() / exact.norm()
    print(f"rank {rank} holds {len(own)} of {TOKENS} keys; relative error {error:.4f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "ranks").as_uri(),), RANKS)
