"""Bad table contents. The CPU raises; a GPU gives NaN for that request alone, or raises if asked to."""

from typing import NamedTuple

import pytest
import torch

from case_bounds import faults
from cases import Case, build, check_call
from pagefill import PagefillError

# Request 1 has rows 20 to 29, and 100 keys in 7 pages.
BASE = Case([(20, 70), (10, 100), (5, 40)], padding=2, holder="int64")
PAGE_LIST = BASE.but(form="page_list")
TOKENS = BASE.but(form="token_table", layout="slots")
VARLEN = BASE.but(form="varlen", layout="slots")
SECOND, LAST, EVERY = range(20, 30), range(30, 35), range(37)


class Fault(NamedTuple):
    case: Case
    name: str
    index: object  # for req_to_token, the column of request 1's row
    value: int
    message: str
    rows: range = SECOND


FAULTS = {
    "negative_page": Fault(BASE, "block_table", (1, 3), -1, r"block_table\[1, 3\] is -1, in request 1"),
    "page_past_the_pool": Fault(BASE, "block_table", (1, 6), 17, r"block_table\[1, 6\] is 17, in request 1"),
    "page_past_32_bits": Fault(BASE, "block_table", (1, 0), 2**32 + 1, r"block_table\[1, 0\].*request 1"),
    "page_that_overflows": Fault(BASE, "block_table", (1, 0), 2**60 + 1, r"block_table\[1, 0\].*request 1"),
    "page_of_sink_tokens": Fault(
        BASE.but(window=(5, 0), sink_tokens=1), "block_table", (1, 0), -1, r"block_table\[1, 0\].*request 1"
    ),
    "page_seen_through_a_mask": Fault(
        BASE.but(rule="mask"), "block_table", (1, 4), -1, r"block_table\[1, 4\]"
    ),
    "negative_length": Fault(BASE, "kv_lens", 1, -1, r"kv_lens\[1\] is -1, in request 1"),
    "length_past_the_table": Fault(BASE, "kv_lens", 1, 145, r"kv_lens\[1\] is 145, in request 1"),
    "length_past_32_bits": Fault(BASE, "kv_lens", 1, 2**32 + 100, r"kv_lens\[1\].*request 1"),
    "listed_page": Fault(PAGE_LIST, "page_indices", 7, -5, r"page_indices\[7\] is -5, in request 1"),
    "empty_last_page": Fault(PAGE_LIST, "last_page_lens", 1, 0, r"last_page_lens\[1\] is 0, in request 1"),
    "overfull_last_page": Fault(PAGE_LIST, "last_page_lens", 1, 17, r"last_page_lens\[1\] is 17"),
    "span_past_the_list": Fault(PAGE_LIST, "kv_indptr", 3, 18, r"kv_indptr\[3\] is 18, in request 2", LAST),
    "span_backwards": Fault(PAGE_LIST, "kv_indptr", 3, 11, r"kv_indptr\[3\] is 11, in request 2", LAST),
    "span_before_the_list": Fault(PAGE_LIST, "kv_indptr", 0, -1, r"kv_indptr\[0\] is -1", range(20)),
    "length_past_its_span": Fault(BASE.but(form="page_list_lens"), "kv_lens", 1, 145, r"kv_lens\[1\] is 145"),
    "listed_token": Fault(TOKENS.but(form="page_list_full"), "page_indices", 99, 212, r"page_indices\[99\]"),
    "negative_row": Fault(TOKENS, "req_indices", 1, -1, r"req_indices\[1\] is -1, in request 1"),
    "row_past_the_table": Fault(TOKENS, "req_indices", 1, 4, r"req_indices\[1\] is 4, in request 1"),
    "slot_past_the_pool": Fault(
        TOKENS, "req_to_token", 99, 212, r"req_to_token\[\d, 99\] is 212, in request 1"
    ),
    "misaligned_run": Fault(TOKENS.but(run=16), "req_to_token", 96, 1, r"req_to_token\[\d, 96\].*page_size"),
    "scattered_run": Fault(TOKENS.but(run=16), "req_to_token", 37, 5, r"req_to_token\[\d, 37\].*page_size"),
    "keys_past_the_cache": Fault(
        VARLEN, "cu_seqlens_k", 3, 214, r"cu_seqlens_k\[3\] is 214, in request 2", LAST
    ),
    "keys_backwards": Fault(VARLEN, "cu_seqlens_k", 3, 169, r"cu_seqlens_k\[3\] is 169, in request 2", LAST),
    "queries_start_late": Fault(BASE, "cu_seqlens_q", 0, 1, r"cu_seqlens_q\[0\] is 1", EVERY),
    "queries_backwards": Fault(BASE, "cu_seqlens_q", 2, 19, r"cu_seqlens_q\[2\] is 19, in request 1", EVERY),
    "queries_past_q": Fault(BASE, "cu_seqlens_q", 3, 38, r"cu_seqlens_q\[3\] is 38, in request 2", EVERY),
}


@pytest.fixture
def assert_caught(backend, path, monkeypatch):
    def assert_caught(call, expected, message, rows):
        monkeypatch.setenv("PAGEFILL_CHECK", "0" if backend.name == "cpu" else "1")
        with pytest.raises(PagefillError, match=message):
            call.run(backend, path)
        assert call.out.isnan().all(), "a refused call wrote to out"
        if backend.name == "cpu":
            return
        monkeypatch.delenv("PAGEFILL_CHECK")
        out, lse = call.run(backend, path)
        others = [row for row in EVERY if row not in rows]
        assert out[list(rows)].isnan().all()
        assert lse[list(rows)].isnan().all()
        assert not faults(out, expected.out, expected.out_bound)[others].any()
        assert not faults(lse, expected.lse, expected.lse_bound)[others].any()

    return assert_caught


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_bad_value(backend, assert_caught, fault):
    call = build(fault.case, backend.device)
    expected = call.expected()
    index = (int(call.table["req_indices"][1]), fault.index) if fault.name == "req_to_token" else fault.index
    call.table[fault.name][index] = fault.value
    call.table["max_kv_tokens"] = 1000
    assert_caught(call, expected, fault.message, fault.rows)


@pytest.mark.parametrize("rule", ["mask", "tree_mask"])
def test_a_mask_that_ends_early(backend, assert_caught, rule):
    call = build(BASE.but(rule=rule, spare_entries=0), backend.device)
    expected = call.expected()
    call.table[rule] = call.table[rule][:-1]
    assert_caught(call, expected, f"^{rule} is", LAST)


def test_exceeding_max_kv_tokens_never_truncates(backend, path, assert_caught):
    call = build(BASE, backend.device)
    expected = call.expected()
    call.table["max_kv_tokens"] = 209
    assert_caught(call, expected, "max_kv_tokens is 209.*210", LAST if path == "gather" else range(0))


def test_checking_accepts_bad_entries_that_no_query_sees(backend, path, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CHECK", "1")
    call = build(TOKENS.but(run=16, rule="key_ranges", requests=[(0, 30), (20, 700)]), backend.device)
    assert torch.any(call.table["req_to_token"][int(call.table["req_indices"][1]), :700] == -1)
    check_call(call, backend, path)
