"""Reads the assembly that LLVM prints for one AMD kernel."""

import ast
import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

# Registers of all kinds share one numbering. The scalar ones keep the numbers of their encoding.
VCC, M0, EXEC, FIRST_VGPR, FIRST_AGPR, REGISTERS = 106, 124, 126, 128, 384, 640
_FIRST = {"s": 0, "v": FIRST_VGPR, "a": FIRST_AGPR}
_PAIRS = {"flat_scratch": 102, "vcc": VCC, "exec": EXEC}
_NAMED = {"m0": range(M0, M0 + 1)} | {
    name + half: range(first + start, first + stop)
    for name, first in _PAIRS.items()
    for half, start, stop in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 2))
}
LDS_TABLE = "llvm.amdgcn.dynlds.offset.table"
"""Where a called function looks up the start of its kernel's LDS."""


class Fault(Exception):
    """The code broke a rule of the machine, or needs something that is not modelled."""


class Operand(NamedTuple):
    kind: str  # "scalar", "vector", "constant", or "word" for such as a label or `off`
    registers: range = range(0)
    value: int | float | str | None = None
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


@dataclass(eq=False)
class Instruction:
    text: str
    name: str  # without the suffix of its encoding
    loop: str | None  # the header of the innermost loop around it

    @functools.cached_property
    def operands(self):
        return [_operand(word.rstrip(",")) for word in self._words[0]]

    @functools.cached_property
    def modifiers(self):
        pairs = (word.replace("cnt(", "cnt:(").partition(":") for word in self._words[1])
        return {
            key: ast.literal_eval(text) if re.match(r"[-\d\[(]", text) else text for key, _, text in pairs
        }

    @functools.cached_property
    def registers(self):
        return frozenset(register for operand in self.operands for register in operand.registers)

    def flag(self, modifier, source, default=0):
        """One source's entry in a list such as `op_sel:[0,1]`."""
        flags = self.modifiers.get(modifier, ())
        return flags[source] if source < len(flags) else default

    @functools.cached_property
    def _words(self):
        """Operands, which commas separate, and the modifiers after them."""
        words = re.sub(r"\(.*?\)", lambda inside: inside[0].replace(" ", ""), self.text).split()[1:]
        count = 0 if self.name == "s_waitcnt" else sum(word.endswith(",") for word in words) + 1
        return words[:count], words[count:]


class Slot(NamedTuple):
    """An argument's place in the kernarg segment."""

    offset: int
    size: int
    kind: str


class Program(NamedTuple):
    chip: str
    instructions: list[Instruction]
    labels: dict[str, int]  # of blocks and functions; an instruction's address is its number
    entry: int
    descriptor: dict[str, int]  # the `.amdhsa_` directives
    slots: list[Slot]
    occupancy: int  # the waves that a SIMD's registers hold

    def loops(self):
        """Each loop's instructions, less those of the loops inside it."""
        bodies = defaultdict(list)
        for instruction in self.instructions:
            bodies[instruction.loop].append(instruction)
        return [body for header, body in bodies.items() if header]


@functools.lru_cache(maxsize=16)
def parse(text):
    instructions, labels, label, loop = [], {}, None, None
    body, _, rest = text.partition(".amdhsa_kernel ")
    # A function that is not inlined has its whole signature in its name, which is quoted.
    for number, name in enumerate(re.findall(r'^(".*"):', body, re.MULTILINE)):
        body = body.replace(name, f"function{number}")
    for line in body.splitlines():
        code, _, comment = (part.strip() for part in line.partition(";"))
        if code.startswith(".LBB") or comment.startswith("%bb."):  # a block, whose comments name its loop
            label, loop = code.removesuffix(":"), None
            labels[label] = len(instructions)
        elif re.fullmatch(r"\w+:", code):
            labels[code[:-1]], loop = len(instructions), None
        if member := re.search(r"in Loop: Header=(\w+)", comment):
            loop = ".L" + member[1]
        elif "Loop Header" in comment:
            loop = label
        if line.startswith("\t") and code[:1].islower():
            instructions.append(Instruction(code, re.sub(r"_(e32|e64|sdwa|dpp)$", "", code.split()[0]), loop))
    slots = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", text)
    if re.search(rf"^{LDS_TABLE}:\s+\.long\s+[^0\s]", text, re.MULTILINE):
        raise Fault("LDS that does not start at 0")
    return Program(
        re.search(r"amdhsa--(gfx\w+)", text)[1],
        instructions,
        labels,
        labels[rest.split(maxsplit=1)[0]],
        {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", text)},
        [Slot(int(offset), int(size), kind) for offset, size, kind in slots],
        int(re.search(r"; Occupancy: (\d+)", text)[1]),
    )


@functools.cache
def _operand(text):
    if inner := re.fullmatch(r"sext\((.*)\)", text):
        return _operand(inner[1])._replace(sign_extended=True)
    if inner := re.fullmatch(r"-([|a-z].*)", text):
        return _operand(inner[1])._replace(negated=True)
    if text.startswith("|"):
        return _operand(text.strip("|"))._replace(absolute=True)
    if text in _NAMED:
        return Operand("scalar", _NAMED[text])
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?", text):
        file, first, last = found.groups()
        registers = range(_FIRST[file] + int(first), _FIRST[file] + int(last or first) + 1)
        return Operand("scalar" if file == "s" else "vector", registers)
    if re.match(r"-?\d", text):
        return Operand("constant", value=ast.literal_eval(text))
    return Operand("word", value=text)
