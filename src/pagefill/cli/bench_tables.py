"""Prints what `pagefill bench` found, for a terminal or as Markdown."""

from collections.abc import Callable, Mapping, Sequence

from pagefill.bench import summary
from pagefill.bench.results import Report, Result, Row
from pagefill.cli import common


def _number(value: float | None, factor: float = 1.0, digits: int = 3) -> str:
    return "" if value is None else common.digits(value * factor, digits)


def _ratio(value: float | None, places: int = 3) -> str:
    return "" if value is None else f"{value:.{places}f}x"


def _share(row: Row) -> str:
    return "" if row.share is None else f"{row.share:.0%}"


def _error(row: Row) -> str:
    return "WRONG " * (not row.right) + ("nan" if row.error is None else f"{row.error:.1e}")


_COLUMNS: Mapping[str, Callable[[Row], str]] = {
    "": lambda row: row.name,
    ">ms": lambda row: _number(row.ms, digits=4),
    ">+-%": lambda row: f"{row.spread * 100:.1f}",
    ">TFLOP/s": lambda row: _number(row.tflops),
    ">GB/s": lambda row: _number(row.gbps),
    ">ceiling": _share,
    ">error": _error,
    ">plan us": lambda row: _number(row.planning_ms, 1e3),
    ">host us": lambda row: _number(row.planning_host_ms, 1e3),
    ">peak MiB": lambda row: _number(row.peak_mib),
    ">scratch MiB": lambda row: _number(row.scratch_mib),
    "path": lambda row: row.path or "",
    ">time": lambda row: _ratio(row.time_ratio),
    ">rate": lambda row: _ratio(row.rate_ratio),
    "versus": lambda row: row.versus or "",
}


class Printer:
    def __init__(self, markdown: bool) -> None:
        self._markdown, self._console = markdown, common.console()

    def line(self, text: str, style: str | None = None) -> None:
        self._console.print(text + "\n" * self._markdown, style=style, soft_wrap=True)

    def _heading(self, text: str) -> None:
        self.line(f"### {text}" if self._markdown else f"\n{text}", "bold")

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Without the columns that are empty. Headings that start with `>` head numbers."""
        columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
        if not columns:
            return
        headings, *rows = zip(*columns, strict=True)
        if self._markdown:
            rule = ["--:" if heading.startswith(">") else "---" for heading in headings]
            lines = [heading.lstrip(">") for heading in headings], rule, *rows
            self.line(
                "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in cells)} |" for cells in lines)
            )
        else:
            table = common.table(*headings)
            for cells in rows:
                table.add_row(*cells)
            self._console.print(table)

    def header(self, report: Report) -> None:
        shrunk = f", lengths divided by {report.shrink}" if report.shrink > 1 else ""
        self.line(f"Backend {report.backend} on {report.device}, mean of {report.rounds} rounds{shrunk}")
        self.line(", ".join(f"{package} {version}" for package, version in report.versions.items()))
        ceilings = report.ceilings
        rates = [f"{_number(rate)} TFLOP/s in {dtype}" for dtype, rate in ceilings.tflops.items()]
        rates += [f"{_number(ceilings.gbps)} GB/s"] * bool(ceilings.gbps)
        self.line(f"Ceilings: {', '.join(rates) or 'none'}")
        for name, reason in ceilings.absent.items():
            self.line(f"The ceiling for {name} was not measured: {reason[:200]}", "dim")

    def result(self, result: Result) -> None:
        copies = result.rows[0].copies if result.rows else 1
        self._heading(
            f"{result.workload}: {result.description}" + f", {copies} copies by turns" * (copies > 1)
        )
        self.table(list(_COLUMNS), [[cell(row) for cell in _COLUMNS.values()] for row in result.rows])
        for name, value in result.figures.items():
            self.line(f"{name}: {common.digits(value)}")
        for name, reason in result.absent.items():
            self.line(f"{name} did not run: {reason[:120]}", "dim")
        for name, reason in result.failures.items():
            self.line(f"{name} FAILED: {reason}", "red")

    def summary(self, report: Report) -> None:
        found = summary.standings(report.results)
        if not any(standing.peer for standing in found):
            return
        self._heading(f"Against the fastest peer, on {report.device}")
        headings = "workload", ">ms", ">TFLOP/s", ">GB/s", ">ceiling", "fastest peer", ">its ms", ">speedup"
        self.table([*headings, ">+-%", "verdict"], [_standing(standing) for standing in found])
        groups = summary.by_group(found)
        for name, members in (groups | ({"all": found} if len(groups) > 1 else {})).items():
            if mean := summary.geometric_mean(members):
                counted = sum(standing.speedup is not None for standing in members)
                self.line(f"Geometric mean, {name}: {mean:.3f}x, over {counted} of {len(members)} workloads")
        slower = [standing.workload for standing in found if standing.verdict == "slower"]
        self.line(f"Slower by more than the spread: {', '.join(slower) or 'none'}")


def _standing(standing: summary.Standing) -> list[str]:
    ours, peer, speedup = standing.ours, standing.peer, standing.speedup
    return [
        standing.workload,
        *(_COLUMNS[name](ours) if ours else "" for name in (">ms", ">TFLOP/s", ">GB/s", ">ceiling")),
        *(_COLUMNS[name](peer) if peer else "" for name in ("", ">ms")),
        _ratio(speedup, 2),
        f"{standing.spread * 100:.1f}" if speedup else "",
        standing.verdict,
    ]
