"""The compiler's passes are pure, and its ops are values."""

import dataclasses
import inspect
from functools import partial

import monai.transforms as mt
import pytest

import monai_fgbg as ours
from monai_fgbg.cache.fingerprint import digest
from monai_fgbg.compiler.compile import PASSES
from monai_fgbg.compiler.frontend.copies import own_copy
from monai_fgbg.compiler.frontend.reader import read, read_chain
from monai_fgbg.ops.registry import ReadContext
from monai_fgbg.ops.value_maps import MapValues
from tests.helpers import KEYS, examples
from tests.release.loaders import CHAINS


@pytest.mark.parametrize("name", ["a pad", "given indices", "a choice of croppers", "once: on volumes"])
def test_no_pass_changes_its_input_or_the_transforms(name):
    chain = own_copy(mt.Compose(CHAINS[name]()), {}, lambda _: True)
    program = read_chain(chain, ReadContext({}), name.startswith("once"))
    for rewrite in PASSES:
        before = digest(chain), repr(program)
        rewritten = rewrite(program)
        assert (digest(chain), repr(program)) == before, rewrite.__name__
        program = rewritten


def parts_of(value):
    yield value
    if dataclasses.is_dataclass(value):
        yield from parts_of([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, partial):
        yield from parts_of([value.func, *value.args, value.keywords])
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_of(item)


def test_no_op_holds_a_transform_or_one_of_its_methods():
    steps = [make() for make in examples(3).values()]
    steps += [mt.Spacingd(KEYS, 2), mt.Orientationd(KEYS, "RAS"), ours.RandCropByPosNegLabeld(KEYS, "label", 4)]
    for step in steps:
        op = read(step, ReadContext({})).op
        if isinstance(op, MapValues):  # it runs its step, which is fixed, so threads can share that
            continue
        assert op and not [part for part in parts_of(op) if isinstance(part, mt.Transform) or inspect.ismethod(part)]
