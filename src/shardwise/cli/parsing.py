"""What the subcommands' parsers share."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

from shardwise.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def command(commands: Any, name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **options)


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < most:
            limit = f" and below {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{limit}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse quotes it
    return parse
