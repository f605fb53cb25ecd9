"""The `pagefill` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from pagefill.cli import bench, bench_vllm, check, demo, info, warm
from pagefill.errors import PagefillError

_COMMANDS = {
    "demo": demo,
    "check": check,
    "bench": bench,
    "bench-vllm": bench_vllm,
    "warm": warm,
    "info": info,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 on success, 1 if something that it tested failed, and 2 on bad usage."""
    parser = argparse.ArgumentParser(prog="pagefill", description="Prefill attention over a paged KV cache.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except PagefillError as error:
        print(f"pagefill {arguments.command}: {error}", file=sys.stderr)
        return 2
