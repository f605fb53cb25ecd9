"""Reading a model's layers from its config, with transformers and without."""

import argparse
import json
import sys
from unittest import mock

import pytest

from pagefill import PagefillError
from pagefill.cli import warm
from pagefill.cli.model_config import read_attention, read_layers


@pytest.fixture(params=["with", "without"])
def either_way(request, monkeypatch):
    if request.param == "with":
        pytest.importorskip("transformers")
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path

    return save


def layer(q_heads, kv_heads, head_size, **others):
    """As `read_layers` gives it."""
    plain = {"softcap": False, "alibi": False, "sink_logits": False}
    return {"q_heads": q_heads, "kv_heads": kv_heads, "head_size": head_size} | plain | others


LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "torch_dtype": "float16"}
BASE = layer(32, 8, 128, dtype="float16")
WINDOW = {"window": True}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FALCON = {"num_attention_heads": 128, "num_kv_heads": 8, "hidden_size": 8192, "multi_query": True}
WIDER = {"01": {"head_dim": 512}}
BOTH = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
MIMO = LLAMA | BOTH | {"model_type": "mimo_v2_flash", "head_dim": 192, "v_head_dim": 128}
MIMO_FULL = BASE | {"head_size": 192, "value_size": 128}
ZAMBA = {"model_type": "zamba2", "hidden_size": 2560, "attention_head_dim": 160, "kv_channels": 80}


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (LLAMA, [BASE]),
        (LLAMA | {"model_type": "llama"}, [BASE]),
        (LLAMA | {"model_type": "llava"}, [BASE]),
        (LLAMA | {"model_type": "unheard_of", "auto_map": {"AutoConfig": "its_own.Config"}}, [BASE]),
        ({"model_type": "llava", "llm_config": LLAMA}, [BASE]),
        ({"model_type": "phi", "n_head": 20, "n_embd": 2560, "n_head_kv": 4}, [layer(20, 4, 128)]),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": False}, [BASE]),
        (
            {"text_config": LLAMA | {"head_dim": 256, "sliding_window": 9, "attn_logit_softcapping": 50.0}},
            [BASE | {"head_size": 256, "softcap": True} | window for window in ({}, WINDOW)],
        ),
        (
            LLAMA | {"model_type": "gpt_oss", "layer_types": ["sliding_attention"] * 2},
            [BASE | WINDOW | {"sink_logits": True}],
        ),
        (
            LLAMA | MLA,
            [
                BASE | {"kv_heads": 32, "head_size": 192, "value_size": 128},
                BASE | {"kv_heads": 1, "head_size": 576, "value_size": 512},
            ],
        ),
        (LLAMA | {"head_dim": 192, "v_head_dim": 128}, [MIMO_FULL]),
        (LLAMA | {"num_attention_heads": 32.0, "num_key_value_heads": "8", "head_dim": None}, [BASE]),
        (LLAMA | {"layer_types": ["linear_attention", "full_attention"]}, [BASE]),
        ({"thinker_config": {"text_config": LLAMA}}, [BASE]),
        (FALCON, [layer(128, 1, 64)]),
        (FALCON | {"model_type": "falcon", "new_decoder_architecture": True}, [layer(128, 8, 64)]),
        ({"model_type": "bloom", "n_head": 16, "hidden_size": 1024}, [layer(16, 16, 64, alibi=True)]),
        ({"n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, [layer(48, 8, 128)]),
        (LLAMA | BOTH | {"per_layer_config": WIDER}, [BASE | {"head_size": 512}, BASE | WINDOW]),
        (LLAMA | {"model_type": "jetmoe", "hidden_size": 2048, "kv_channels": 128}, [BASE]),
        (ZAMBA | {"num_attention_heads": 32}, [layer(32, 32, 160)]),
        (MIMO, [MIMO_FULL, MIMO_FULL | WINDOW | {"kv_heads": 16, "sink_logits": True}]),
        (
            MIMO | {"swa_num_key_value_heads": 32, "add_swa_attention_sink_bias": False},
            [MIMO_FULL, MIMO_FULL | WINDOW | {"kv_heads": 32}],
        ),
        (
            LLAMA | BOTH | {"model_type": "granite_swa"},
            [BASE | {"sink_logits": True} | window for window in ({}, WINDOW)],
        ),
    ],
)
def test_configs(either_way, saved, config, wanted):
    folder = saved(config)
    assert read_layers(folder) == read_layers(str(folder / "config.json")) == wanted


