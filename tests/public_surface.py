"""Lists what users may rely on. `python tests/public_surface.py` prints it as public_surface.txt has it."""

import argparse
import dataclasses
import importlib.util
import inspect
import pkgutil

import pagefill
from pagefill import cli
from pagefill.api.explain import Explanation

PACKAGES = ["pagefill.compat", *["pagefill.engines"] * bool(importlib.util.find_spec("transformers"))]


def public_modules():
    yield from ("pagefill", "pagefill.reference", "pagefill.compat.flash_attn.bert_padding")
    for package in PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not module.name.startswith("_"):
                yield f"{package}.{module.name}"


def public_objects():
    """By dotted name: the version, each module's `__all__`, and the attributes of those that are classes."""
    objects = {"pagefill.__version__": pagefill.__version__}
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            value = objects[f"{module.__name__}.{name}"] = getattr(module, name)
            if inspect.isclass(value) and not issubclass(value, Exception):
                members = (member for member in dir(value) if not member.startswith("_"))
                objects |= {
                    f"{module.__name__}.{name}.{member}": getattr(value, member) for member in members
                }
    return objects


def command_line():
    parsers = {name: argparse.ArgumentParser(prog=name, add_help=False) for name in cli._COMMANDS}
    for name, parser in parsers.items():
        cli._COMMANDS[name].add_arguments(parser)
    return parsers


def flags(parser):
    return [flag for action in parser._actions for flag in action.option_strings]


def parameters(function):
    """Each as written without its annotation, with `*` before those that are keywords only."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def surface():
    """For each name, its signature; or a command's flags, or a record's fields; or nothing."""
    listed = {}
    for name, value in public_objects().items():
        signed = callable(value) and name not in ("pagefill.Batch", "pagefill.PagefillError")
        listed[name] = parameters(value) if signed else ""
    listed["pagefill.explain()"] = " ".join(field.name for field in dataclasses.fields(Explanation))
    return listed | {f"pagefill {name}": " ".join(flags(parser)) for name, parser in command_line().items()}


if __name__ == "__main__":
    for name, form in surface().items():
        print(f"{name}: {form}".rstrip())
