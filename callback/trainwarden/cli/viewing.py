"""What `report` and `diff` share."""

import argparse
import sys
from pathlib import Path

from trainwarden_core.environment import data_dir


def add_dir_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", type=Path, help="the journals' folder (default: TRAINWARDEN_DIR, or ./.trainwarden)")


def chosen_dir(arguments: argparse.Namespace) -> Path:
    folder: Path = arguments.dir or data_dir()
    return folder.expanduser().absolute()


def show(text: str) -> None:
    """Print, also on a terminal whose encoding lacks some of the characters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
