"""Runs and compiles Triton kernels without a GPU, both in one process. Leave TRITON_INTERPRET unset.

Kernels stay ordinary `triton.jit` functions. Inside `interpreted()` their launches run on CPU tensors, and
inside `compiled()` they are built for a named chip, with the types of the real arguments, and not run.
"""

import contextlib
import functools
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

SM_90 = GPUTarget("cuda", 90, 32)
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


@contextlib.contextmanager
def interpreted():
    def run(kernel, *args, **keywords):
        # The interpreter's own device calls patch the language again each time, and never undo it.
        scope = interpreter._patch_lang(_sees_the_language)
        try:
            return _interpreted(kernel.fn).run(*args, **keywords)
        finally:
            scope.restore()

    def call(function, *args, **keywords):
        return _interpreted(function.fn).rewrite()(*args, **keywords)

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.dict(globals(), core=tl.core),
    ):
        yield


def running():
    """Launches run on `DEVICE`: natively on a GPU, else in the interpreter."""
    return contextlib.nullcontext() if DEVICE.type == "cuda" else interpreted()


@contextlib.contextmanager
def compiled(target=SM_90):
    """Yields a list that gains the compiled kernel of each launch. Equal builds have equal `.hash`."""
    backend = make_backend(target)
    built = []

    def run(kernel, *args, grid, warmup, **keywords):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, attributes = kernel._pack_args(
            backend, keywords, *bind(*args, **keywords)
        )
        source = ASTSource(kernel, signature, constants, attributes)
        built.append(triton.compile(source, target=target, options=options.__dict__))

    with mock.patch.object(JITFunction, "run", run):
        yield built
