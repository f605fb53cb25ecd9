"""A refusal carries its argument's name, also from one process to another."""

import pickle

import pytest
import torch

import pagefill
from pagefill.compat import flash_attn

Q, CACHE = torch.zeros(1, 2, 16), torch.zeros(1, 4, 2, 16)


def attend(q=Q, lens=(1,), **options):
    return pagefill.attention(
        q, CACHE, CACHE, pagefill.Batch.from_block_table([0, 1], [[0]], lens), **options
    )


def attend_as_a_peer():
    return flash_attn.flash_attn_with_kvcache(Q[None], CACHE, CACHE, cache_seqlens=torch.tensor([5]))


@pytest.mark.parametrize(
    ("call", "argument", "start"),
    [
        (lambda: attend(scale="1"), "scale", "scale is '1'"),
        (lambda: attend(lens=[5]), "kv_lens", "kv_lens[0] is 5"),
        (lambda: attend(out=CACHE[0, :1]), "out", "out shares memory"),
        (lambda: attend(q=Q.clone().requires_grad_()), "q", "q requires gradients"),
        (attend_as_a_peer, "cache_seqlens", "cache_seqlens[0] is 5"),
    ],
)
def test_a_refusal_carries_its_argument(call, argument, start):
    with pytest.raises(pagefill.PagefillError) as caught:
        call()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error), error.argument) == (pagefill.PagefillError, argument)
        assert str(error).startswith(start)


def test_a_plain_message_has_no_argument():
    error = pickle.loads(pickle.dumps(pagefill.PagefillError("No backend runs here")))
    assert (str(error), error.argument) == ("No backend runs here", None)
