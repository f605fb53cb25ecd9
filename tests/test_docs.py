"""The manual is true: its examples run, its commands parse, and its links and paths lead somewhere."""

import functools
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import pagefill
from public_surface import command_line, flags, public_objects

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(*pages):
    return "\n".join(page.read_text("utf-8") for page in pages)


def blocks(page, *languages):
    """Each is led by blank lines, so that a traceback gives its line in the page."""
    text = text_of(page)
    found = (block for block in FENCE.finditer(text) if block[1] in languages)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose(page):
    return FENCE.sub("", text_of(page))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def a_caller_of_aiter(tmp_path, monkeypatch):
    tables = {"cu_seqlens_q": [0, 4], "kv_indptr": [0, 2], "kv_page_indices": [2, 0], "last": [5]}
    k, v = torch.randn(2, 3, 16, 2, 64)
    tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in tables.items()}
    return {"q": torch.randn(4, 8, 64), "k": k, "v": v, "max_q": 4, "max_k": 21, **tensors}


def a_saved_model(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    model.generation_config.max_new_tokens = 2
    small = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, use_cuda_graph=False)
    generate_batch = functools.partialmethod(type(model).generate_batch, continuous_batching_config=small)
    monkeypatch.setattr(type(model), "generate_batch", generate_batch)
    model.save_pretrained(tmp_path)
    given = {"name": tmp_path, "inputs": {"input_ids": torch.tensor([[5, 6, 7]])}, "prompts": [[5, 6, 7]]}
    return {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, **given}


def a_kernel_to_race(tmp_path, monkeypatch):
    def my_kernel(q, k, v, *table):
        return pagefill.attention(q, k, v, pagefill.Batch.from_block_table(*table))

    line = "race.py mixed --backend cpu --peers none --rounds 1 --shrink 256"
    monkeypatch.setattr(sys, "argv", line.split())
    return {"my_kernel": my_kernel}


# What these pages leave to the reader. The examples of any other must stand alone.
READERS_OWN = {
    "aiter.md": a_caller_of_aiter,
    "transformers.md": a_saved_model,
    "benchmarks.md": a_kernel_to_race,
}


@each([page for page in PAGES if blocks(page, "python")])
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = READERS_OWN[page.name](tmp_path, monkeypatch) if page.name in READERS_OWN else {}
    for block in blocks(page, "python"):
        try:
            exec(compile(block, str(page), "exec"), names)
        except SystemExit as stop:
            assert stop.code == 0


@each(
    [page for page in PAGES if re.search(r"^(\$ )?pagefill ", "".join(blocks(page, "sh", "console")), re.M)]
)
def test_commands_parse(page):
    script = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?pagefill (.*)", script, re.MULTILINE):
        command, *arguments = shlex.split(line, comments=True)
        assert command_line()[command].parse_known_args(arguments)[1] == [], line


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and anchor of each relative link or image."""
    for target in re.findall(r'(?:\]\(|src=")([^)"\s]+)', re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page.resolve(), anchor


@each(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file)


@each(PAGES)
def test_files_that_are_named_exist(page):
    named = re.findall(r"`((?:[\w-]+/)+(?:\w+\.(?:py|cuh?|txt))?|\w+\.py)`", prose(page))
    ours = [name for name in named if not name.startswith("op_tests/")]  # AITER's
    places = [ROOT, ROOT / "src", ROOT / "src/pagefill", ROOT / "src/pagefill/backends/hopper"]
    assert [name for name in ours if not any((place / name).exists() for place in places)] == []


def test_every_public_name_flag_and_variable_is_in_the_manual():
    source = text_of(*(ROOT / "src/pagefill").rglob("*.py"))
    words = {name.rpartition(".")[2] for name in public_objects()} - {"is_cuda_graph_enabled"}
    words |= {flag for parser in command_line().values() for flag in flags(parser) if flag.startswith("--")}
    words |= set(re.findall(r'"(PAGEFILL_\w+)"', source))
    assert sorted(words - set(re.findall(r"[\w-]+", text_of(*PAGES)))) == []
