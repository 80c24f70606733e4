"""The ``monai-fgbg`` command.

`main` below has the subcommands, each in a file of its own: `check`, `sample`, `cache`, `compile`, `selftest`, and
the three for nnU-Net, which share `nnunet_entry`. `dataset`, `datalist`, `folders` and `nnunet` find the
cases that a command works on. `trials` is what the self-test compares, on the synthetic CT of `phantom`.
"""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from .._core.bundles import leave_bare_names_to_monai
from ..rules.rule import allowing, checked_allow
from . import cache, check, compile, nnunet_predict, nnunet_preprocess, nnunet_train, sample, selftest
from .scans import ONE_LINE_ERRORS, one_line

leave_bare_names_to_monai()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    parser = argparse.ArgumentParser(prog="monai-fgbg", description="Patch sampling for MONAI.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"sample": sample, "check": check, "cache": cache, "compile": compile, "selftest": selftest}
    modules |= {"nnunet-preprocess": nnunet_preprocess, "nnunet-train": nnunet_train, "nnunet-predict": nnunet_predict}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {one_line(message)}", file=sys.stderr)
        try:
            with allowing(checked_allow(getattr(arguments, "allow", None))):
                return arguments.run(arguments)
        except ONE_LINE_ERRORS as error:
            print(f"error: {one_line(error)}", file=sys.stderr)
            return 2
