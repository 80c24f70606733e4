"""Code of nnU-Net that a user has edited runs as it is."""

import functools
import inspect
import pkgutil
import runpy

import pytest

from monai_fgbg.nnunet.fingerprints import fingerprint, methods_of
from monai_fgbg.nnunet.stand_ins import EXPORT, PREPROCESSING, STAND_INS, slow_paths, standing_in
from tests.nnunet.fingerprints import unknown

STAGES = PREPROCESSING, EXPORT
CODE = """
LIMIT = 3
def helper(a):
    return a + 1
class Base:
    def inherited(self):
        return "a b"
class Step(Base):
    @property
    def size(self):
        return 8
    def apply(self, a):
        if a > LIMIT:
            a = helper(a)
        else:
            a = a[1:]
        return (a - 1) * 2
"""


def fingerprint_of(path, code):
    path.write_text(code)
    return fingerprint(methods_of(runpy.run_path(str(path), run_name=path.stem)["Step"]))


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("        else:\n", "", False),
        ("        return (a", "            return (a", False),
        ("a[1:]", "a[:1]", False),
        ("(a - 1) * 2", "a - 1 * 2", False),
        ("a + 1", "a + 2", False),
        ("LIMIT = 3", "LIMIT = 4", False),
        ('"a b"', '"a  b"', False),
        ("return 8", "return '8'", False),
        ("(a - 1) * 2", "(a -  # one less\n 1) * 2", True),
        ("return 8", '"""A docstring."""\n        return 8', True),
    ],
)
def test_a_fingerprint_follows_the_code_and_not_its_comments(tmp_path, old, new, is_same):
    assert CODE.count(old) == 1
    before, after = fingerprint_of(tmp_path / "a.py", CODE), fingerprint_of(tmp_path / "b.py", CODE.replace(old, new))
    assert (before == after) == is_same


@pytest.mark.slow
def test_the_installed_code_is_known():
    assert unknown() == [] and slow_paths(STAGES) == []


def replaced_objects():
    return {path: pkgutil.resolve_name(path) for row in STAND_INS for path in row.replacements}


@pytest.mark.slow
@pytest.mark.parametrize(("row", "path"), [(row, path) for row in STAND_INS for path in row.relies_on])
def test_an_edit_turns_off_what_relies_on_it(monkeypatch, row, path):
    target = path + ".convert_probabilities_to_segmentation" * inspect.isclass(pkgutil.resolve_name(path))
    usual = pkgutil.resolve_name(target)
    monkeypatch.setattr(target.replace(":", "."), functools.wraps(usual)(lambda *given: usual(*given)))
    assert any(f"own {row.job} runs" in said and path.partition(":")[2] in said for said in slow_paths(row.stages))
    before = replaced_objects()
    with standing_in(STAGES):
        during = replaced_objects()
    assert before == replaced_objects() != during
    if not path.endswith("resize_segmentation"):  # for which the function stays ours for images
        assert all(during[name] is before[name] for name in row.replacements)
