"""The example of context parallelism, with two processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_two_ranks_agree_with_one_pass():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [sys.executable, ROOT / "examples" / "context_parallel.py"]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    keys, errors = zip(*re.findall(r"holds (\d+) of 3000 keys; relative error (\S+)", printed), strict=True)
    assert sorted(keys) == ["1496", "1504"]
    assert all(float(error) < 2**-8 for error in errors)  # bf16's rounding, of the parts and of their merge
