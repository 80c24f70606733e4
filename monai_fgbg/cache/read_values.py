"""The values that a user's code in a chain can read, found from its bytecode. Begin at `values_read_by`.

Those are the attributes of its steps and classes, the global values that its functions name, and so on through all the
user's code that those lead to. Of ``args.scale``, only that attribute counts, and not the rest of ``args``.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Set
from enum import Enum
from functools import lru_cache
from gc import get_referents
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import ImageReader
from monai.transforms import Compose, Transform

from .._core.steps import step_name
from ..transforms.compose import leaves
from .array_digest import digest_once
from .fingerprint import BY_TEXT, LIBRARIES, NO_ARGUMENT, SCALARS, attributes_of, digest

ENVIRONMENT = "the environment"
MAX_BYTES_HASHED_AGAIN = 1 << 22  # a larger array is only looked over for signs of an edit
MAX_NAMES_IN_A_LIST = 16  # a longer one has the files of all cases, of which each case reads its own

_FILE_NAME = re.compile(r"[^\n\0]*\w\.(?!log$)[A-Za-z]\w{0,8}")
_EXISTENCE_TESTS = {"exists", "isfile", "is_file"}
_CACHED_FUNCTION = type(lru_cache(len))
_MISSING = object()


class ReadValues(NamedTuple):
    """The `hashes` of the values by their names, and the `paths` among them whose reading could not be seen."""

    hashes: dict[str, str]
    paths: list[str]


def values_read_by(front: Compose) -> ReadValues:
    """What the steps of `front` can read now. There are no hashes if they hold no code of the user's."""
    steps = list(leaves(front))
    walk = _Walk({_package(type(step).__module__) for step in steps} - LIBRARIES)
    for number, step in enumerate(steps, 1):
        (trial := _Walk(walk.packages)).hash_of(step)
        if trial.unread:
            walk.add(f"step {number}, {step_name(step)}", step)
    return walk.finished()


def is_number(hashed: str) -> bool:
    """Whether this is the hash of a number, such as a counter."""
    return hashed.startswith("=")


def is_installed(path: str) -> bool:
    """Whether the file at `path` belongs to an installed package."""
    return "site-packages" in path or "dist-packages" in path


