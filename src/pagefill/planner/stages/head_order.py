"""Decides how many of the first records are taken head by head.

Workers that read the same keys at about the same time fetch them from memory once between them. Taken record
by record, a wave of items is spread over every head, and over all requests of like length, so few do. The
traffic saved is power, which limits long prefill.
"""

import triton.language as tl

from pagefill.jit.triton_language import constants, inline
from pagefill.planner.stages.balance import COST, tally

SHARING = constants(
    TILES=8,  # with fewer row tiles a request is bound by memory, which likes a token's heads read together
)


@inline
def count_by_head(
    steps: tl.tensor,
    records: tl.tensor,
    uncut: tl.tensor,
    request_tiles: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    """None of the first `uncut` of the `records` is cut. The longest one's request has `request_tiles`."""
    # The last head's long records start late, so lengths may differ only by what half of that head's own load
    # can level. Cuts were made to fit the workers' loads, which must then move by less than a cut gains.
    spread = mean // tl.where(uncut < records, COST.GAIN, 2 * heads)
    candidates = tl.where(request_tiles >= SHARING.TILES, uncut, 0)
    count, _ = tally(steps, candidates, tl.load(steps) - spread)
    return count
