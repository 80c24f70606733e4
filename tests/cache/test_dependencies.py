"""An entry is rebuilt when what a user's step has read changes, though the probed case is not affected."""

import argparse
import enum
import functools
import json
import logging
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import h5py
import monai.transforms as mt
import numpy as np
import pytest
import SimpleITK
import torch

import monai_fgbg as ours
from tests.helpers import one_warning, warnings_are

ITEMS = [{"image": np.full((1, 2, 2), number, np.float32)} for number in range(3)]


@pytest.fixture(autouse=True)
def make(tmp_path, monkeypatch):
    """A dataset whose step multiplies by `factor()`. The first case, which is the probed one, is zero."""
    monkeypatch.chdir(tmp_path)

    def dataset(factor, cache="cache", **options):
        step = factor if isinstance(factor, mt.Transform) else mt.Lambdad("image", lambda image: image * factor())
        return ours.PatchCacheDataset(ITEMS, [step], cache, **options)

    return dataset


def values(dataset):
    return [float(dataset[number]["image"].max()) for number in range(len(dataset))]


def assert_follows(dataset, edit, named):
    with warnings_are("error"):
        assert (values(dataset()), dataset().prepare(progress=False)) == ([0, 2, 4], 0)
    edit()
    with one_warning(named, "stale and is built again"):
        assert values(dataset()) == [0, 3, 6]
    with warnings_are("error"):
        assert dataset().prepare(progress=False) == 0


class Settings:
    factor = 2

    def __init__(self):
        self.offset, self.calls = 0, 0

    @property
    def total(self):
        return self.factor + self.offset

    def __call__(self):
        self.calls += 1
        return self.total


ARGS = argparse.Namespace(factor=2, rate=0.1, inner=types.SimpleNamespace(table={"liver": 2}))
SETTINGS, WEIGHT, MEMBERS, LOG = Settings(), torch.tensor(2.0), {2}, logging.getLogger(__name__)
NETWORK = torch.nn.Sequential(torch.nn.PReLU(init=-2.0)).requires_grad_(False)
Level = enum.Enum("Level", {"K": 2})


@torch.no_grad()
def helper():
    LOG.debug("called")
    return (lambda: ARGS.factor)()


def replaced(name, value):
    return lambda patch: patch.setitem(globals(), name, value)


@pytest.mark.parametrize(
    ("factor", "edit", "named"),
    [
        (lambda: Settings.factor, lambda patch: patch.setattr(Settings, "factor", 3), "Settings.factor"),
        (lambda: SETTINGS.total, lambda patch: patch.setattr(Settings, "factor", 3), "Settings.factor"),
        (lambda: SETTINGS(), lambda patch: patch.setattr(SETTINGS, "offset", 1), "SETTINGS.offset"),
        (lambda: helper(), lambda patch: patch.setattr(ARGS, "factor", 3), "ARGS.factor"),
        (lambda: vars(ARGS)["factor"], lambda patch: patch.setattr(ARGS, "factor", 3), "ARGS.factor"),
        (lambda: ARGS.inner.table["liver"], lambda patch: patch.setitem(ARGS.inner.table, "liver", 3), "inner.table"),
        (lambda: WEIGHT.item(), replaced("WEIGHT", torch.tensor(3.0)), "WEIGHT"),
        (lambda: max(MEMBERS), replaced("MEMBERS", {3}), "MEMBERS"),
        (lambda: Level.K.value, replaced("Level", enum.Enum("Level", {"K": 3})), "Level"),
        (
            lambda: NETWORK(-torch.ones(1)).item(),
            lambda patch: patch.setattr(NETWORK[0].weight, "data", torch.tensor([-3.0])),
            "NETWORK",
        ),
        (lambda: int(os.environ.get("FACTOR", 2)), lambda patch: patch.setenv("FACTOR", "3"), "the environment"),
    ],
)
def test_values(make, factor, edit, named, monkeypatch):
    assert_follows(lambda: make(factor), lambda: edit(monkeypatch), named)


class Scale(mt.Transform):
    factor, calls = 2, 0

    def __call__(self, item):
        Scale.calls += 1
        with open("steps.txt", "a+") as log:
            print("called", file=log)
        return {"image": item["image"] * self.factor}


def test_counters_logs_and_what_is_not_read_rebuild_nothing(make, monkeypatch):
    assert_follows(lambda: make(Scale()), lambda: monkeypatch.setattr(Scale, "factor", 3), "Scale.factor")
    values(make(lambda: ARGS.factor))
    monkeypatch.setattr(ARGS, "rate", 0.2)
    monkeypatch.setenv("UNRELATED", "1")
    assert make(lambda: ARGS.factor).prepare(progress=False) == 0


def test_an_edit_between_two_passes(make, monkeypatch):
    assert values(dataset := make(lambda: ARGS.factor)) == [0, 2, 4]
    monkeypatch.setattr(ARGS, "factor", 3)
    with one_warning("ARGS.factor"):
        assert values(dataset) == [0, 3, 6]


