"""Builds attention calls from short descriptions, and judges them against the float64 reference.

    check(Case(requests=[(5, 300)], layout="vectorized", window=(63, 0)), backend, path)

A `Case` describes a call. `draw` makes its `Data`: queries, keys and values in plain order, which a test may
change. `build` lays those out as a `Call`, with shuffled pages, NaN in all memory that no query may see,
and -1 in all such table entries.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import torch

import pagefill
from api_support import problem_for
from case_bounds import expect, faults
from case_faults import describe_faults
from case_layouts import FLAT, arrange, pack, unpacked
from case_tables import (
    CONSTRUCTORS,
    Shared,
    allocate,
    bounds_of,
    draw_key_indices,
    draw_rule,
    hold,
    write_table,
)
from pagefill import backends, reference
from pagefill.spec.cache import dtype_name
from pagefill.spec.warm_flags import Layer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E4M3_UZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2

SCALE_KINDS = ("number", "tensor", "head", "page", "token")
SCALED_SIZE = 8  # of stored values that have a scale, which brings them back to about 1


@dataclass(frozen=True, repr=False)
class Case:
    requests: Sequence[tuple[int, int]] = ((150, 700), (1, 333), (0, 40), (19, 19), (4, 257))  # q_len, kv_len
    padding: int = 0  # rows of q past the last request
    q_heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    value_size: int | None = None
    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None

    layout: str = "paged"  # one of case_layouts.LAYOUTS
    page_size: int = 16  # of layouts that have pages
    strided_q: bool = False  # q and out are slices of wider tensors
    q_split: int | None = None  # q is given in two parts, of which the first has this many columns
    poison: float = torch.nan

    form: str = "block_table"  # one of case_tables.FORMS
    holder: str = "int32"  # one of case_tables.HOLDERS
    run: int = 1  # a token table's page_size
    spare_entries: int = 2
    unseen_entry: int = -1
    keeps_unseen_entries: bool = False  # whether `unseen_entry` stands only past a request's end
    shared: Sequence[Shared] = ()  # a shared key holds the data of the first request that has it
    share_prefixes: bool = True

    rule: str | None = None  # "mask", "tree_mask" or "key_ranges"
    top_k: int | None = None  # how many key indices a token has; the table then holds only `unseen_entry`
    indices_by_head: bool = False
    causal: bool = True
    window: tuple[int, int] | None = None
    sink_tokens: int = 0
    scale: float | None = None
    softcap: float | None = None
    sink_logits: bool = False
    alibi: str | None = None  # slopes by "head" or by "request"
    q_scale: str | None = None  # each one of SCALE_KINDS; q has no pages
    k_scale: str | None = None
    v_scale: str | None = None
    invariant: bool = False
    mixed_precision: bool = False
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def q_lens(self):
        return [q_len for q_len, _ in self.requests]

    @property
    def kv_lens(self):
        return [kv_len for _, kv_len in self.requests]

    @property
    def slots_a_page(self):
        return 1 if self.layout in FLAT else self.page_size

    def __repr__(self):
        changed = (f.name for f in dataclasses.fields(self) if repr(getattr(self, f.name)) != repr(f.default))
        return "Case(" + ", ".join(f"{name}={getattr(self, name)!r}" for name in changed) + ")"


@dataclass
class Data:
    """Stored values in fp32, request after request. `build` rounds them to the case's dtypes."""

    q: torch.Tensor  # [queries, Hq, D]
    k: torch.Tensor  # [keys, H, D]
    v: torch.Tensor
    rule: torch.Tensor | None
    options: (
        dict  # attention's keywords; scales by token are [queries, Hq] or [keys, H], and indices are of `k`
    )


