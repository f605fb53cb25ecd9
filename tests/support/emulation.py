"""Runs pagefill's Triton kernels as an AMD chip's machine code, in the emulator, on CPU tensors."""

import contextlib
import gc
from unittest import mock

import torch

import emulator
from api_support import triton_on_cpu
from pagefill.jit.triton_kernel import Variant, as_tuple

asked = None
"""The chip that `--emulate` names."""


@contextlib.contextmanager
def emulated(chip, but=()):
    """Yields a list that gains the name of each kernel that runs. Those in `but` are launched as before."""
    ran, launch = [], Variant.__call__

    def run(variant, device, blocks, arguments):
        name = variant.function.__name__
        if name in but:
            return launch(variant, device, blocks, arguments)
        given = as_tuple(arguments), *variant.parameters(chip).values()
        emulator.Kernel.of(variant.compile(chip)).launch((blocks,), given, _live_storages())
        ran.append(name)

    with triton_on_cpu(), mock.patch.object(Variant, "__call__", run):
        yield ran


def as_asked():
    """Inside the interpreter, whose place the emulator then takes under `--emulate`."""
    return emulated(asked) if asked else contextlib.nullcontext()


def _live_storages():
    """A kernel is given bare addresses. So one of a tensor that has been freed is a fault."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return [x.untyped_storage() for x in tensors if x.is_cpu and torch._C._has_storage(x)]
