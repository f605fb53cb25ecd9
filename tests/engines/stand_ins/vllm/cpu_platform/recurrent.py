"""The hybrids' recurrent layers, token by token, in place of the operators that vLLM compiles for a CPU."""

import itertools

import torch
from torch.nn.functional import normalize, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.models.qwen3_next import QwenNextMixtureOfExperts
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def by_head(grouped, heads):
    return grouped.repeat_interleave(heads // len(grouped), 0)


def mamba_step(state, x, dt, a, b, c, d):
    """`state` is `[heads, size, state size]`, and `dt`, `a` and `d` have a number for each head."""
    b, c = by_head(b, len(x)), by_head(c, len(x))
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b[:, None])
    return (state * c[:, None]).sum(-1) + d[:, None] * x


def mamba_prefill(out, states, x, dt, a, b, c, d, _gate, starts):
    for state, bounds in zip(states, itertools.pairwise(starts), strict=True):
        for t in range(*bounds):
            out[t] = mamba_step(state, x[t], dt[t], a, b[t], c[t], d)


def mamba_decode(states, x, dt, a, b, c, d, _gate, dt_bias, _softplus, slots, _to, _null, out, *_):
    dt = softplus(dt + dt_bias)[..., 0]
    for t, slot in enumerate(slots.flatten().tolist()):
        out[t] = mamba_step(states[slot], x[t], dt[t], a[:, 0, 0], b[t], c[t], d[:, 0])


def convolve_decode(x, states, weight, bias, activation, slots, *_):
    starts, resumed = torch.arange(len(x) + 1), torch.ones(len(x))
    arguments = x.T, weight, bias, states, starts, slots.flatten(), resumed, activation
    return causal_conv1d.causal_conv1d_fn_cpu(*arguments).T


def gated_delta_rule(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    layer, step = context.no_compile_layers[name], context.attn_metadata[name]
    starts, slots = step.non_spec_query_start_loc, step.non_spec_state_indices_tensor
    resumed = torch.ones(len(slots)) if step.has_initial_state is None else step.has_initial_state
    windows, states = layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.mT
    arguments = mixed_qkv.T, layer.conv1d.weight[:, 0], None, windows, starts, slots, resumed
    [q], [k], [v] = layer.rearrange_mixed_qkv(causal_conv1d.causal_conv1d_fn_cpu(*arguments).T)
    q, k = normalize(q, dim=-1) * q.shape[-1] ** -0.5, normalize(k, dim=-1)
    decay, beta = (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp(), b.sigmoid()
    for slot, old, bounds in zip(slots.tolist(), resumed, itertools.pairwise(starts), strict=True):
        state = states[slot] if old else states[slot].zero_()
        for t in range(*bounds):
            query, key = (by_head(x[t], len(state))[:, None] for x in (q, k))
            state *= decay[t, :, None, None]
            state += (beta[t, :, None] * (v[t] - (state * key).sum(-1)))[..., None] * key
            core_attn_out[t] = (state * query).sum(-1)


torch.ops._C.mamba_chunk_scan_fwd_cpu = mamba_prefill
torch.ops._C.selective_state_update_cpu = mamba_decode
torch.ops._C.causal_conv1d_update_cpu_vec = convolve_decode
gdn_attention.cpu_gdn_attention_core = gated_delta_rule
# Experts need compiled operators too, and vLLM expects a Qwen3-Next to have some.
QwenNextMixtureOfExperts.set_moe_parameters = lambda self: None