def _package(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


class _Walk:
    """Hashes values, and then the user's code that it has met in them. The installed `packages` count as the user's."""

    def __init__(self, packages: Set[str]) -> None:
        self.packages = packages
        self.unread = deque[Any]()  # functions, classes and modules
        self._met: dict[int, Any] = {}
        self._hashes = defaultdict[str, set[str]](set)  # values in two modules may share a name
        self._strings: set[str] = set()
        self._names: set[str] = set()
        self._uses_other_package = False

    def add(self, name: str, value: Any) -> None:
        """Each attribute has a name of its own, so that one which counts calls does not hide the others."""
        if self._plain_parts(value) is None:
            value, state = self._state(value)
            if isinstance(state, dict):
                for attribute, item in state.items():
                    self._hashes[f"{name}.{attribute}"].add(self.hash_of(item))
            else:
                value = value, state
        self._hashes[name].add(self.hash_of(value))

    def finished(self) -> ReadValues:
        while self.unread:
            if isinstance(code := self.unread.popleft(), FunctionType):
                self._add_globals(code)
            else:
                members = {name: item for name, item in list(vars(code).items()) if _is_member(name, item)}
                self.add(code.__name__, (getattr(code, "__bases__", ()), sorted(members)))
                for name, member in members.items():
                    self.add(f"{code.__name__}.{name}", member)
        if self._names & {"environ", "getenv"}:
            self.add(ENVIRONMENT, sorted(item for item in os.environ.items() if item[0] in self._strings))
        hashes = {name: " ".join(sorted(each)) for name, each in self._hashes.items()}
        return ReadValues(hashes, self._paths() if self._uses_other_package or self._names & _EXISTENCE_TESTS else [])

    def _paths(self) -> list[str]:
        names = sorted(filter(_FILE_NAME.fullmatch, self._strings))
        folders = filter(os.path.isdir, self._strings)
        joined = (os.path.join(folder, name.lstrip("/")) for folder in folders for name in names)
        return [*map(os.path.expanduser, names), *filter(os.path.isfile, joined)]

    def _add_globals(self, function: FunctionType) -> None:
        chains, names, imports = _names_in(function.__code__)
        self._names |= names
        self.add(f"the code of {function.__qualname__}", function.__code__)  # what holds it may be a memo
        for first, *attributes in chains:
            if (value := function.__globals__.get(first, _MISSING)) is not _MISSING:
                self.add(*self._followed(first, value, attributes))
        for name in imports:
            self._is_users(name)
        for name, module in list(sys.modules.items()) if imports else ():
            if any(f".{each}." in f".{name}." for each in imports) and self._is_users(name, is_used=False):
                for attribute in sorted(names & set(vars(module))):
                    self.add(f"{name}.{attribute}", vars(module)[attribute])

    def _followed(self, name: str, value: Any, attributes: Iterable[str]) -> tuple[str, Any]:
        """What the `attributes` lead to from `value`, as far as that can be told without running any code."""
        for attribute in attributes:
            is_module = isinstance(value, ModuleType)
            if is_module and not self._is_users(value.__name__):
                break
            inner = inspect.getattr_static(value, attribute, _MISSING)
            if inner is _MISSING or (hasattr(type(inner), "__get__") and not is_module):
                break
            name, value = f"{name}.{attribute}", inner
        return name, value

    def _is_users(self, module: str | None, is_used: bool = True) -> bool:
        if (package := _package(module)) in LIBRARIES or package in sys.stdlib_module_names:
            return False
        if package in self.packages or package == "__main__":
            return True
        loaded = sys.modules.get(package)
        is_other = loaded is None or is_installed(getattr(loaded, "__file__", None) or "")
        self._uses_other_package |= is_other and is_used
        return not is_other or loaded is None

    def hash_of(self, value: Any) -> str:
        if type(value) in (int, float):
            return f"={value}"
        hasher, stack, seen = hashlib.sha256(), [value], dict[int, tuple[int, Any]]()
        while stack:
            value = stack.pop()
            if id(value) in seen:
                token, parts = f"again {seen[id(value)][0]}", list[Any]()
            else:
                token, parts = self._plain_parts(value) or ("object", list(self._state(value)))
                if parts and not isinstance(value, (tuple, frozenset, CodeType)):
                    seen[id(value)] = len(seen), value  # kept, so that its id is not used again
            hasher.update(f"{len(token)} {token} {len(parts)} ".encode(errors="backslashreplace"))
            stack += parts
        return hasher.hexdigest()[:16]

    def _plain_parts(self, value: Any) -> tuple[str, list[Any]] | None:
        """A text and the further values that define `value`. It is None for an object that has a `_state`."""
        kind = type(value)
        if isinstance(value, Enum):
            return value.name or "", [value.value]
        if isinstance(value, (*SCALARS, *BY_TEXT)):
            if isinstance(value, (str, PurePath)):
                self._strings.add(str(value))
            return repr(value), []
        if isinstance(value, NO_ARGUMENT) or value is os.environ:
            return "", []
        if isinstance(value, (np.ndarray, torch.Tensor)):
            return (digest if value.nbytes <= MAX_BYTES_HASHED_AGAIN else digest_once)(value), []
        if kind in (dict, MappingProxyType, list, tuple) or isinstance(value, (set, frozenset)):
            return _contents(value)
        if kind is CodeType:
            return f"{value.co_code.hex()} {value.co_names}", list(value.co_consts)
        if kind is FunctionType:
            return self._function_parts(value)
        if isinstance(value, (type, ModuleType)):
            if self._is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._meet(value)
            return value.__name__, []
        if kind is property:
            return "property", [value.fget]
        if kind is _CACHED_FUNCTION:  # its results may come from files that were read long before
            return "cached", [each for each in get_referents(value) if each is not vars(value)]
        if kind in (staticmethod, classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return "wrapper", [value.__wrapped__]
        return None

    def _function_parts(self, function: FunctionType) -> tuple[str, list[Any]]:
        cells = [get_referents(cell) for cell in function.__closure__ or ()]
        if not self._is_users(function.__globals__.get("__name__")):  # it may be a decorator around the user's
            return function.__name__, [inner for cell in cells for inner in cell if callable(inner)]
        self._meet(function)
        return "function", [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), *cells]

    def _meet(self, code: Any) -> None:
        if id(code) not in self._met:
            self._met[id(code)] = code
            self.unread.append(code)

    def _state(self, value: Any) -> tuple[Any, Any]:
        """How `value` is made and what it then holds, as pickle would store them: without what it only caches."""
        kind = type(value)
        if isinstance(value, (Transform, ImageReader)):
            return kind, attributes_of(value)
        if _package(kind.__module__) == "h5py" and value and hasattr(value, "file"):
            return kind, (value.file.filename, value.name)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # each object that refuses has an error of its own
            return kind, getattr(value, "__dict__", None)
        if isinstance(reduced, str):
            return kind, reduced
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        return (kind, arguments, list(items or ()), list(pairs or ())), state


def _contents(container: Any) -> tuple[str, list[Any]]:
    if isinstance(container, (dict, MappingProxyType)):
        items = [each for pair in list(container.items()) for each in pair]
    else:
        items = sorted(container, key=repr) if isinstance(container, Set) else list(container)
    if len(container) <= MAX_NAMES_IN_A_LIST:
        return type(container).__name__, items
    texts = [repr(each) if isinstance(each, (str, int, float, PurePath)) else "" for each in items]
    return f"{type(container).__name__} {texts}", [each for each, text in zip(items, texts) if not text]


def _is_member(name: str, value: Any) -> bool:
    """Whether this attribute of a class or module is its author's, and not one that Python keeps there."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[list[str]], set[str], set[str]]:
    """Each global that `code` loads with the attributes that it takes of it, all names in it, and what it imports."""
    chains: list[list[str]] = []
    names, imports = set[str](), set[str]()
    for each in _nested(code):
        names.update(each.co_names)
        chain: list[str] = []
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                chains.append(chain := [instruction.argval])
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                chain = []
            if instruction.opname == "IMPORT_NAME" and instruction.argval:
                imports.add(instruction.argval)
    return [list(chain) for chain in dict.fromkeys(map(tuple, chains))], names, imports


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
