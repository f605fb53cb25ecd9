"""Finds the function that executes an instruction."""

import functools
import re

from emulator.assembly import Fault

_KNOWN = []


def executes(pattern, modifiers=()):
    """Registers `function(wave, instruction, *groups of the pattern)`, which heeds these modifiers."""

    def register(function):
        _KNOWN.append((re.compile(pattern), frozenset(modifiers), function))
        return function

    return register


def any_of(names):
    return f"({'|'.join(names)})"


def decode(instruction):
    """A function of the wave."""
    function, groups, modifiers = _find(instruction.name)
    if unknown := instruction.modifiers.keys() - modifiers:
        raise Fault(f"unknown modifier {min(unknown)}")
    return lambda wave: function(wave, instruction, *groups)


@functools.cache
def _find(name):
    for pattern, modifiers, function in _KNOWN:
        if found := pattern.fullmatch(name):
            return function, found.groups(), modifiers
    raise Fault("unknown instruction")
