"""The registered operators, and models under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pagefill
from api_support import assert_same, counting_plans
from case_tables import CONSTRUCTORS
from cases import E4M3, FP32, Case, build
from pagefill import Batch
from pagefill.planner.host import CpuPlanner
from pagefill.runtime import gather_path, operator_options

SMALL = Case(requests=[(5, 40), (1, 9), (2, 2)])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pagefill":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@pytest.fixture
def plannings(backend):
    with counting_plans(backend.device) as plan:
        yield plan


def model(q, new, caches, slots, batch, path):
    for k_cache, v_cache in caches:
        pagefill.write_kv(*new, k_cache, v_cache, slots)
        q = pagefill.attention(q, k_cache, v_cache, batch, path=path)
    return q


def inputs(lengths, device, layers=3):
    """Arguments of `model` up to the batch, and a block table."""
    generator = torch.Generator().manual_seed(sum(lengths))

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    tokens, width = 3 * len(lengths), -(-max(lengths) // 16)
    entries = torch.randperm(50, generator=generator)[: len(lengths) * width].view(-1, width).clone()
    caches = [(normal(50, 16, 2, 64), normal(50, 16, 2, 64)) for _ in range(layers)]
    table = [x.to(device) for x in (torch.arange(0, tokens + 1, 3), entries, torch.tensor(lengths))]
    slots = (entries[0, 0] * 16 + torch.arange(tokens)).to(device)
    return (normal(tokens, 4, 64), (normal(tokens, 2, 64), normal(tokens, 2, 64)), caches, slots), table


def test_every_operator_passes_opcheck(monkeypatch):
    for module in ("gather", "merge"):
        monkeypatch.setattr(f"pagefill.api.{module}.needs_operators", lambda *values: True)
    for module in ("attention", "write"):
        monkeypatch.setattr(f"pagefill.api.{module}._types_of", lambda *values: None)
    (q, new, caches, slots), table = inputs([40, 9], "cpu", layers=1)
    batch = Batch.from_block_table(*table, max_kv_tokens=49)
    # A gather's spare rows are unspecified, and opcheck compares all rows.
    empty_rows = gather_path.empty_rows
    monkeypatch.setattr(
        gather_path, "empty_rows", lambda *given: [rows.zero_() for rows in empty_rows(*given)]
    )
    for inference in (False, True):  # only in inference mode does a recorder see composite operators whole
        with torch.inference_mode(inference), Recorder() as recorder:
            model(q, new, caches, slots, batch, "gather")
            pagefill.gather(*caches[0], batch)
            pagefill.merge([q, -q], torch.zeros(2, 6, 4))
        names = {op.__name__.removesuffix(".default") for op in recorder.calls}
        assert names == {"write_kv", "merge"} | (
            {"attention", "gather"} if inference else {"plan", "attend", "gather_indices", "gather_rows"}
        )
        for op, arguments in recorder.calls.items():
            arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
            assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("inside", [False, True], ids=["batch-outside", "batch-inside"])
def test_a_model_plans_once_and_does_not_recompile(backend, path, inside, plannings):
    def forward(arguments, table, bound, batch):
        return model(
            *arguments, Batch.from_block_table(*table, max_kv_tokens=bound) if inside else batch, path
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(forward, backend=counter, fullgraph=True, dynamic=True)
    # The compiler takes sizes that are equal at first to be the same size, so the first are all unlike.
    for lengths in ([40, 9, 100, 12, 77], [300, 17], [5, 33, 64]):
        (arguments, table), (same_arguments, _) = (inputs(lengths, backend.device) for _ in range(2))
        batch = Batch.from_block_table(*table, max_kv_tokens=sum(lengths))
        plannings.reset_mock()
        found = compiled(arguments, table, sum(lengths), batch)
        assert plannings.call_count == 1 and batch._states == {}
        assert_same(found, forward(same_arguments, table, sum(lengths), batch))
        torch.testing.assert_close(arguments[2], same_arguments[2], rtol=0, atol=0)
    assert counter.frame_count == 1


def test_inductor_in_inference_mode(backend, plannings):
    def forward(arguments, table):
        batch = Batch.from_block_table(*table, max_kv_tokens=200)
        return model(*arguments, batch, "auto"), pagefill.gather(*arguments[2][0], batch)[2]

    with torch.inference_mode():
        (arguments, table), (same_arguments, _) = (inputs([40, 9], backend.device, 2) for _ in range(2))
        found = torch.compile(forward, fullgraph=True)(arguments, table)
        assert plannings.call_count == 1
        torch.testing.assert_close(found, forward(same_arguments, table), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_loose_bound_costs_a_compiled_model_no_memory(backend):
    (q, _, [(k, v)], _), table = inputs([40, 9], backend.device, layers=1)

    def forward(q, k, v, table):
        batch = Batch.from_block_table(*table, max_kv_tokens=2**28)
        return pagefill.attention(q, k, v, batch, backend=backend.name)

    def peak(function):
        function(q, k, v, table)
        torch.cuda.reset_peak_memory_stats()
        function(q, k, v, table)
        return torch.cuda.max_memory_allocated()

    assert peak(torch.compile(forward, backend="aot_eager", fullgraph=True)) < peak(forward) + 2**20


def test_graphs_cached_on_disk_do_not_outlive_an_upgrade(monkeypatch, tmp_path):
    def forward(q, k, v, table):
        return pagefill.attention(q, k, v, Batch.from_block_table(*table))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (q, _, [(k, v)], _), table = inputs([40, 9], "cpu", layers=1)
    expected = pagefill.reference.attention(q, k, v, Batch.from_block_table(*table))
    before = torch.compile(forward, fullgraph=True)(q, k, v, table)

    size, plan = CpuPlanner.size, CpuPlanner.plan  # the new release lists each request twice
    monkeypatch.setattr(CpuPlanner, "size", lambda *arguments: 2 * size(*arguments))
    monkeypatch.setattr(CpuPlanner, "plan", lambda *arguments: plan(*arguments).repeat(2))
    monkeypatch.setattr(operator_options, "_RELEASE", "another")
    torch.compiler.reset()
    after = torch.compile(forward, fullgraph=True)(q, k, v, table)
    assert after.equal(before)
    torch.testing.assert_close(after, expected.to(after.dtype))


def test_a_table_changed_inside_the_graph_is_planned_again():
    def forward(q, k, v, table):
        first = pagefill.attention(q, k, v, Batch.from_block_table(*table))
        table[2][:1].sub_(20)
        return first, pagefill.attention(q, k, v, Batch.from_block_table(*table))

    (q, _, [(k, v)], _), table = inputs([40, 9], "cpu", layers=1)
    found = torch.compile(forward, backend="aot_eager", fullgraph=True)(q, k, v, [x.clone() for x in table])
    torch.testing.assert_close(found, forward(q, k, v, table), rtol=0, atol=0)
    assert not found[0].equal(found[1])


@pytest.mark.parametrize(
    "changes",
    [
        {"form": "page_list", "window": (7, 0), "sink_tokens": 2, "sink_logits": True, "softcap": 20.0},
        {"form": "page_list_full", "layout": "slots", "alibi": "request", "rule": "key_ranges", "padding": 2},
        {
            "form": "token_table",
            "cache_dtype": E4M3,
            "k_scale": "token",
            "v_scale": "number",
            "holder": "host",
        },
        {"form": "varlen", "layout": "slots", "rule": "mask", "q_scale": "head", "strided_q": True},
    ],
    ids=lambda changes: changes["form"],
)
def test_options_survive_tracing(path, changes):
    call = build(SMALL.but(**changes), "cpu")

    def forward(q, k, v, table, options, out):
        batch = CONSTRUCTORS[call.case.form](**table)
        return pagefill.attention(q, k, v, batch, **options, out=out, return_lse=True, path=path)

    arguments = call.q, call.k_cache, call.v_cache, call.table, call.options
    _, lse = torch.compile(forward, backend="aot_eager", fullgraph=True)(*arguments, call.out)
    torch.testing.assert_close((call.out, lse), forward(*arguments, None), rtol=0, atol=0)


def test_quantised_writes_gathers_and_merges_trace():
    def forward(new, cache, scale, outs, lses):
        pagefill.write_kv(new, None, cache, None, [3, 1], k_scale=scale, compute_scales=True)
        k, v, starts = pagefill.gather(cache, None, Batch.from_page_list([0, 1], [0, 2], [1, 3]))
        assert v is None
        return k[:2].float(), starts, scale, *pagefill.merge(outs, lses)

    def arguments():
        torch.manual_seed(0)
        cache, scale = torch.zeros(4, 1, 16).to(E4M3), torch.ones(4, 1, 1, dtype=FP32)
        return torch.randn(2, 1, 16), cache, scale, torch.randn(2, 3, 1, 8), torch.randn(2, 3, 1)

    found = torch.compile(forward, backend="aot_eager", fullgraph=True)(*arguments())
    torch.testing.assert_close(found, forward(*arguments()), rtol=0, atol=0)


def test_fake_tensors_get_shapes():
    with FakeTensorMode():
        q, k, v = torch.empty(3, 4, 8), torch.empty(9, 2, 8), torch.empty(9, 2, 16)
        out, lse = pagefill.attention(q, k, v, Batch.from_varlen(torch.tensor([0, 3])), return_lse=True)
    assert (out.shape, lse.shape) == ((3, 4, 16), (3, 4))
