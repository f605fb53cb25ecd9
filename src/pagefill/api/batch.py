"""The public `Batch`: a description of the requests, with the methods that launch a kernel."""

import torch

from pagefill.errors import require_integer
from pagefill.runtime import positions, torch_ops
from pagefill.spec import batch, limits
from pagefill.spec.memory import needs_operators


class Batch(batch.Batch):
    __doc__ = batch.Batch.__doc__

    def positions(self, tokens: int, page_size: int) -> torch.Tensor:
        """The position in its request of each of `q`'s `tokens` rows: int64, on the table's device.

        Padding gives -1, and so does a request whose length is bad. Under `tree_mask`, a position is the
        prefix's length plus the token's depth. `page_size` is the cache's. This never waits for the GPU.
        """
        return self._locate(tokens, page_size, as_slots=False)

    def slots(self, tokens: int, page_size: int) -> torch.Tensor:
        """Likewise each row's slot, `page * S + row`, for `write_kv`. A negative entry gives -1 too.

        Under `tree_mask`, slots go by the tokens' order.
        """
        return self._locate(tokens, page_size, as_slots=True)

    def _locate(self, tokens: int, page_size: int, as_slots: bool) -> torch.Tensor:
        tokens, page_size = require_integer("tokens", tokens, 0), require_integer("page_size", page_size, 1)
        limits.check_positions(tokens, page_size)
        if needs_operators() or self._is_wrapped:
            return torch_ops.traced_locate(self._table, tokens, page_size, as_slots)
        return positions.locate(self._table, tokens, page_size, as_slots)
