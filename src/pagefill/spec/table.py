"""A batch's metadata in one shape, whichever constructor it came through."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from pagefill.errors import refusal, require_tensor, shown

Form = Literal["block_table", "page_list", "token_table", "varlen"]
Rule = Literal["none", "mask", "tree_mask", "key_ranges"]
Integers = torch.Tensor | Sequence[int] | Sequence[Sequence[int]]
_INTEGERS = (torch.int32, torch.int64)


class Table(NamedTuple):
    """Tensors are int32 or int64 (masks bool), with any strides. Their contents are not checked here.

    With S the page size, key j of request b lies in slot `page * S + row`:

    | form        | entries      | starts       | where key j is                                 |
    |-------------|--------------|--------------|------------------------------------------------|
    | block_table | block_table  |              | page entries[b, j // S], row j % S             |
    | page_list   | page_indices | kv_indptr    | page entries[starts[b] + j // S], row j % S    |
    | token_table | req_to_token | req_indices  | slot entries[starts[b], j]                     |
    | varlen      |              | cu_seqlens_k | slot starts[b] + j                             |

    A request has `kv_lens[b]` keys. Without `kv_lens`, it has its whole span `starts[b + 1] - starts[b]`, of
    tokens (varlen) or of pages, the last of which holds `last_page_lens[b]` keys (1 to S) if that is given.
    """

    form: Form
    cu_seqlens_q: torch.Tensor
    entries: torch.Tensor | None = None
    starts: torch.Tensor | None = None
    kv_lens: torch.Tensor | None = None
    last_page_lens: torch.Tensor | None = None
    run: int = 1
    """A token table's promise: keys `n * run` on lie in `run` adjacent slots from a multiple of `run`."""
    max_kv_tokens: int | None = None
    rule: Rule = "none"
    rule_data: torch.Tensor | None = None
    share_prefixes: bool = True

    @property
    def requests(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1

    def signature(self) -> tuple[object, ...] | None:
        """All that the host knows of it, short of addresses; or None if any of it is not on a GPU."""
        form, cu_q, entries, starts, kv_lens, last_page_lens, run, bound, rule, data, shares = self
        parts: list[object] = [form, run, bound, rule, shares, kv_lens is None]
        for tensor in (cu_q, entries, starts, kv_lens, last_page_lens, data):
            if tensor is not None:
                if (device := tensor.get_device()) < 0:
                    return None
                parts += tensor.shape, tensor.stride(), tensor.dtype, device
        return tuple(parts)

    def keys_per_entry(self, page_size: int) -> int:
        return page_size if self.form in ("block_table", "page_list") else 1


# What callers know each form's `entries` and `starts` as, for messages.
ENTRIES_NAME = {"block_table": "block_table", "page_list": "page_indices", "token_table": "req_to_token"}
STARTS_NAME = {"page_list": "kv_indptr", "token_table": "req_indices", "varlen": "cu_seqlens_k"}


def named_tensors(table: Table) -> list[tuple[str, torch.Tensor]]:
    """The tensors that a table has, under the names that callers know."""
    every = (
        ("cu_seqlens_q", table.cu_seqlens_q),
        (ENTRIES_NAME.get(table.form, ""), table.entries),
        (STARTS_NAME.get(table.form, ""), table.starts),
        ("kv_lens", table.kv_lens),
        ("last_page_lens", table.last_page_lens),
        (table.rule, table.rule_data),
    )
    return [(name, tensor) for name, tensor in every if tensor is not None]


def as_integers(name: str, value: Integers, shape: Sequence[int | str]) -> torch.Tensor:
    """`value` as an integer tensor of `shape`, where a string stands for any size. Tensors are borrowed."""
    tensor = value if isinstance(value, torch.Tensor) else _from_lists(value, shape)
    if (
        tensor is not None
        and tensor.dtype in _INTEGERS
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and len(sizes := tensor.shape) == len(shape)
    ):
        for axis, size in enumerate(shape):  # `all` is slower
            if type(size) is not str and sizes[axis] != size:
                break
        else:
            return tensor
    if isinstance(value, torch.Tensor):
        require_tensor(name, value)
    wanted = ", ".join(map(str, shape))  # only here, since printing a traced size fixes it
    listed = isinstance(value, (list, tuple)) and any(isinstance(row, torch.Tensor) for row in value)
    mend = ": one tensor, with short rows padded by -1" if listed else ""
    found = "a list of tensors" if listed else shown(value if tensor is None else tensor)
    raise refusal(name, found, f"int32 or int64 values of shape [{wanted}]{mend}")


def as_flags(name: str, value: torch.Tensor | Sequence[bool]) -> torch.Tensor:
    """`value` as a flat bool tensor."""
    tensor = (
        require_tensor(name, value)
        if isinstance(value, torch.Tensor)
        else _from_lists(value, ["n"], torch.bool)
    )
    if tensor is None or tensor.dtype != torch.bool or tensor.dim() != 1:
        raise refusal(name, shown(value), "flat bool values, a row-major block a request")
    return tensor


def _from_lists(
    value: object, shape: Sequence[int | str], if_empty: torch.dtype = torch.int64
) -> torch.Tensor | None:
    if isinstance(value, (list, tuple)) and shape[1:] and isinstance(shape[1], str):
        value = _padded(value)
    try:
        tensor = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if tensor.numel() == 0:  # an empty list has neither a dtype nor inner sizes
        inner = [0 if isinstance(size, str) else size for size in shape[tensor.dim() :]]
        return torch.zeros([*tensor.shape, *inner], dtype=if_empty, device="cpu")
    return tensor


def _padded(rows: Sequence[object]) -> Sequence[object]:
    """Lists of unequal length as a rectangle. The filler is no page, so a request that needs it is bad."""
    lists = [row for row in rows if isinstance(row, (list, tuple))]
    if len(lists) != len(rows):
        return rows
    width = max(map(len, lists), default=0)
    return [[*row, *[-1] * (width - len(row))] for row in lists]
