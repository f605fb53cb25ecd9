"""The builds that a plugin's calls would need on a GPU, and those that `warm --engine` makes."""

import json

import torch

import pagefill
from compat_support import HEADS, Q_HEADS, SIZE
from pagefill.cli import main, warm
from pagefill.jit import recording
from pagefill.spec.table import Table

LLAMA = {"num_attention_heads": Q_HEADS, "num_key_value_heads": HEADS, "head_dim": SIZE, "dtype": "bfloat16"}


def builds_of(calls):
    """By what each is made from, since a name does not say all of it."""
    jobs = {}
    for call in calls:
        for gathers, quantises in (False, False), (True, False), (False, True):
            with recording.into(recording.Recording(recording.Gpu("sm_90", 132), gathers, jobs, quantises)):
                call()
    return set(jobs)


def on_meta(value):
    if isinstance(value, pagefill.Batch):
        return pagefill.Batch(Table._make(map(on_meta, value._table)))
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def warmed_for(engine, folder, monkeypatch, config, flags=""):
    (folder / "config.json").write_text(json.dumps(config))
    builds = set()
    monkeypatch.setattr(warm, "jobs_of", lambda calls, gpu: builds.update(builds_of(calls)) or [])
    assert main(f"warm --engine {engine} --chip sm_90 --config {folder} {flags}".split()) == 0
    return builds
