"""Decides how many of the first records are taken head by head.

Workers that read the same keys at about the same time fetch them from memory once between them. Taken record
by record, a wave of items is spread over every head, and over all requests of like length, so few do. The
traffic saved is power, which limits long prefill.
"""

import triton.language as tl

from pagefill.jit.triton_language import constants, jit
from pagefill.planner.stages.balance import COST, tally

SHARING = constants(
    TILES=8,  # with fewer row tiles a request is bound by memory, which likes a token's heads read together
    ITEMS=64,  # unless it has so many items that its tiles would not run at the same time
    HEADS=64,  # with this many, a wave taken record by record shares next to nothing
    GAIN=8,  # so that sharing is worth more than 1 / GAIN of the time
)


@jit
def count_by_head(
    steps: tl.tensor,
    records: tl.tensor,
    unsplit: tl.tensor,
    request_tiles: tl.tensor,
    has_decode_queue: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    """The first `unsplit` of the `records` are whole. The longest one's request has `request_tiles`."""
    count = records * 0
    # Beside a decode queue, a request's tiles could fall into two waves, each of which would fetch its keys.
    run_apart = (request_tiles * heads >= SHARING.ITEMS) | has_decode_queue
    if (request_tiles >= SHARING.TILES) | (request_tiles > 1) & run_apart:
        # The last head's long records start late, so lengths may differ only by what half of that head's own
        # load can level. With many heads that is little, but sharing is worth more than the share that it
        # may cost. Splits were made to fit the workers' loads, which must then move by less than those gain.
        fraction = tl.where(heads >= SHARING.HEADS, SHARING.GAIN, tl.minimum(2 * heads, COST.GAIN))
        spread = mean // tl.where(unsplit < records, COST.GAIN, fraction)
        count, _ = tally(steps, unsplit, tl.load(steps) - spread)
    return count
