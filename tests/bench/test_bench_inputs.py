"""The benchmark on what a user brings: shapes from flags, and a model's activations."""

import pytest
import torch

from pagefill.bench import activations, runner, saved
from pagefill.bench.inputs import make_inputs
from pagefill.bench.setups import FP8, Setup
from pagefill.cli import main

QUICK = ["--backend=cpu", "--shrink=128", "--rounds=1"]
TOKENS = 96


@pytest.fixture(scope="module")
def numbered():
    """Each element is its token's number, plus 100 in the second head."""
    k = (torch.arange(TOKENS)[:, None] + torch.tensor([0, 100]))[..., None].expand(-1, -1, 16).bfloat16()
    return activations.Activations("a model", k[:, :, None].expand(-1, -1, 3, -1), k, -k)


def test_flags_give_a_workload_of_the_users_own(monkeypatch):
    setups, measure = [], runner.measure
    monkeypatch.setattr(runner, "measure", lambda w, *rest: setups.append(w.setup) or measure(w, *rest))
    flags = "--requests 256:1280 2x128 --q-heads 6 --kv-heads 2 --head-size 32 --page-size 5 --window 512"
    assert main(["bench", *flags.split(), "--dtype=float16", "--kv-dtype=float8_e4m3fn", *QUICK]) == 0
    requests = (2, 10), (1, 1), (1, 1)
    assert setups == [Setup(requests, 6, 2, 5, 32, 32, q_dtype=torch.float16, kv_dtype=FP8, window=4)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--requests 9:8", "NEW <= TOTAL"),
        ("--requests 0x8", "N > 0"),
        ("chunk --page-size 64", "--page-size needs --requests"),
        ("--requests 8 --q-heads 12", "a multiple of --kv-heads, 8"),
        ("--requests 8 --kv-dtype float16", "--kv-dtype"),
        ("real", "real-fresh needs --activations"),
        ("real --activations absent.pt", "absent.pt (No such file"),
        (f"real --activations {__file__}", "damaged or of another kind"),
        ("--capture model text", "--capture needs --activations"),
        ("--capture model absent.txt --activations a.pt", "absent.txt"),
    ],
)
def test_bad_shapes_and_files_are_refused(flags, message, capsys):
    try:
        status = main(["bench", *flags.split()])
    except SystemExit as exit:
        status = exit.code
    assert status == 2 and message in capsys.readouterr().err


def test_a_long_context_repeats_only_distant_tokens(numbered):
    setup = Setup(((48, 1000), (20, 50)), 12, 4, 16, 16, 16, activations=numbered)
    inputs = make_inputs(setup, torch.device("cpu"))
    long, short = (inputs.k.flatten(0, 1)[inputs.slots(request), :, 0].long() for request in range(2))
    assert short[:, 0].tolist() == list(range(50))
    assert long[:3, 0].tolist() == [0, 1, 2] and long[-60:, 0].tolist() == list(range(36, 96))
    assert set(long[3:-60, 0].tolist()) == set(range(3, 36))
    assert long[0].tolist() == [0, 100, 0, 100]
    assert inputs.q[..., 0].equal(torch.cat([long[-48:], short[-20:]]).repeat_interleave(3, 1).bfloat16())
    assert inputs.v.flatten(0, 1)[inputs.slots(0), :, 0].equal(-long.bfloat16())


def test_captured_activations_give_the_models_own_attention_and_are_raced(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.15}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads))
    last, outputs = model.layers[1].self_attn, []
    last.scaling = 0.4
    last.o_proj.register_forward_pre_hook(lambda _, given: outputs.append(given[0][0].view(TOKENS, 2, 3, 16)))
    activations.record("a model", model, torch.randint(50, (TOKENS,))).save(tmp_path / "a.pt")

    found = activations.load(tmp_path / "a.pt")
    q, k, v = (x[:, 1].float() for x in (found.q, found.k, found.v))
    out = torch.nn.functional.scaled_dot_product_attention(q.transpose(0, 1), k, v, is_causal=True)
    assert (out.transpose(0, 1) - outputs[0][:, 1]).norm() < 0.02 * out.norm()

    files = [f"--activations={tmp_path}/a.pt", f"--json={tmp_path}/a.json"]
    assert main(["bench", "real", *files, *QUICK]) == 0
    for result in saved.load(tmp_path / "a.json").results:
        assert "24/8 heads of 16" in result.description and result.entrant == "real"
    assert main(["bench", "cpu-long", *files, *QUICK]) == 2
