"""A bundle looks for a bare name in every module whose name begins with "monai", and so also in ours."""

from __future__ import annotations

import sys
from functools import cache, partial
from types import FunctionType, ModuleType


def leave_bare_names_to_monai() -> None:
    """Have our inner modules not list the names that MONAI has too. They can still be imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("monai_fgbg."):
            vars(module)["__dir__"] = partial(_own_names, module)


def _own_names(module: ModuleType) -> list[str]:
    return list(vars(module).keys() - _names_of_monai())


@cache
def _names_of_monai() -> frozenset[str]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("monai.")]
    return frozenset(
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, (type, FunctionType)) and value.__module__ == module.__name__
    )
