"""Attends on the CPU, then has a worker do the same with the used batch: `worker_script.py METHOD DEVICE`."""

import multiprocessing
import sys

import torch

import pagefill
from case_bounds import faults
from cases import Case, build


def work(call, batch, device):
    q, k_cache, v_cache = (x.to(device) for x in (call.q, call.k_cache, call.v_cache))
    out, expected = pagefill.attention(q, k_cache, v_cache, batch).cpu(), call.expected()
    print("differs" if faults(out, expected.out, expected.out_bound).any() else "agrees", flush=True)


if __name__ == "__main__":
    method, device = sys.argv[1:]
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    call = build(Case(), "cpu")
    batch = call.batch()
    for path in ("direct", "gather"):
        pagefill.attention(call.q, call.k_cache, call.v_cache, batch, path=path)
    worker = multiprocessing.get_context(method).Process(target=work, args=(call, batch, device), daemon=True)
    worker.start()
    worker.join(200)
    sys.exit(worker.exitcode != 0)
