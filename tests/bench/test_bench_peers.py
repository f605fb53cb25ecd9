"""Which peers race where, and AITER's call, which is made here on pagefill's drop-in for it."""

import sys
from dataclasses import replace

import pytest
import torch

from pagefill.bench import peers
from pagefill.bench.contender import NotApplicableError
from pagefill.bench.inputs import make_inputs
from pagefill.bench.setups import FP8, Setup
from pagefill.compat import aiter

SMALL = Setup(((5, 40), (1, 17), (24, 24)), 4, 2, 16, 64, 64)
AITER = peers.PEERS["aiter"].contenders


@pytest.mark.parametrize("name", AITER)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"q_dtype": FP8, "kv_dtype": FP8},
        {"q_dtype": torch.float8_e4m3fnuz, "kv_dtype": torch.float8_e4m3fnuz},
        {"window": 8, "sink_logits": True},
        {"window": 8, "causal": False},
        {"softcap": 1.0, "alibi": True},
    ],
    ids=str,
)
def test_aiter_is_given_the_whole_workload(name, changes, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", aiter)
    inputs = make_inputs(replace(SMALL, **changes), torch.device("cpu"))
    run = AITER[name](inputs)
    assert run.args[1].dim() == (5 if "vectorized" in name else 4)
    assert inputs.error(run()) < 5e-3


@pytest.mark.parametrize("changes", [{"page_size": 1}, {"kv_dtype": FP8}, {"chunk": 8}], ids=str)
def test_aiter_declines_what_it_has_no_kernel_for(changes):
    with pytest.raises(NotApplicableError):
        AITER["AITER vectorized"](make_inputs(replace(SMALL, **changes), torch.device("cpu")))


@pytest.mark.parametrize(
    ("hip", "vendors"), [("7.2", {"AITER"}), (None, {"FA3", "FlashMLA", "gather", "FlashInfer"})]
)
def test_all_peers_are_those_of_the_gpus_vendor(hip, vendors, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(peers.importlib.util, "find_spec", lambda package: package)
    chosen = peers.choose_peers(["all"], torch.device("cuda"))
    assert {name.split()[0].rstrip(",") for name in chosen} == {"vLLM", *vendors}
