"""`--config` for the commands that run a model's layers: each kind as one GPU has it."""

import argparse

import torch

from pagefill.bench.setups import Setup
from pagefill.cli import common
from pagefill.cli.model_config import HELP, Attention, read_attention
from pagefill.errors import PagefillError, refusal


def add_arguments(parser: argparse.ArgumentParser, purpose: str) -> None:
    add = parser.add_argument_group("a model's layers", purpose).add_argument
    add("--config", metavar="MODEL", help=HELP)
    add("--tp", type=common.positive, metavar="N", help="the GPUs that share the heads; default: 1")


def layers_of(arguments: argparse.Namespace) -> dict[str, Setup]:
    """By a name for each kind, with no requests yet. Without `--config` there are none."""
    if arguments.config is None:
        if arguments.tp:
            raise PagefillError("--tp needs --config, whose heads it shares out")
        return {}
    layers: dict[str, Setup] = {}
    for layer in read_attention(arguments.config):
        name = "latent-" * layer.latent + (
            "sliding" if layer.window else "chunked" if layer.chunk else "full"
        )
        layers[f"{name}{len(layers) + 1}" if name in layers else name] = _setup(layer, arguments.tp or 1)
    return layers


def _setup(layer: Attention, tp: int) -> Setup:
    heads, kv_heads, dtype = layer.q_heads, layer.kv_heads, getattr(torch, layer.dtype)
    if heads % kv_heads:
        raise refusal("--config's count of query heads", heads, f"a multiple of its {kv_heads} KV heads")
    if heads % tp or (kv_heads % tp and tp % kv_heads):
        raise refusal("--tp", tp, f"a count that shares out {heads} query and {kv_heads} KV heads evenly")
    if layer.chunk and not layer.causal:
        raise PagefillError("--config has chunked layers that are not causal, which cannot be run from here")
    return Setup(
        (),
        heads // tp,
        max(kv_heads // tp, 1),
        head_size=layer.head_size,
        value_size=layer.value_size,
        latent=layer.latent,
        q_dtype=dtype,
        kv_dtype=dtype,
        window=layer.window[0] + 1 if layer.window else None,
        chunk=layer.chunk,
        causal=layer.causal,
        softcap=layer.softcap,
        alibi=layer.alibi,
        sink_logits=layer.sink_logits,
    )