@dataclass
class Call:
    case: Case
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    table: dict  # the arguments of the batch's constructor
    options: dict  # attention's keywords that the reference takes too
    out: torch.Tensor
    largest_product: float
    packed: torch.Tensor | None = None  # the bytes behind the caches, in that layout

    @property
    def queries(self):
        """`q` as it is given. Its parts lie apart, and the first is head by head, as a latent model's is."""
        if self.case.q_split is None:
            return self.q
        first, second = self.q.tensor_split([self.case.q_split], -1)
        return first.transpose(0, 1).contiguous().transpose(0, 1), second

    @property
    def plain(self):
        """q, K and V as plain tensors."""
        if self.packed is None:
            return self.q, self.k_cache, self.v_cache
        real = unpacked(self.packed)
        return self.q, real, real[..., :512]

    def batch(self):
        return CONSTRUCTORS[self.case.form](**self.table)

    def run(self, backend, path, batch=None):
        """`out` and lse. `out` is poisoned first, so an element that is not written shows."""
        self.out.fill_(torch.nan)
        out, lse = self._call(pagefill.attention, backend, path, batch)
        assert out is self.out
        return out.clone(), lse

    def explain(self, backend, path):
        return self._call(pagefill.explain, backend, path, None)

    def reference(self):
        return reference.attention(*self.plain, self.batch(), **self.options)

    def expected(self):
        return expect(*self.plain, self.batch(), self.options, self.out.dtype, self.largest_product)

    def assert_right(self, out, lse):
        if report := describe_faults(self.case, out, lse, self.expected()):
            pytest.fail(f"{self.case}\n{report}")

    def _call(self, function, backend, path, batch):
        how = {"invariant": self.case.invariant, "backend": backend.name, "path": path}
        how["mixed_precision"] = self.case.mixed_precision
        tensors = self.queries, self.k_cache, self.v_cache
        return function(*tensors, batch or self.batch(), **self.options, **how, out=self.out, return_lse=True)


def check(case, backend, path, data=None):
    """Run a case, fail unless it agrees with the reference, and return `out` and lse."""
    skip_unless_taken(case, backend)
    return check_call(build(case, backend.device, data), backend, path)


def check_call(call, backend, path, batch=None):
    out, lse = call.run(backend, path, batch)
    if report := describe_faults(call.case, out, lse, call.expected()):
        build_key = call.explain(backend, path).build
        pytest.fail(f"{call.case}\non {backend.name}, {path}: {build_key}\n{report}", pytrace=False)
    return out, lse


def assert_only_nan(call, backend, expected, rows):
    """Those rows of the results are NaN throughout, and all others as `expected`."""
    out, lse = call.run(backend, "direct")
    harmed = torch.zeros(lse.shape, dtype=torch.bool, device=lse.device)
    harmed[rows] = True
    assert out[harmed].isnan().all() and lse[harmed].isnan().all()
    assert not faults(out, expected.out, expected.out_bound)[~harmed].any()
    assert not faults(lse, expected.lse, expected.lse_bound)[~harmed].any()


def skip_unless_taken(case, backend):
    """The Hopper backend does not take every dtype and head size."""
    if backend.name == "hopper":
        dtypes = (dtype_name(dtype) for dtype in (case.dtype, case.cache_dtype or case.dtype))
        try:
            problem = problem_for(Layer(1, 1, case.head_size, case.value_size, *dtypes))
            backends.load(backend.name).require_supported(problem)
        except pagefill.PagefillError as error:
            pytest.skip(str(error))


def draw(case, device):
    host, bulk = torch.Generator().manual_seed(case.seed), torch.Generator(device).manual_seed(case.seed)
    queries, keys = sum(case.q_lens), sum(case.kv_lens)

    def normal(shape, scale_kind):
        return torch.randn(shape, generator=bulk, device=device) * (SCALED_SIZE if scale_kind else 1)

    def uniform(*shape):
        return torch.rand(shape, generator=host).to(device)

    def scale(kind, tokens, heads):
        shape = {"head": (heads,), "token": (tokens, heads)}.get(kind, (1,))
        value = (0.5 + uniform(*shape)) / SCALED_SIZE
        return None if kind is None else value.item() if kind == "number" else value

    q = normal((queries, case.q_heads, case.head_size), case.q_scale)
    k = normal((keys, case.kv_heads, case.head_size), case.k_scale)
    v = normal((keys, case.kv_heads, case.value_size or case.head_size), case.v_scale)
    slopes = (len(case.requests), case.q_heads) if case.alibi == "request" else (case.q_heads,)
    options = {name: getattr(case, name) for name in ("causal", "window", "sink_tokens", "scale", "softcap")}
    options["sink_logits"] = 8 * uniform(case.q_heads) - 2 if case.sink_logits else None
    options["alibi_slopes"] = 2 ** (-1 - 7 * uniform(*slopes)) if case.alibi else None
    options["q_scale"] = scale(case.q_scale, queries, case.q_heads)
    options["k_scale"] = scale(case.k_scale, keys, case.kv_heads)
    options["v_scale"] = scale(case.v_scale, keys, case.kv_heads)
    if case.top_k is not None:
        options["key_indices"] = draw_key_indices(case, host)
    return Data(q, k, v, draw_rule(case, host) if case.rule else None, options)


