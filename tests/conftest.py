"""Fixtures: a test that takes `backend` runs on each backend, and one that takes `path` on each path."""

import os
import shutil
import tempfile
from typing import NamedTuple

import pytest
import torch

from pagefill import backends


class Backend(NamedTuple):
    name: str
    device: torch.device


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist's workers already fill the cores
    if not os.environ.get("PAGEFILL_CACHE_DIR"):  # workers inherit it, and so share their builds
        folder = os.environ["PAGEFILL_CACHE_DIR"] = tempfile.mkdtemp(prefix="pagefill-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_gpu_backend = (
            "backend" in getattr(item, "fixturenames", ()) and parameters.get("backend") == "hopper"
        )
        if on_gpu_backend or "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        raise pytest.skip.Exception("PyTorch sees no GPU")


@pytest.fixture
def gpu():
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "hopper"])
def backend(request):
    if request.param == "cpu":
        return Backend("cpu", torch.device("cpu"))
    if why := backends.status()[request.param]:
        pytest.skip(f"the {request.param} backend cannot run: {why}")
    return Backend(request.param, request.getfixturevalue("gpu"))


@pytest.fixture(params=["direct", "gather"])
def path(request):
    return request.param
