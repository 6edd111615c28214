"""What a release exported, and what its notebooks and exercises import, is all still there.

Its checkpoint is loaded in `checkpoint/test_checkpoint.py`.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import typer

from dpcourse.cli import app

RELEASED = json.loads(Path(__file__).with_name("released_482ccb8.json").read_text())


def test_every_name_takes_its_arguments_in_their_order():
    for name, arguments in RELEASED["arguments"].items():
        found = pkgutil.resolve_name(name)
        if released := arguments.split():
            assert list(inspect.signature(found).parameters)[: len(released)] == released, name


def test_every_command_takes_its_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in RELEASED["flags"].items():
        assert set(flags.split()) <= {flag for each in commands[name].params for flag in each.opts}
