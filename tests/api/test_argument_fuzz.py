"""Good calls with random harm done to an argument. Each is refused by name with nothing written, or right.

Harm that changes only how a tensor lies in memory must leave the result as it was. Other harm may happen to
give another good call, which is then judged by the reference.
"""

import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import pagefill
from case_tables import CONSTRUCTORS
from cases import BF16, E4M3, FP32, Case, build
from fuzzing import chance, for_all, pick, st
from pagefill import PagefillError, reference

ROUNDS = 400
DTYPES = (
    torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, E4M3, torch.float8_e5m2, torch.float16,
    BF16, FP32, torch.float64, torch.complex64,
)  # fmt: skip
STRANGERS = (
    None, True, False, 0, 1, -1, -2, 3, 2**31, 2**40, 10**400, 0.5, -0.5, 1e-40, 1e30, 1e39, math.inf,
    math.nan, 1j, "", "auto", b"1", (), (1,), (1, 1), (2**70, -1), (None, None), [], [1, 2], [[1], 2],
    [2**70], {}, {0: 1}, object(), np.float32(0.5), np.int64(2), np.ones(2), torch.tensor(1),
    torch.tensor(0.5), torch.ones(0),
)  # fmt: skip


def respaced(x, draw):
    """The same values with other strides, and at any alignment."""
    order = draw(st.permutations(range(x.dim())))
    if not chance(draw, 30):
        order = sorted(order, key=lambda axis: axis == x.dim() - 1)
    strides, step = [0] * x.dim(), pick(draw, [1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis], step = step, step * max(x.shape[axis], 1) + pick(draw, [0, 0, 1, 8])
    return x.new_empty(step + 9).as_strided(x.shape, strides, pick(draw, range(9))).copy_(x)


def resized(x, draw):
    if x.dim() == 0:
        return x[None]
    axis = pick(draw, range(x.dim()))
    size = pick(draw, [0, 1, x.shape[axis] - 1, x.shape[axis] + 1, 2 * x.shape[axis]])
    return torch.cat([x, x], axis).narrow(axis, 0, max(min(size, 2 * x.shape[axis]), 0)).contiguous()


HARMS = {
    "strides": respaced,
    "size": resized,
    "rank": lambda x, draw: pick(draw, [x[None], x[..., None], x[0], x.flatten(), x.transpose(0, -1)]),
    "stride 0": lambda x, draw: x.narrow(pick(draw, range(x.dim())), 0, 1).expand(x.shape),
    "dtype": lambda x, draw: x.float().to(pick(draw, DTYPES)),
    "device": lambda x, draw: x.to("meta"),
    "gradient": lambda x, draw: (x if x.is_floating_point() else x.float()).requires_grad_(),
    "container": lambda x, draw: pick(draw, [x.float().to_sparse(), x.float().numpy(), x.float().tolist()]),
}


class Harm(NamedTuple):
    name: str
    kind: str
    value: Any


@st.composite
def harms(draw, name, kind, value):
    if kind == "stranger":
        return Harm(name, kind, copied(pick(draw, STRANGERS)))
    return Harm(name, kind, HARMS[kind](value.clone(), draw))


def for_all_harms(good, check, rounds, seed):
    """`check(arguments, harm)` gets copies of the good arguments with one harmed, about `rounds` times.

    Every argument meets every kind of harm that can be done to it.
    """

    def with_harm(harm):
        check({name: copied(value) for name, value in good.items()} | {harm.name: harm.value}, harm)

    for name, value in good.items():
        kinds = ["stranger", *HARMS] if isinstance(value, torch.Tensor) else ["stranger"]
        examples = max(math.ceil(rounds / len(good) / len(kinds)), 2)
        for kind in kinds:
            for_all(harms(name, kind, value), with_harm, examples, f"{seed} {name} {kind}")


def copied(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def contents(arguments):
    """The bytes of all the memory behind the arguments."""
    tensors = (x for x in arguments.values() if isinstance(x, torch.Tensor) and x.is_cpu and not x.is_sparse)
    return [torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy().tobytes() for x in tensors]


def fuzz(function, good, judge, seed, rounds=ROUNDS):
    """`function(arguments)` gives tensors, which `judge(arguments, tensors)` checks."""
    wanted = function({name: copied(value) for name, value in good.items()})  # which also warms the checks
    refused = []

    def check(arguments, harm):
        before = contents(arguments)
        try:
            found = function(arguments)
        except PagefillError as error:
            refused.append(True)
            # Of two arguments that disagree, either may be blamed.
            blamed = good if harm.kind in ("size", "rank", "dtype", "device", "stride 0") else [harm.name]
            blamed = good if isinstance(harm.value, (int, list, tuple, type(None))) else blamed
            assert set(re.findall(r"\w+", str(error))) & set(re.findall(r"[a-z_]+", " ".join(blamed))), error
            assert contents(arguments) == before, "a refused call wrote something"
            return
        refused.append(False)
        assert harm.kind not in ("device", "gradient"), "it was accepted"
        if harm.kind == "strides":
            assert_close(found, wanted)
        judge(arguments, found)

    for_all_harms(good, check, rounds, seed)
    assert 1 / 3 < sum(refused) / len(refused) < 0.95


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=2**-6, atol=2**-6, equal_nan=True)


SMALL = Case([(3, 21), (0, 5), (2, 9)], padding=1, head_size=16, poison=0.5, unseen_entry=0)
CASES = {
    "block_table": SMALL.but(window=(7, 0), sink_tokens=1, softcap=9.0, alibi="request", sink_logits=True),
    "page_list": SMALL.but(form="page_list", layout="vectorized", rule="mask", scale=0.3),
    "page_list_lens": SMALL.but(form="page_list_lens", layout="slots", rule="key_ranges"),
    "token_table": SMALL.but(form="token_table", run=4, rule="tree_mask", dtype=E4M3, q_scale="token"),
    "varlen": SMALL.but(form="varlen", layout="slots", cache_dtype=E4M3, k_scale="token", v_scale="head"),
    "key_indices": SMALL.but(top_k=6, indices_by_head=True, sink_logits=True),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def with_batch(function, call, arguments, *names):
    batch = CONSTRUCTORS[call.case.form](**{name: arguments[name] for name in call.table})
    return function(**{name: arguments[name] for name in names}, batch=batch)


@each_case
def test_attention_and_the_batch(case, path):
    if case.top_k and path == "gather":
        pytest.skip("key indices have no gather path")
    call = build(case, "cpu")
    given = {"q": call.q, "k_cache": call.k_cache, "v_cache": call.v_cache, **call.options}
    how = {"out": call.out.zero_(), "invariant": False, "backend": "auto", "path": path}

    def attend(arguments):
        return with_batch(
            functools.partial(pagefill.attention, return_lse=True), call, arguments, *given, *how
        )

    def judge(arguments, found):
        exact = functools.partial(reference.attention, return_lse=True)
        assert_close(found, with_batch(exact, call, arguments, *given))

    fuzz(attend, given | how | call.table, judge, seed=f"{case.form} {path}")


@each_case
def test_explain_refuses_what_attention_does(case):
    """But for the table's contents, which it does not read."""
    call = build(case, "cpu")
    good = {"q": call.q, "k_cache": call.k_cache, "v_cache": call.v_cache, "out": call.out, **call.options}
    good |= {"batch": call.batch(), "return_lse": False, "invariant": False, "backend": "cpu", "path": "auto"}

    def verdict(function, arguments):
        try:
            function(**arguments)
        except PagefillError as error:
            return str(error)
        return None

    def check(arguments, harm):
        said, done = verdict(pagefill.explain, arguments), verdict(pagefill.attention, arguments)
        assert said == done or (said is None and re.search(r"in request|^key_indices\[", done))

    for_all_harms(good, check, ROUNDS // 4, seed=case.form)


@each_case
def test_gather(case):
    call = build(case.but(rule=None, run=1, top_k=None), "cpu")

    def gather(arguments):
        k, v, starts = with_batch(pagefill.gather, call, arguments, "k_cache", "v_cache")
        rows = torch.cat([torch.arange(0), *map(torch.arange, starts[:-1], starts[1:])])
        return k.float()[rows], (k if v is None else v).float()[rows], starts - starts[0]

    def judge(arguments, found):
        """The last query of each request sees all its keys, in the copy as in the cache."""
        k, v, starts = found
        cu_q, q = torch.arange(len(starts)), torch.ones(len(starts) - 1, *k.shape[1:])
        same = arguments | {"q": q, "cu_seqlens_q": cu_q}
        if arguments.get("cu_seqlens_k", ()) is None:  # self-attention, by the bounds that were just replaced
            same["cu_seqlens_k"] = arguments["cu_seqlens_q"]
        same["v_cache"] = same["k_cache"] if same["v_cache"] is None else same["v_cache"]
        wanted = with_batch(reference.attention, call, same, "q", "k_cache", "v_cache")
        assert_close([reference.attention(q, k, v, pagefill.Batch.from_varlen(cu_q, starts))], [wanted])

    fuzz(
        gather,
        {"k_cache": call.k_cache, "v_cache": call.v_cache, **call.table},
        judge,
        case.form,
        ROUNDS // 2,
    )


@pytest.mark.parametrize("computes", [False, True])
def test_write_kv(computes):
    k, v = torch.rand(2, 4, 2, 16, generator=torch.Generator().manual_seed(0)).add(0.5).to(BF16)
    good = {"k": k, "v": v, "slots": torch.tensor([5, -1, 0]), "compute_scales": computes}
    good |= {name: torch.zeros(3, 4, 2, 16).to(E4M3) for name in ("k_cache", "v_cache")}
    good |= {name: torch.full((3, 4, 2), 0.25) for name in ("k_scale", "v_scale")}

    def write(arguments):
        pagefill.write_kv(**arguments)
        return arguments["k_cache"], arguments["v_cache"]

    def judge(arguments, caches):
        last_token = {slot: token for token, slot in enumerate(torch.as_tensor(arguments["slots"]).tolist())}
        for name, cache in zip("kv", caches, strict=True):
            scale = torch.as_tensor(1.0 if arguments[f"{name}_scale"] is None else arguments[f"{name}_scale"])
            scale = scale.double().expand(cache.shape[:3]).flatten(0, 1)[..., None]
            wanted = torch.zeros(cache.shape).double().flatten(0, 1)
            for slot, token in last_token.items():
                if slot >= 0:
                    wanted[slot] = (arguments[name][token].double() / scale[slot]).clamp(-448, 448)
            torch.testing.assert_close(cache.double().flatten(0, 1), wanted, rtol=2**-4, atol=2**-10)

    fuzz(write, good, judge, seed=computes)


@pytest.mark.parametrize("stacked", [False, True])
def test_merge(stacked):
    generator = torch.Generator().manual_seed(0)
    good = {"outs": torch.randn(2, 3, 4, 8, generator=generator), "out": torch.zeros(3, 4, 8)}
    good["lses"] = torch.randn(2, 3, 4, generator=generator)

    def merge(arguments):
        def held(x):
            is_stack = isinstance(x, torch.Tensor) and x.dim() > 1 and not x.is_sparse
            return list(x) if is_stack and not stacked else x

        return pagefill.merge(held(arguments["outs"]), held(arguments["lses"]), out=arguments["out"])

    def judge(arguments, found):
        outs, lses = arguments["outs"].double(), arguments["lses"].double()
        assert_close(found, [(outs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)])

    fuzz(merge, good, judge, seed=stacked)


def test_q_in_two_parts_over_a_packed_cache():
    latent = {"q_heads": 2, "kv_heads": 1, "head_size": 576, "value_size": 512, "q_split": 512}
    call = build(SMALL.but(layout="packed", top_k=6, **latent), "cpu")
    good = dict(zip(("q", "q[1]"), call.queries, strict=True)) | {"cache, k_cache": call.packed}
    good |= {"format": "deepseek_v32", "key_indices": call.options["key_indices"]}

    def attend(arguments, function=pagefill.attention):
        q, rest, cache, name, indices = arguments.values()
        caches = pagefill.packed_view(cache, name)
        return function((q, rest), *caches, call.batch(), key_indices=indices, return_lse=True)

    fuzz(attend, good, lambda given, found: assert_close(found, attend(given, reference.attention)), 0, 200)


def test_vectorized_view():
    def judge(arguments, views):
        for view, cache in zip(views, arguments.values(), strict=True):
            assert view.data_ptr() == cache.data_ptr()
            assert torch.equal(view.flatten(1).float(), cache.flatten(1).float())

    k, v = torch.randn(2, 3, 8, 2, 16, generator=torch.Generator().manual_seed(0)).to(BF16)
    fuzz(lambda arguments: pagefill.vectorized_view(**arguments), {"k_cache": k, "v_cache": v}, judge, seed=0)


def test_tensors_that_are_all_on_a_device_with_no_backend():
    q, cache, lses = (torch.empty(shape, device="meta") for shape in ((1, 2, 8), (4, 2, 8), (1, 1, 2)))
    batch = pagefill.Batch.from_varlen([0, 1], max_kv_tokens=1)
    for call in (
        lambda: pagefill.attention(q, cache, cache, batch),
        lambda: pagefill.gather(cache, cache, batch),
        lambda: pagefill.write_kv(q, None, cache, None, [0]),
        lambda: pagefill.merge([q], lses),
    ):
        with pytest.raises(PagefillError, match="meta"):
            call()
