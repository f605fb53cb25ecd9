"""Says where a result is out of bounds, in terms of its case."""

import torch

from case_bounds import faults
from case_tables import bounds_of


def describe_faults(case, out, lse, expected):
    """Where the results are out of bounds, request by request; empty if nowhere."""
    assert out.shape == expected.out.shape
    assert (lse.shape, lse.dtype) == (expected.lse.shape, torch.float32)
    lines, starts = [], [*bounds_of(case.q_lens).tolist(), len(out)]
    names = [f"request {number} {lengths}" for number, lengths in enumerate(case.requests)] + ["padding"]
    results = ("out", out, expected.out, expected.out_bound), ("lse", lse, expected.lse, expected.lse_bound)
    for result, found, wanted, bound in results:
        wrong = faults(found, wanted, bound)
        if not wrong.any():
            continue
        excess = ((found - wanted).abs() / bound).nan_to_num(torch.inf) * wrong
        worst = tuple(int(i) for i in torch.unravel_index(excess.nan_to_num(0).argmax().cpu(), wrong.shape))
        lines.append(
            f"{result}: {int(wrong.sum())} of {wrong.numel()} wrong, {int(found.isnan().sum())} NaN; "
            f"worst at {list(worst)}: {found[worst]:.6g} for {wanted[worst]:.6g} +- {bound[worst]:.2g}"
        )
        places = []
        for name, start, stop in zip(names, starts, starts[1:], strict=False):
            if len(where := wrong[start:stop].nonzero().cpu()):
                axes = zip(("rows", "heads", "columns"), where.T, strict=False)
                places.append(f"  {name}: " + ", ".join(f"{axis} {_runs(at)}" for axis, at in axes))
        lines += places[:8] + ([f"  and {len(places) - 8} more requests"] if len(places) > 8 else [])
    return "\n".join(lines)


def _runs(numbers):
    """As in `0-63,96`."""
    runs = []
    for number in numbers.unique().tolist():
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [f"{first}-{last}" if last > first else f"{first}" for first, last in runs]
    return ",".join(shown if len(shown) <= 8 else [*shown[:6], "...", shown[-1]])
