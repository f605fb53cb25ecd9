"""Direct launches against Triton's ordinary ones, with real builds and a stand-in for the GPU's driver."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

import triton_support  # noqa: E402
from pagefill.jit import triton_launcher  # noqa: E402
from pagefill.spec.cache import as_bits  # noqa: E402


def fill(target, source, steps, count: tl.int32, value, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    if source is not None:
        value = tl.load(source + index * steps[0], index < count)
    tl.store(target + index * steps[1], value, index < count)


def new_kernel():
    return triton.jit(fill, do_not_specialize=["count"])


@contextlib.contextmanager
def stand_in(target=triton_support.SM_90):
    """Yields a GPU whose `launches` gain the grid, stream, function, metadata and arguments of each."""
    gpu, handles = SimpleNamespace(device=0, stream=5, launches=[]), itertools.count(1)

    def launch(*given):
        arguments = (x.data_ptr() if isinstance(x, torch.Tensor) else x for x in given[9:])
        gpu.launches.append((*given[:6], *arguments))

    driver = SimpleNamespace(
        get_current_device=lambda: gpu.device,
        get_current_stream=lambda device: gpu.stream,
        get_current_target=lambda: target,
        launcher_cls=lambda *_: launch,
        utils=SimpleNamespace(load_binary=lambda *_: (1, next(handles), 0, 0, 1024)),
    )
    current = {
        "_cuda_getDevice": driver.get_current_device,
        "_cuda_getCurrentRawStream": driver.get_current_stream,
    }
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("triton.compiler.compiler.max_shared_mem", lambda device: 2**18),
        mock.patch.multiple(torch._C, create=True, **current),
    ):
        yield gpu


def counted(kernel):
    """Counts the kernel's ordinary launches."""
    kernel.add_pre_run_hook(hook := mock.Mock())
    return hook


@pytest.mark.parametrize("target", [triton_support.SM_90, GPUTarget("hip", "gfx942", 64)], ids=str)
def test_each_launch_takes_the_build_that_triton_would(target):
    kernel, x = new_kernel(), torch.zeros(64)
    plain = {"target": x, "source": None, "steps": (2, 2), "count": 3, "value": 2, "BLOCK": 16}
    changes = [
        {}, {"target": x[1:]}, {"target": x.half()}, {"target": torch.empty(2**31, dtype=torch.int8)},
        {"target": x.char()}, {"source": x}, {"steps": (2, 1)}, {"steps": (2, 16)}, {"count": 1},
        {"count": 16}, {"value": 1}, {"value": 2**40 + 2}, {"value": 2.0}, {"BLOCK": 32},
    ]  # fmt: skip
    launch, ordinary = triton_launcher.Launcher(kernel, num_warps=2), counted(kernel)
    with stand_in(target) as gpu:
        for gpu.stream, gpu.device, change in itertools.product((5, 6), (0, 1), changes):
            arguments = (plain | change).values()
            ordinary.reset_mock()
            launch(3, *arguments, depth=2)
            assert gpu.stream == 5 or not ordinary.called
            kernel[3, 2](*arguments, num_warps=2)
            assert gpu.launches[-2] == gpu.launches[-1]


def test_a_series_follows_its_leading_tensors():
    kernel, x, rest = new_kernel(), torch.zeros(64), ((2, 2), 3, 2, 16)
    series, ordinary = (
        triton_launcher.Series(triton_launcher.Launcher(kernel), 3, as_bits, *rest),
        counted(kernel),
    )
    pairs = [(x, None), (x[4:], None), (x[1:], None), (x, x), (x.to(torch.float8_e4m3fnuz), None)]
    with stand_in() as gpu:
        for gpu.stream, gpu.device, (target, source) in itertools.product((5, 6, 7), (0, 1), pairs):
            ordinary.reset_mock()
            series(target, source)
            assert gpu.stream == 5 or not ordinary.called
            kernel[(3,)](as_bits(target), None if source is None else as_bits(source), *rest)
            assert gpu.launches[-2] == gpu.launches[-1]


def test_launches_are_ordinary_when_interpreted_hooked_or_on_another_triton():
    kernel, x = new_kernel(), torch.zeros(4)
    launch, ordinary, arguments = (
        triton_launcher.Launcher(kernel),
        counted(kernel),
        (x, None, (2, 1), 3, 2, 16),
    )
    with stand_in():
        with mock.patch.object(triton_launcher, "_KNOWN", False):
            launch(1, *arguments)
            launch(1, *arguments)
        launch(1, *arguments)
        with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [mock.Mock()]):
            launch(1, *arguments)
        assert ordinary.call_count == 4
        with triton_support.interpreted():
            launch(1, *arguments)
    assert x.tolist() == [2, 2, 2, 0]