def test_warms_flags_override_and_divide_the_config(saved):
    parser = argparse.ArgumentParser()
    warm.add_arguments(parser)
    folder = saved(LLAMA | {"num_key_value_heads": 2})
    found = warm.layers_of(parser.parse_args(f"--config {folder} --tp 4 --head-size 32 64".split()))
    assert [(each.q_heads, each.kv_heads, each.head_size) for each in found] == [(8, 1, 32), (8, 1, 64)]


def test_the_options_values(saved):
    types = {"layer_types": ["full_attention", "sliding_attention", "chunked_attention"]}
    sizes = {"sliding_window": 9, "attention_chunk_size": 64, "attn_logit_softcapping": 50}
    found = [(each.window, each.chunk, each.softcap) for each in read_attention(saved(LLAMA | types | sizes))]
    assert found == [(None, None, 50), ((8, 0), None, 50), (None, 64, 50)]
    assert [each.latent for each in read_attention(saved(LLAMA | MLA))] == [False, True]
    with pytest.raises(PagefillError, match="sliding_window is missing"):
        read_attention(saved(LLAMA | types))


@pytest.mark.parametrize("nested", [False, True])
def test_a_config_gets_the_defaults_that_it_leaves_out(saved, nested):
    """Gemma 3's heads are 256 wide, which the file does not say; the hidden size would give 240."""
    pytest.importorskip("transformers")
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    folder = saved(({"text_config": text} if nested else text) | {"torch_dtype": "float16"})
    assert read_layers(folder) == [layer(16, 4, 256, dtype="float16") | window for window in ({}, WINDOW)]


def test_an_encoder_is_not_causal(saved):
    pytest.importorskip("transformers")
    found = read_attention(saved({"model_type": "modernbert", "local_attention": 128}))
    assert [(each.causal, each.window) for each in found] == [(False, None), (False, (64, 64))]


def test_a_models_own_code_is_not_run(saved):
    folder = saved(LLAMA | {"model_type": "llama", "auto_map": {"AutoConfig": "its_own.Config"}})
    (folder / "its_own.py").write_text("raise SystemExit")
    assert read_layers(folder) == [BASE]


def test_a_hub_id(saved, monkeypatch):
    download = mock.Mock(return_value=str(saved(LLAMA) / "config.json"))
    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    assert read_layers("someone/model-3.1") == [BASE]
    download.assert_called_once_with("someone/model-3.1", "config.json")
    download.side_effect = OSError("404")
    with pytest.raises(PagefillError, match=r"--config is someone/else .no such file or folder.*404"):
        read_layers("someone/else")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps(LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_layers(tmp_path) == [BASE]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{\n"head_dim": 64,\n}', "not JSON.*line [23]"),
        ([LLAMA], "expected a JSON object"),
        ({"hidden_size": 64}, "num_attention_heads is missing"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LLAMA | {"num_key_value_heads": -8}, "num_key_value_heads is -8"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, r"num_key_value_heads is \[8, 4\]"),
        (LLAMA | {"head_dim": 64.5}, "head_dim is 64.5"),
        (LLAMA | {"hidden_size": 8}, "the head size is 0"),
        (LLAMA | {"alibi": "false"}, "alibi is 'false'"),
        (LLAMA | {"layer_types": "sliding_attention"}, "layer_types is 'sliding_attention'"),
        (LLAMA | {"layer_types": ["mamba"]}, "some layers with attention"),
        ({"text_config": "llama"}, "text_config is 'llama'"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(saved, config, message):
    with pytest.raises(PagefillError, match=f"--config is .*config.json.*{message}"):
        read_layers(saved(config))
