"""What the tests of the public calls and their small kernels share."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from pagefill.kv import on_cpu
from pagefill.planner.host import CpuPlanner
from pagefill.runtime import write
from pagefill.spec.cache import as_bits
from pagefill.spec.call import describe_call
from pagefill.spec.options import DEFAULTS

# Tests marked with this run on PyTorch's operators, in Triton's interpreter, and on a GPU.
everywhere = pytest.mark.parametrize(
    "where", ["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def counting_plans(device):
    if device.type == "cpu":
        return counting(CpuPlanner, "plan")
    from pagefill.planner.pipeline import Pipeline

    return counting(Pipeline, "__call__")


@contextlib.contextmanager
def triton_on_cpu():
    """Public calls on CPU tensors launch the GPU's kernels."""
    pytest.importorskip("triton")
    from pagefill.kv import on_gpu

    kernels = {name: getattr(on_gpu, name) for name in on_gpu.__all__}
    with mock.patch.multiple(on_cpu, create=True, **kernels), mock.patch.object(write, "_writes", {}):
        yield


@contextlib.contextmanager
def running(where):
    """Yields the device for one of `everywhere`'s places."""
    if where != "interpreter":
        yield torch.device("cuda", torch.cuda.current_device()) if where == "gpu" else torch.device("cpu")
        return
    with triton_on_cpu():
        import emulation
        from triton_support import interpreted

        with interpreted(), emulation.as_asked(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, on NaN and infinities
            yield torch.device("cpu")


def problem_of(call, table, **given):
    return describe_call(call.q, call.k_cache, call.v_cache, table, DEFAULTS._replace(**given), None)[0]


def problem_for(layer):
    """Of one of `warm`'s layers."""
    call = layer.example()
    tensors, table = [call.pop(name) for name in ("q", "k_cache", "v_cache")], call.pop("batch")._table
    out = call.pop("out")
    return describe_call(*tensors, table, DEFAULTS._replace(**call), out)[0]


def moved(tensor, device):
    """With its strides, and the gaps between its elements."""
    memory = torch.empty(0, dtype=torch.int8).set_(tensor.untyped_storage()).to(device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def by_slot(k_cache, v_cache):
    """Copies of K and V as `[slots, H, size]` on the host, from any layout."""
    k, v = k_cache.cpu(), v_cache.cpu()
    if k.dim() == 5:
        k, v = k.permute(0, 3, 1, 2, 4).flatten(3), v.permute(0, 2, 4, 1, 3).flatten(1, 2)
    return k.flatten(0, -3).clone(), v.flatten(0, -3).clone()


def assert_same(found, wanted):
    """Bit for bit, except that any NaN will do for another."""
    found, wanted = found.cpu(), wanted.cpu()
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    same = (as_bits(found) == as_bits(wanted)) | (found.float().isnan() & wanted.float().isnan())
    assert same.all(), f"{int((~same).sum())} differ, first at {(~same).nonzero()[0].tolist()}"
