"""Lets SGLang run on a CPU, without its compiled parts. Python runs this at the start of each process."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch

# SGLang imports torchvision, whose operators do not load beside a CPU build of torch.
sys.path.append(str(Path(sys.prefix, "sglang-only")))
for operator in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )

# SGLang would import hundreds of models at each start.
USED = (
    "bert",
    "deepseek_nextn",
    "deepseek_v2",
    "exaone4",
    "gemma",
    "gpt_oss",
    "llama",
    "mimo",
    "transformers",
)
MODELS = Path(importlib.util.find_spec("sglang").origin).with_name("srt").glob("models/*.py")
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(m.stem for m in MODELS if not m.stem.startswith(USED))


def assign_extend_cache_locs_cpu(rows, table, starts, stops, out, _width):
    slots = torch.cat([table[row, start:stop] for row, start, stop in zip(rows, starts, stops, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(rows, table, starts, out, width, branches, steps):
    assign_extend_cache_locs_cpu(rows, table, starts, starts + branches * steps, out, width)


def assign_req_to_token_pool_cpu(rows, table, starts, stops, slots, _width):
    counts = (stops - starts).tolist()
    for row, start, own in zip(rows, starts, slots[: sum(counts)].split(counts), strict=True):
        table[row, start : start + len(own)] = own


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    kept = slots[accepted[accepted >= 0]]
    out[: len(kept)] = kept


def fill_bonus_tokens_cpu(tokens, counts, out, stride):
    out[:] = tokens.flatten()[torch.arange(len(counts)) * stride + counts - 1]


def build_tree_kernel_efficient_cpu(*arguments):
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*arguments)


def verify_tree_greedy_cpu(**tensors):
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(*tensors.values())


def reconstruct_indices_from_tree_mask(*arguments):
    from sglang.kernels.ops.speculative.reconstruct_tree import reconstruct_indices_from_tree_mask_triton

    reconstruct_indices_from_tree_mask_triton(*arguments)


def gemma_qkv_rmsnorm_cpu(q, k, v, q_weight, k_weight, head_dim, eps, **_):
    for tensor, weight in ((q, q_weight), (k, k_weight), (v, None)):
        if tensor is not None:
            heads = tensor.unflatten(-1, (-1, head_dim))
            heads.copy_(torch.rms_norm(heads, [head_dim], weight, eps))


def gemma_rmsnorm_residual_scalar_cpu(states, weight, residual, scalar, eps):
    return (torch.rms_norm(states, weight.shape, weight, eps) + residual) * scalar


class Kernels(types.ModuleType):
    """Any part of `sgl_kernel`: it has the functions above, and all others raise when called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return globals().get(name) or Kernels(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise NotImplementedError(f"{self.__name__} has no stand-in")


class Finder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Kernels(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
# Gemma 4 looks these up as it is imported.
for operator in (
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
):
    setattr(torch.ops.sgl_kernel, operator, getattr(Kernels("sgl_kernel"), operator))
