"""Runs and compiles Triton kernels without a GPU, both in one process. Leave TRITON_INTERPRET unset.

Inside `interpreted()` a Variant's launches run on CPU tensors, and inside `compiled()` they are built for a
named chip, and not run.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

import emulation
from pagefill.jit import recording
from pagefill.jit.triton_kernel import Variant, as_tuple

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _sees_the_language():
    """The interpreter replaces the builtins of those modules that a function's globals hold."""


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 reads a loop's bounds with `int(array)`, which NumPy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _splat(builder, kind, scalar, splat=interpreter.InterpreterBuilder.create_splat):
    """A comparison is labelled with its operands' type, and Triton 3.9 refuses such a mask."""
    is_flag = scalar.data.dtype == np.bool_
    return splat(builder, kind, interpreter.TensorHandle(scalar.data, tl.int1) if is_flag else scalar)


def _scalar(value, kind):
    """With its declared type, which the interpreter would otherwise guess from its size."""
    data = np.array([value], kind)
    dtype = getattr(tl, data.dtype.name)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


@contextlib.contextmanager
def interpreted():
    def run(variant, device, blocks, arguments):
        # The interpreter's own device calls patch the language again each time, and never undo it.
        scope = interpreter._patch_lang(_sees_the_language)
        try:
            given = as_tuple(arguments, _scalar), *variant.parameters("none").values()
            _interpreted(variant.function.fn).run(*given, grid=(blocks,), warmup=False)
        finally:
            scope.restore()

    def call(function, *args, **keywords):
        return _interpreted(function.fn).rewrite()(*args, **keywords)

    with (
        mock.patch.object(Variant, "__call__", run),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", _splat),
        mock.patch.dict(globals(), core=tl.core),
    ):
        yield


@contextlib.contextmanager
def running():
    """Launches run on `DEVICE`: natively on a GPU, else in the interpreter or under `--emulate`."""
    with contextlib.nullcontext() if DEVICE.type == "cuda" else interpreted(), emulation.as_asked():
        yield


@contextlib.contextmanager
def compiled(chip="sm_90"):
    """Yields a list that gains the compiled kernel of each launch. Equal builds have equal `.hash`."""
    built = []
    with mock.patch.object(Variant, "__call__", lambda variant, *_: built.append(variant.compile(chip))):
        yield built


@contextlib.contextmanager
def backend_on_cpu(chip="sm_90", multiprocessors=4):
    """`backend="triton"` takes CPU tensors, and interprets the kernels that it would build for `chip`."""
    from pagefill import backends
    from pagefill.runtime import memo, path_choice

    def forget():
        memo._calls.clear()
        path_choice.setting_for.cache_clear()

    def unavailable(name, device, real=backends._unavailable):
        return None if name == "triton" else real(name, device)

    def inline_asm(self, text, constraints, values, *_):
        assert text.startswith("tanh.approx")
        result = interpreter.TensorHandle(np.tanh(values[0].data), tl.float32)
        return mock.Mock(get_result=lambda _: result)

    forget()
    with (
        interpreted(),
        np.errstate(all="ignore"),
        mock.patch.object(interpreter, "_patch_lang_core", _patch_core),
        mock.patch.object(backends, "_unavailable", unavailable),
        mock.patch.object(recording, "gpu_of", lambda _: recording.Gpu(chip, multiprocessors)),
        mock.patch.multiple(
            interpreter.InterpreterBuilder,
            create_dot=_dot,
            create_inline_asm=inline_asm,
            **dict.fromkeys(("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"), _convert),
        ),
    ):
        try:
            yield
        finally:
            forget()


# The interpreter holds bf16 and FP8 as bits. It multiplies bf16 as integers, and rounds both wrongly.
_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
}


def _patch_core(language, scope, patch=interpreter._patch_lang_core):
    """Its list of types lacks e4m3fnuz."""
    patch(language, scope)
    to_ir = tl.dtype.to_ir
    scope.set_attr(
        tl.dtype, "to_ir", lambda self, builder: self if self.is_fp8e4b8() else to_ir(self, builder)
    )


def _numbers(handle):
    return torch.from_numpy(handle.data.copy()).view(_DTYPES[handle.dtype.scalar.name])


def _convert(builder, source, target, rounding=None):
    result = _numbers(source).float().to(_DTYPES[target.scalar.name])
    bits = result.contiguous().view(torch.uint8).numpy()
    return interpreter.TensorHandle(bits.view(interpreter._get_np_dtype(target)), target.scalar)


def _dot(builder, a, b, addend, *_):
    product = _numbers(a).double() @ _numbers(b).double()
    return interpreter.TensorHandle(product.float().numpy() + addend.data, tl.float32)
