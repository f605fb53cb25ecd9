"""A report as JSON, and back."""

import dataclasses
import json
import math
from pathlib import Path

from pagefill.bench.files import write_whole
from pagefill.bench.results import Report
from pagefill.errors import PagefillError

VERSION = 2
"""Goes up when a field changes its meaning or goes. A new field with a default needs no new version."""
_V1_PASS = 15


def save(report: Report, path: Path) -> None:
    text = json.dumps({"version": VERSION, **dataclasses.asdict(report)}, indent=1)
    write_whole("--json", path, f"{text}\n".encode())


def load(path: Path) -> Report:
    import msgspec

    try:
        data = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no version")
        if version > VERSION:
            raise PagefillError(
                f"{path} is of version {version}, and this pagefill reads {VERSION}; upgrade it"
            )
        report = msgspec.convert(data, Report)
        for result in report.results:
            if any(min(row.ms, row.raced_ms) <= 0 for row in result.rows):
                raise ValueError(f"{result.workload} has a time that is not positive")
            if version == 1 and result.group == "layers":  # whose times alone were of whole passes
                result.layers = _V1_PASS
                for row in result.rows:
                    row.step_ms, row.ms = row.ms, row.ms / _V1_PASS
    except PagefillError:
        raise
    except OSError as error:
        raise PagefillError(f"{path} cannot be read: {error.strerror}") from error
    except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise PagefillError(f"{path} is damaged, or not from pagefill bench --json: {error}") from error
    return report


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text[:20]}; expected finite numbers")
    return number
