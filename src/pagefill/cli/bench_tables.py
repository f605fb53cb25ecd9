"""Prints what `pagefill bench` found, for a terminal or as Markdown."""

import collections
from collections.abc import Callable, Mapping, Sequence

from pagefill.bench import summary
from pagefill.bench.results import Check, Report, Result, Role, Row
from pagefill.cli import common


def _number(value: float | None, factor: float = 1.0, digits: int = 3) -> str:
    return "" if value is None else common.digits(value * factor, digits)


def _ratio(value: float | None, places: int = 3) -> str:
    return "" if value is None else f"{value:.{places}f}x"


def _share(row: Row) -> str:
    return "" if row.share is None else f"{row.share:.0%}"


def _error(row: Row) -> str:
    return "WRONG " * (not row.right) + ("nan" if row.error is None else f"{row.error:.1e}")


def _status(check: Check) -> str:
    return "failed" if check.failure else "passed"


_COLUMNS: Mapping[str, Callable[[Row], str]] = {
    "": lambda row: row.name,
    ">step ms": lambda row: _number(row.step_ms, digits=4),
    ">layer ms": lambda row: _number(row.ms, digits=4),
    ">+-%": lambda row: f"{row.spread * 100:.1f}",
    ">TFLOP/s": lambda row: _number(row.tflops),
    ">GB/s": lambda row: _number(row.gbps),
    ">ceiling": _share,
    ">error": _error,
    ">plan us": lambda row: _number(row.planning_ms, 1e3),
    ">host plan us": lambda row: _number(row.planning_host_ms, 1e3),
    ">call us": lambda row: _number(row.layer_host_ms, 1e3),
    ">first us": lambda row: _number(row.first_host_ms, 1e3),
    ">write us": lambda row: _number(row.write_host_ms, 1e3),
    ">peak MiB": lambda row: _number(row.peak_mib),
    ">scratch MiB": lambda row: _number(row.scratch_mib),
    "path": lambda row: row.path or "",
    ">time": lambda row: _ratio(row.time_ratio),
    ">rate": lambda row: _ratio(row.rate_ratio),
    "versus": lambda row: row.versus or "",
}

_FURTHER_SUMMARIES: Mapping[str, tuple[Role, str]] = {
    "the fastest peer that is given the prefixes by hand": ("peer by hand", ""),
    "FlashMLA alone": ("peer", "FlashMLA"),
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
        device = f"{report.device} ({report.chip})" if report.chip else report.device
        self.line(f"Backend {report.backend} on {device}, mean of {report.rounds} rounds{shrunk}")
        self.line(", ".join(f"{package} {version}" for package, version in report.versions.items()))
        ceilings = report.ceilings
        rates = [f"{_number(rate)} TFLOP/s in {dtype}" for dtype, rate in ceilings.tflops.items()]
        rates += [f"{_number(ceilings.gbps)} GB/s"] * bool(ceilings.gbps)
        self.line(f"Ceilings: {', '.join(rates) or 'none'}")
        for name, reason in ceilings.absent.items():
            self.line(f"The ceiling for {name} was not measured: {reason[:200]}", "dim")
        self.checks(report.checks)

    def checks(self, checks: Sequence[Check]) -> None:
        if not checks:
            return
        self._heading("The model's layers against float64")
        rows = [
            (
                x.layer,
                x.description,
                x.path or "",
                f"{x.error:.1e}" if x.error is not None else "",
                _status(x),
            )
            for x in checks
        ]
        self.table(("layer", "call", "path", ">error", "status"), rows)
        failures = collections.Counter(check.failure for check in checks if check.failure)
        for reason, count in failures.items():
            self.line(f"{count} failed with {reason}", "red")
        failed = f", Failed: {failures.total()}" if failures else ""
        self.line(f"Total: {len(checks)}, Passed: {len(checks) - failures.total()}{failed}")

    def result(self, result: Result) -> None:
        copies = result.rows[0].copies if result.rows else 1
        notes = [f"steps of {result.layers} layers"] * bool(result.layers)
        notes += [f"{copies} copies by turns"] * (copies > 1)
        self._heading(", ".join([f"{result.workload}: {result.description}", *notes]))
        self.table(list(_COLUMNS), [[cell(row) for cell in _COLUMNS.values()] for row in result.rows])
        for name, value in result.figures.items():
            self.line(f"{name}: {common.digits(value)}")
        for name, reason in result.absent.items():
            self.line(f"{name} did not run: {reason[:120]}", "dim")
        for name, reason in result.failures.items():
            self.line(f"{name} FAILED: {reason}", "red")

    def summaries(self, reports: Sequence[Report]) -> None:
        for report in summary.combined(reports):
            found = summary.standings(report.results)
            if any(standing.peer for standing in found):
                self._heading(f"Against the fastest peer, on {report.device}: {summary.measured(report)}")
                self._summary(found)
            for rivals, (role, name) in _FURTHER_SUMMARIES.items():
                if found := [x for x in summary.standings(report.results, role, name) if x.peer]:
                    self._heading(f"Against {rivals}")
                    self._summary(found)

    def _summary(self, found: Sequence[summary.Standing]) -> None:
        lines = [_standing(standing) for standing in found]
        self.table(list(lines[0]), [list(line.values()) for line in lines])
        groups = summary.by_group(found)
        for name, members in (groups | ({"all": found} if len(groups) > 1 else {})).items():
            if mean := summary.geometric_mean(members):
                counted = sum(standing.speedup is not None for standing in members)
                self.line(f"Geometric mean, {name}: {mean:.3f}x, over {counted} of {len(members)} workloads")
        slower = [standing.workload for standing in found if standing.verdict == "slower"]
        self.line(f"Slower by more than the spread: {', '.join(slower) or 'none'}")


def _standing(standing: summary.Standing) -> dict[str, str]:
    ours, peer, speedup = standing.ours, standing.peer, standing.speedup

    def cells(*names: str) -> dict[str, str]:
        return {name: _COLUMNS[name](ours) if ours else "" for name in names}

    def over_its_call(field: str) -> str:
        mine, theirs = getattr(ours, field, None), peer and peer.layer_host_ms
        return _ratio(mine / theirs, 2) if mine and theirs else ""

    return {
        "workload": standing.workload,
        ">ms": _number(ours.raced_ms if ours else None, digits=4),
        **cells(">TFLOP/s", ">GB/s", ">ceiling"),
        "fastest peer": peer.name if peer else "",
        ">its ms": _number(peer.raced_ms if peer else None, digits=4),
        ">speedup": _ratio(speedup, 2),
        ">+-%": f"{standing.spread * 100:.1f}" if speedup else "",
        "verdict": standing.verdict,
        **cells(">plan us"),
        ">call": over_its_call("layer_host_ms"),
        ">first": over_its_call("first_host_ms"),
        ">write": over_its_call("write_host_ms"),
    }
