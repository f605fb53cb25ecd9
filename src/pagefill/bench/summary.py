"""How pagefill stands against the fastest peer, over many workloads."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pagefill.bench.results import Report, Result, Role, Row


class Standing(NamedTuple):
    workload: str
    group: str
    ours: Row | None
    """None if pagefill failed or was wrong."""
    peer: Row | None
    """None if no peer gave a right result."""

    @property
    def speedup(self) -> float | None:
        return self.peer.raced_ms / self.ours.raced_ms if self.ours and self.peer else None

    @property
    def spread(self) -> float:
        """Of the speedup, as a share of it."""
        return math.hypot(*(row.spread for row in (self.ours, self.peer) if row))

    @property
    def verdict(self) -> str:
        """`level` is within the spread."""
        if self.speedup is None:
            return "no peer" if self.ours else "failed"
        return "level" if abs(self.speedup - 1) <= self.spread else "faster" if self.speedup > 1 else "slower"


def standings(results: Iterable[Result], role: Role = "peer", name: str = "") -> list[Standing]:
    """Of the workloads that peers may race in."""
    return [
        Standing(
            result.workload,
            result.group,
            next((row for row in result.rows if row.name == result.entrant and row.right), None),
            result.fastest(role, name),
        )
        for result in results
        if result.entrant
    ]


def by_group(found: Iterable[Standing]) -> dict[str, list[Standing]]:
    groups: dict[str, list[Standing]] = {}
    for standing in found:
        groups.setdefault(standing.group, []).append(standing)
    return groups


def geometric_mean(found: Iterable[Standing]) -> float | None:
    speedups = [standing.speedup for standing in found if standing.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def combined(reports: Sequence[Report]) -> list[Report]:
    """The races with peers, in a report for each way of measuring. Of a workload's several, the last."""
    merged: dict[tuple[object, ...], Report] = {}
    for report in reports:
        for result in filter(lambda result: result.entrant, report.results):
            key = report.device, report.backend, report.shrink, result.layers
            earlier = merged[key].results if key in merged else []
            latest = {result.workload: result for result in (*earlier, result)}
            merged[key] = replace(report, results=list(latest.values()))
    return list(merged.values())


def measured(report: Report) -> str:
    """What the times of a `combined` report are."""
    layers = report.results[0].layers
    return f"whole steps of {layers} layers" if layers else "one layer, without planning"
