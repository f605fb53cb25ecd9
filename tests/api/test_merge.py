"""`merge`."""

import pytest
import torch

import pagefill
from api_support import everywhere, running
from cases import BF16, FP16, FP32
from pagefill import reference


def parts(count, dtype, device, size=72):
    generator = torch.Generator().manual_seed(count)
    outs = torch.randn(count, 21, 3, size, generator=generator).to(device, dtype)
    return outs, (5 * torch.randn(count, 21, 3, generator=generator)).to(device)


def assert_merged(found, outs, lses):
    outs, lses = outs.cpu().double(), lses.cpu().double()
    weights = lses.softmax(0).nan_to_num(0)[..., None]
    wanted = (weights * outs.where(lses[..., None] > -torch.inf, 0)).sum(0)
    out, lse = found
    assert lse.dtype == FP32
    torch.testing.assert_close(out.cpu().double(), wanted, rtol=torch.finfo(out.dtype).eps, atol=1e-5)
    torch.testing.assert_close(lse.cpu().double(), lses.logsumexp(0), rtol=1e-6, atol=1e-5)


@everywhere
@pytest.mark.parametrize(("count", "dtype"), [(1, FP32), (2, BF16), (5, FP16)])
def test_lists_and_stacks(where, count, dtype):
    with running(where) as device:
        outs, lses = parts(count, dtype, device)
        for found in (pagefill.merge(outs, lses), pagefill.merge(list(outs), tuple(lses))):
            assert found[0].dtype == dtype
            assert_merged(found, outs, lses)


@everywhere
def test_empty_parts_are_neutral_and_large_ones_do_not_overflow(where):
    with running(where) as device:
        outs, lses = parts(2, BF16, device)
        lses[0, :9], lses[1, 5:12] = -torch.inf, -torch.inf
        outs[lses == -torch.inf] = torch.nan
        lses[0, 15], lses[:, 16] = 1e4, -1e4
        found = pagefill.merge(outs, lses)
    assert_merged(found, outs, lses)
    assert (found[0][5:9] == 0).all()


@everywhere
def test_a_flagged_row_stays_nan(where):
    with running(where) as device:
        outs, lses = parts(2, BF16, device)
        lses[1, 4], lses[0, 4, 0] = torch.nan, -torch.inf
        out, lse = pagefill.merge(outs, lses)
    assert out.isnan().all(-1).equal(lses[1].isnan()) and lse.isnan().equal(lses[1].isnan())


@everywhere
def test_strided_parts_and_other_destinations(where):
    with running(where) as device:
        outs, lses = parts(2, FP16, device)
        listed = [outs[0].transpose(0, 1).contiguous().transpose(0, 1), outs[1].clone()]
        transposed = lses.transpose(1, 2).contiguous().transpose(1, 2)
        for out in (torch.empty(21, 5, 80, device=device)[:, 1:4, :72], listed[1]):
            found = pagefill.merge(listed, transposed, out=out)
            assert found[0] is out
            assert_merged(found, outs, lses)


@everywhere
def test_no_tokens(where):
    with running(where) as device:
        out, lse = pagefill.merge(torch.empty(2, 0, 3, 8, device=device), torch.empty(2, 0, 3, device=device))
    assert (out.shape, lse.shape) == ((0, 3, 8), (0, 3))


def test_merging_two_halves_equals_one_pass():
    q, k, v = torch.randn(3, 30, 2, 16, generator=torch.Generator().manual_seed(0))

    def over(keys):
        batch = pagefill.Batch.from_varlen([0, 30], [keys.start, keys.stop])
        return pagefill.attention(q, k, v, batch, causal=False, return_lse=True)

    merged = pagefill.merge(*zip(over(range(11)), over(range(11, 30)), strict=True))
    whole = pagefill.Batch.from_varlen([0, 30])
    wanted = reference.attention(q, k, v, whole, causal=False, return_lse=True)
    torch.testing.assert_close(merged, tuple(part.float() for part in wanted))
