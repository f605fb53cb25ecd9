"""Draws the speedup over the fastest peer, a bar for each workload."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pagefill.bench import summary
from pagefill.bench.files import write_whole
from pagefill.bench.results import Report
from pagefill.errors import PagefillError, refusal

_INK, _FAINT = "#1f2328", "#656d76"
_COLOURS = {"faster": "#2f6fbd", "level": "#9aa4af", "slower": "#d9730d"}
# Text stays text and ids are fixed, so that an SVG is small and the same results give the same bytes.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "pagefill", "font.size": 9, "text.parse_math": False}


def require_drawable(path: Path) -> None:
    """Raise now what would stop `draw` after a long run."""
    if path.suffix.lower() not in (".svg", ".png"):
        raise refusal("--chart", path, "a name that ends with .svg or .png")
    if not path.parent.is_dir():
        raise refusal("--chart", path, "a file in a folder that exists")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise PagefillError("--chart needs matplotlib: pip install 'pagefill[plot]'") from error


def draw(reports: Sequence[Report], path: Path) -> None:
    import matplotlib

    merged = summary.combined(reports)
    if len(merged) > 1:
        raise PagefillError(
            "--chart shows one device, backend, --shrink and --layers, but the results have several"
        )
    groups = summary.by_group(summary.standings(merged[0].results if merged else []))
    if not any(map(summary.geometric_mean, groups.values())):
        raise PagefillError("--chart has nothing to draw: in no workload did pagefill and a peer both run")
    data, kind = io.BytesIO(), path.suffix[1:].lower()
    with matplotlib.rc_context(_STYLE):
        metadata = {"Date": None, "Creator": None} if kind == "svg" else {"Software": None}
        _figure(merged[0], groups).savefig(data, format=kind, dpi=150, metadata=metadata)
    write_whole("--chart", path, data.getvalue())


def _figure(report: Report, groups: dict[str, list[summary.Standing]]) -> Any:
    from matplotlib.figure import Figure

    lines = sum(len(found) + 1.3 for found in groups.values())
    figure = Figure(figsize=(7, 0.85 + 0.22 * lines), layout="constrained")
    axes = figure.add_subplot()
    longest = max(1, *((s.speedup or 0) * (1 + s.spread) for found in groups.values() for s in found))
    names, y = {}, 0.0
    for group, found in groups.items():
        mean = summary.geometric_mean(found)
        heading = f"{group}: geometric mean {mean:.2f}x" if mean else group
        axes.text(
            0.008 * longest, y, heading, va="center", weight="bold", color=_INK, backgroundcolor="white"
        )
        for n, standing in enumerate(found, 1):
            names[y + n] = standing.workload
            _bar(axes, y + n, standing, 1.12 * longest)
        axes.vlines(1, y + 0.5, y + len(found) + 0.5, color=_INK, linewidth=0.8)
        y += len(found) + 1.3

    shrunk = f", lengths divided by {report.shrink}" if report.shrink > 1 else ""
    figure.suptitle(f"pagefill against the fastest peer, on {report.device}{shrunk}", color=_INK, size=11)
    axes.set(xlim=(0, 1.13 * longest), ylim=(y - 0.7, -0.7))
    axes.set_xlabel(
        f"the peer's time over pagefill's, for {summary.measured(report)}; grey is within the spread",
        color=_FAINT,
    )
    axes.set_yticks(list(names), list(names.values()), color=_INK)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", colors=_FAINT)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT)
    return figure


def _bar(axes: Any, y: float, standing: summary.Standing, margin: float) -> None:
    """The bar, and in columns from `margin` on its figure and the peer."""
    speedup = standing.speedup
    if speedup and standing.peer:
        whisker = {"xerr": speedup * standing.spread, "error_kw": {"elinewidth": 0.8, "ecolor": _INK}}
        axes.barh(y, speedup, 0.7, color=_COLOURS[standing.verdict], **whisker)
        axes.text(margin, y, f"{speedup:.2f}x", ha="right", va="center", color=_INK, weight="bold")
    note = standing.peer.name if speedup and standing.peer else standing.verdict
    axes.text(1.02 * margin, y, note, va="center", color=_FAINT)
