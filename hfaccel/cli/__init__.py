"""The `hfaccel` command."""

import argparse
import sys

from hfaccel.cli import bench, generate, image
from hfaccel.cli.common import CommandError
from hfaccel.models import register_models


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hfaccel", description="Fast generate(), same answers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("generate", generate), ("image", image), ("bench", bench)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    register_models()
    try:
        arguments.run(arguments)
    except CommandError as error:
        print(f"hfaccel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