def build(case, device, data=None):
    data = data or draw(case, device)
    host, options = torch.Generator().manual_seed(case.seed), dict(data.options)
    seen = _seen_keys(case, data, device)
    pages, slots = allocate(case, host)

    table = write_table(case, slots, (seen.cpu() & (case.top_k is None)).split(case.kv_lens), host)
    table |= {case.rule: data.rule} if case.rule else {}
    table = {name: hold(tensor, case.holder, device) for name, tensor in table.items()}
    table["max_kv_tokens"] = sum(case.kv_lens) + case.spare_entries
    table |= {} if case.share_prefixes else {"share_prefixes": False}
    table |= {"page_size": case.run} if case.form == "token_table" else {}

    places = torch.cat([torch.arange(0), *slots])
    if case.top_k is not None:
        options["key_indices"] = _listed_slots(case, options["key_indices"], places, device)
    first_key = torch.full((pages * case.slots_a_page,), len(places))
    first_key.scatter_reduce_(0, places, torch.arange(len(places)), "amin")
    places, sources = places.to(device)[seen], first_key[places].to(device)[seen]

    def pool(by_key):
        flat = torch.full((pages * case.slots_a_page, *by_key.shape[1:]), case.poison, device=device)
        flat[places] = by_key[sources]
        return flat.unflatten(0, (pages, case.slots_a_page))

    def padded(by_query):
        return torch.cat([by_query, by_query.new_full((case.padding, *by_query.shape[1:]), case.poison)])

    packed = pack(pool(data.k), host) if case.layout == "packed" else None
    if packed is None:
        caches = arrange(case.layout, pool(data.k), pool(data.v), case.cache_dtype or case.dtype, case.poison)
    else:
        caches = pagefill.packed_view(packed, "deepseek_v32")
    if case.q_scale == "token":
        options["q_scale"] = padded(options["q_scale"])
    for name in ("k_scale", "v_scale"):
        if getattr(case, name) == "token":
            options[name] = pool(options[name])
        elif getattr(case, name) == "page":
            by_page = options[name] * (0.5 + torch.rand(pages, 1, case.kv_heads, generator=host).to(device))
            used = pool(torch.zeros(len(seen), 1, device=device)).eq(0).any(1, keepdim=True)
            options[name] = torch.where(used, by_page, case.poison)

    q = padded(data.q)
    out_dtype = case.out_dtype or (BF16 if case.dtype.itemsize == 1 else case.dtype)
    out = q.new_empty(*q.shape[:2], data.v.shape[-1])
    q, out = _rows(q, case.dtype, case), _rows(out, out_dtype, case)
    product = _longest(data.q, options["q_scale"]) * _longest(data.k, options["k_scale"])
    return Call(case, q, *caches, table, options, out, product, packed)


def _seen_keys(case, data, device):
    """Whether some query of its request sees each key, by the reference's reading."""
    if case.top_k is not None:
        return torch.isin(torch.arange(len(data.k)), data.options["key_indices"]).to(device)
    starts = bounds_of(case.kv_lens)
    rule = {case.rule: data.rule.to(device)} if case.rule else {}
    table = pagefill.Batch.from_varlen(bounds_of(case.q_lens), starts, **rule)._table
    seen, rows = (
        torch.zeros(len(data.k), dtype=torch.bool, device=device),
        torch.arange(len(data.q), device=device),
    )
    for queries in reference._queries(table, rows, 1, 1, case.causal, case.window, case.sink_tokens):
        seen[queries.slots] = True
    return seen


def _listed_slots(case, keys, places, device):
    """`key_indices`. Those of padding are far beyond the pool."""
    slots = keys.clone()
    slots[keys >= 0] = places[keys[keys >= 0]]
    slots = torch.cat([slots, slots.new_full((case.padding, *slots.shape[1:]), 2**30)])
    return hold(slots, "int32" if case.holder in ("host", "list") else case.holder, device)


def _rows(values, dtype, case):
    if not case.strided_q:
        return values.to(dtype)
    tokens, heads, size = values.shape
    wider = torch.full((tokens, heads + 4, size + 16), case.poison, device=values.device).to(dtype)
    return wider[:, 2 : 2 + heads, :size].copy_(values)


def _longest(stored, scale):
    """At least the norm of any real vector."""
    if stored.numel() == 0:
        return 0.0
    largest_scale = torch.as_tensor(1.0 if scale is None else scale).nan_to_num(0, 0, 0).abs().max()
    return float(stored.norm(dim=-1).max()) * float(largest_scale)
