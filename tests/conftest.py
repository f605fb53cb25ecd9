"""Fixtures: a test that takes `backend` runs on each backend, and one that takes `path` on each path."""

import collections
import os
from typing import NamedTuple

import pytest
import torch

from interpreted_tests import INTERPRETED, NEVER_INTERPRETED
from pagefill import backends
from sampled_tests import SAMPLED


class Backend(NamedTuple):
    name: str
    device: torch.device


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only a quarter of the slowest tests' cases")
    parser.addoption(
        "--interpret",
        metavar="CHIP",
        help="without a GPU, interpret all the triton backend's tests, as built for CHIP",
    )
    parser.addoption(
        "--emulate",
        choices=["gfx90a", "gfx942", "gfx950"],
        help="likewise, but execute that chip's machine code in the emulator, for every Triton kernel",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist's workers already fill the cores
    # The GPU tests spend most of a first run on builds, so those are kept, but not among the user's own.
    os.environ.setdefault("PAGEFILL_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))
    if chip := config.getoption("emulate"):
        if config.getoption("interpret") or torch.cuda.is_available():
            raise pytest.UsageError("--emulate cannot go with --interpret, nor with a GPU in sight")
        import emulation

        emulation.asked = config.option.interpret = chip


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        name = item.callspec.params.get("backend") if "backend" in fixtures else "cpu"
        interpreted = name == "triton" and not torch.cuda.is_available() and _is_interpreted(config, item)
        plans_on_gpu = item.path.parent.name == "planner" and torch.cuda.is_available()
        if "gpu" in fixtures or plans_on_gpu or (name != "cpu" and not interpreted):
            item.add_marker(pytest.mark.gpu)
    if config.getoption("sample"):
        _skip_all_but_a_sample(items)


def _skip_all_but_a_sample(items):
    """Cases for a GPU, and those in INTERPRETED, are all kept."""
    counts = collections.Counter()
    for item in items:
        name = item.nodeid.rpartition("/")[2]
        function = name.partition("[")[0]
        if function in SAMPLED and name not in INTERPRETED and not item.get_closest_marker("gpu"):
            if counts[function] % 4:
                item.add_marker(pytest.mark.skip(reason="not in the sample; `make test-all` runs it"))
            counts[function] += 1


def _is_interpreted(config, item):
    if config.getoption("interpret"):
        return item.path.name not in NEVER_INTERPRETED
    return item.nodeid.rpartition("/")[2] in INTERPRETED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        raise pytest.skip.Exception("PyTorch sees no GPU")


@pytest.fixture
def gpu():
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def interpreter(request):
    pytest.importorskip("triton")
    import emulation
    from triton_support import backend_on_cpu

    with backend_on_cpu(request.config.getoption("interpret") or "sm_90"), emulation.as_asked():
        yield


@pytest.fixture(params=["cpu", "hopper", "triton"])
def backend(request):
    if request.param == "cpu":
        return Backend("cpu", torch.device("cpu"))
    if request.param == "triton" and not torch.cuda.is_available():
        request.getfixturevalue("interpreter")
        return Backend("triton", torch.device("cpu"))
    if why := backends.status()[request.param]:
        pytest.skip(f"the {request.param} backend cannot run: {why}")
    return Backend(request.param, request.getfixturevalue("gpu"))


@pytest.fixture(params=["direct", "gather"])
def path(request):
    return request.param
