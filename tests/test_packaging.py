"""The wheel holds all that pagefill needs, and asks for nothing of one GPU maker's."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import pagefill

ROOT = Path(__file__).parents[1]
LITTER = shutil.ignore_patterns("__pycache__", "*.egg-info")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the project, and its wheel unpacked as an installer would."""
    pytest.importorskip("setuptools", minversion="77")
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "src", project / "src", ignore=LITTER)
    for file in (ROOT / "pyproject.toml", ROOT / "LICENSE", *ROOT.glob("README*")):
        shutil.copy(file, project)
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=project, check=True)
    (wheel,) = project.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return project, site


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_every_source_is_inside(built):
    project, site = built
    sources = files(project / "src/pagefill")
    assert Path("backends/hopper/csrc/attend.cu") in sources
    assert sources - files(site / "pagefill") == set()


def test_the_wheel_has_the_packages_version(built):
    (wheel,) = importlib.metadata.distributions(path=[str(built[1])])
    assert wheel.version == pagefill.__version__


def test_a_plain_install_leaves_the_gpus_packages_to_torch(built):
    """So an install beside a ROCm build of torch pulls nothing of NVIDIA's."""
    (wheel,) = importlib.metadata.distributions(path=[str(built[1])])
    needed = [Requirement(line) for line in wheel.requires if "extra ==" not in line]
    assert {need.name for need in needed} == {"torch", "filelock", "msgspec", "numpy", "rich"}
    (torch,) = (need for need in needed if need.name == "torch")
    assert torch.specifier.contains("2.11.0+rocm7.2")


def test_it_runs_outside_the_checkout_without_the_optional_packages(built, tmp_path):
    script = """
import importlib.metadata, sys
sys.modules.update(dict.fromkeys(["triton", "cuda", "transformers", "matplotlib", "vllm", "sglang"]))
import pagefill
assert pagefill.__file__.startswith(sys.argv[1])
(wheel,) = importlib.metadata.distributions(path=sys.argv[1:])
entries = {entry.group: entry.load() for entry in wheel.entry_points}
assert entries.keys() == {"console_scripts", "vllm.general_plugins", "sglang.srt.plugins"}
case = "-p 16 -c true -l 0 -d bf16 -s 64 -t vllm --quant_method none --head_dim 64 --return_lse true"
main = entries["console_scripts"]
sys.exit(main(["info"]) or main(["check", "--backend", "cpu", *case.split()]))
"""
    site = str(built[1])
    environment = {**os.environ, "PYTHONPATH": site, "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", script, site], cwd=tmp_path, env=environment, text=True
    )
    assert "Total: 2, Passed: 2, Skipped: 0" in output
