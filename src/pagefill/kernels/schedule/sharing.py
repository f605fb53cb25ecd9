"""Decides how many of the first records are taken head by head.

Workers that read the same keys at about the same time fetch them from memory once between them. Taken record
by record, a wave of items is spread over every head, and over all requests of like length, so few do. The
traffic saved is power, which limits long prefill.
"""

import triton.language as tl

from pagefill.kernels.schedule.balance import COST, tally
from pagefill.kernels.schedule.language import constants, inline

SHARING = constants(
    TILES=8,  # with fewer row tiles a request is bound by memory, which likes a token's heads read together
)


@inline
def count_by_head(
    steps: tl.tensor,
    records: tl.tensor,
    whole: tl.tensor,
    request_tiles: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    """The first `whole` of the `records` are uncut. The longest one's request has `request_tiles`."""
    # The last head's long records start late. That does no harm if its own work can level them, unless cuts
    # were made to fit the workers' loads.
    spread = mean // tl.where(whole < records, COST.GAIN, 2 * heads)
    candidates = tl.where(request_tiles >= SHARING.TILES, whole, 0)
    count, _ = tally(steps, candidates, tl.load(steps) - spread)
    return count