def write_files(factor):
    Path("maps").mkdir(exist_ok=True)
    Path("maps/factor.json").write_text(str(factor))
    Path(f"maps/{factor}.part").touch()
    np.save("maps/factor.npy", factor)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.full((1, 1), factor, np.uint8)), "maps/factor.mha")
    with h5py.File("maps/factor.h5", "w") as file:
        file["factor"] = factor


def from_json():
    return json.loads(Path("maps", "factor" + os.extsep + "json").read_text())


def from_hdf5():
    with h5py.File(os.path.join("maps", "factor.h5")) as file:
        return file["factor"][()]


@pytest.mark.parametrize(
    ("factor", "named"),
    [
        (from_json, "factor.json"),
        (lambda: np.load("maps/factor.npy"), "factor.npy"),
        (from_hdf5, "factor.h5"),
        (lambda: SimpleITK.ReadImage("maps/factor.mha")[0, 0], "factor.mha"),
        (lambda: max(int(path.stem) for path in Path("maps").glob("*.part")), "maps"),
        (lambda: 3 if os.path.exists("maps/3.part") else 2, "3.part"),
    ],
)
def test_files(make, factor, named):
    write_files(2)
    assert_follows(lambda: make(factor), lambda: write_files(3), named)


def test_a_file_that_is_written_again_or_moved_with_the_data_rebuilds_nothing(make, tmp_path, monkeypatch):
    def dataset():
        return make(lambda: np.load(os.path.abspath("maps/factor.npy")), data_root=".")

    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    write_files(2)
    values(dataset())
    write_files(2)
    assert dataset().prepare(progress=False) == 0
    monkeypatch.chdir(shutil.copytree(tmp_path / "here", tmp_path / "there"))
    shutil.rmtree(tmp_path / "here")
    assert_follows(dataset, lambda: write_files(3), "factor.npy")


class WithSidecar(mt.Transform):
    def __call__(self, item):
        return {"image": item["image"] + int(Path(f"{item['image'].max():.0f}.txt").read_text())}


@pytest.mark.parametrize("changed", [0, 2])
def test_a_file_of_one_case_rebuilds_only_that(make, changed):
    for number in range(3):
        Path(f"{number}.txt").write_text("0")
    values(make(WithSidecar()))
    Path(f"{changed}.txt").write_text("10")
    with one_warning(f"{changed}.txt"):
        assert make(WithSidecar()).prepare(progress=False) == 1
    assert values(make(WithSidecar())) == [number + 10 * (number == changed) for number in range(3)]


remembered = functools.cache(from_json)


class Remembering(mt.Transform):
    def __call__(self, item):
        if not hasattr(self, "factor"):
            self.factor = from_json()
        return {"image": item["image"] * self.factor}


@pytest.mark.parametrize("how", ["attribute", "cached function", "cached before"])
def test_a_file_that_is_read_only_once(make, how):
    def as_in_a_new_process():
        remembered.cache_clear()
        if how == "cached before":
            remembered()
        return make(Remembering() if how == "attribute" else lambda: remembered())

    write_files(2)
    assert_follows(as_in_a_new_process, lambda: write_files(3), "remembered" if "before" in how else "factor.json")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_module_that_a_step_imports(make, is_loaded, tmp_path, monkeypatch):
    def factor():
        import late

        return late.FACTOR

    def as_in_a_new_process():
        sys.modules.pop("late", None)
        if is_loaded:
            factor()
        return make(factor)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "late", None)
    Path("late.py").write_text("FACTOR = 2")
    assert_follows(as_in_a_new_process, lambda: Path("late.py").write_text("FACTOR = 3.0"), "late.")


SCRIPT = """
import argparse, dataclasses, logging, sys
import monai.transforms as mt, numpy as np, monai_fgbg, classes

@dataclasses.dataclass
class Options:
    names: frozenset
    random: object

class Relabel(mt.MapTransform):
    def __call__(self, item):
        logging.getLogger("mine").info("%s %s", options, sorted({"a", "b", "c"}), extra={"to": sys.stderr})
        return {"image": item["image"] * classes.TABLE["liver"] * args.factor}

args = argparse.Namespace(factor=1, seed=np.random.rand())
options = Options(frozenset("abcdef"), np.random.RandomState())
items = [{"image": np.full((1, 2, 2), number)} for number in range(3)]
dataset = monai_fgbg.PatchCacheDataset(items, [Relabel("image")], "cache")
print(dataset.prepare(2, progress=False), dataset[2]["image"].max())
"""


@pytest.mark.slow
def test_a_later_process_finds_the_same_values():
    def run(seed):
        Path("classes.py").write_text(f"TABLE = {{'liver': 2}}\nUNUSED = {seed}")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).split()

    assert [run("1"), run("2")] == [["3", "4"], ["0", "4"]]
