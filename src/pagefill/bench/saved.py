"""A report as JSON, and back."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, Literal

from pagefill.bench.files import write_whole
from pagefill.bench.results import Report
from pagefill.errors import PagefillError, shown

VERSION = 2
"""Goes up when a field changes its meaning or goes. A new field with a default needs no new version."""
_V1_PASS = 15

_KINDS = {str: "a string", bool: "true or false", int: "an integer", dict: "an object", list: "a list"}


def save(report: Report, path: Path) -> None:
    text = json.dumps({"version": VERSION, **dataclasses.asdict(report)}, indent=1)
    write_whole("--json", path, f"{text}\n".encode())


def load(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no version")
        if version > VERSION:
            raise PagefillError(
                f"{path} is of version {version}, and this pagefill reads {VERSION}; upgrade it"
            )
        report: Report = _converted(data, Report, "")
        for result in report.results:
            if any(row.ms <= 0 for row in result.rows):
                raise ValueError(f"{result.workload} has a time that is not positive")
            if version == 1 and result.group == "layers":  # whose times alone were of whole passes
                result.layers = _V1_PASS
                for row in result.rows:
                    row.step_ms, row.ms = row.ms, row.ms / _V1_PASS
    except PagefillError:
        raise
    except OSError as error:
        raise PagefillError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise PagefillError(f"{path} is damaged, or not from pagefill bench --json: {error}") from error
    return report


def _converted(value: Any, kind: Any, where: str) -> Any:
    """`value` as the annotation `kind` has it, or a ValueError that says where it differs."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _converted(value, arguments[0], where)
    if origin is Literal:
        sound, expected = value in arguments, f"one of {', '.join(arguments)}"
    elif origin is float:
        sound, expected = type(value) in (int, float) and math.isfinite(value), "a finite number"
    else:
        plain = origin if origin in _KINDS else dict
        sound, expected = type(value) is plain, _KINDS[plain]
    if not sound:
        raise ValueError(f"{where} is {shown(value)}; expected {expected}")

    if origin is list:
        return [_converted(item, arguments[0], f"{where}[{n}]") for n, item in enumerate(value)]
    if origin is dict:
        return {key: _converted(item, arguments[1], f"{where}[{key!r}]") for key, item in value.items()}
    if not dataclasses.is_dataclass(origin):
        return value
    fields = {}
    for field in dataclasses.fields(origin):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            fields[field.name] = _converted(value[field.name], field.type, place)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place} is missing")
    return kind(**fields)
