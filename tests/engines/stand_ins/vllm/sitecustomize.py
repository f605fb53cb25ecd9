"""Gemma's processors import torchvision, whose operators do not load beside a CPU build of torch."""

import os
import sys
from pathlib import Path

if os.environ.get("WITH_TORCHVISION"):
    import torch

    sys.path.append(str(Path(sys.prefix, "sglang-only")))
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
