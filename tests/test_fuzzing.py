"""Seeded mutations of what our own parsers read. Each gives the right value, or an error that names the cause."""

import copy
import io
import json
import shutil
import zlib
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg.cache.entry_format import PREFIX
from monai_fgbg.cache.entry_reader import open_entry
from monai_fgbg.cli import main
from monai_fgbg.cli.datalist import read_datalist
from monai_fgbg.volumes.formats.calibration import placement
from monai_fgbg.volumes.formats.ome_zarr import level_of
from tests.fixtures.write_fixtures import source_case, stored_objects
from tests.helpers import INDEX_KEYS, KEYS, assert_same, warnings_are
from tests.helpers.commands import LISTED, VERSION_1, VERSION_2
from tests.helpers.pyramids import COLORS, CYX, pyramid, scale, version_6, volume

FIXTURES = Path(__file__).parent / "fixtures"
ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    10**30,
    10**400,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\0",
    "..",
    [],
    {},
    [[]],
    [None],
]


@pytest.fixture(params=[60, pytest.param(400, marks=pytest.mark.slow)])
def randoms(request):
    return (np.random.default_rng([request.param, seed]) for seed in range(request.param))


def pick(random, items):
    return items[random.integers(len(items))]


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutated(random, tree):
    """One value is dropped, wrapped, or replaced by an odd one or by another of the tree."""
    tree = copy.deepcopy(tree)
    (owner, key), (other, other_key) = (pick(random, list(places(tree))) for _ in range(2))
    if (how := random.integers(5)) == 0:
        del owner[key]
    else:
        owner[key] = copy.deepcopy([owner[key]] if how == 1 else other[other_key] if how == 2 else pick(random, ODD))
    return tree


def damaged(random, data):
    """A bit is flipped, or some bytes are zeroed, dropped or cut off."""
    at, length = random.integers(len(data)), random.integers(1, 9)
    flipped = bytes([data[at] ^ 1 << random.integers(8)]) + data[at + 1 :]
    return data[:at] + pick(random, [flipped, flipped, bytes(length) + data[at + length :], data[at + length :], b""])


def with_header(data, header):
    """An entry whose checksum vouches for `header`."""
    magic, version, offset, _, _ = PREFIX.unpack(data[: PREFIX.size])
    text = json.dumps(header).encode()
    return PREFIX.pack(magic, version, offset, len(text), zlib.crc32(text)) + data[PREFIX.size : offset] + text


def header_of(data):
    return json.loads(data[PREFIX.unpack(data[: PREFIX.size])[2] :])


@pytest.mark.parametrize("name", ["format2/raw.fgbg", "format4/blosc2.fgbg"])
def test_the_bytes_of_an_entry(tmp_path, randoms, name):
    data, refused = (FIXTURES / name).read_bytes(), 0
    for number, random in enumerate(randoms):
        (path := tmp_path / str(number)).write_bytes(damaged(random, data))
        try:
            entry = open_entry(str(path))
            entry.require_intact()
        except (OSError, ValueError) as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert_same(entry.sample((), (), keep_volumes=True)["image"], source_case()["image"])
        path.unlink()
    assert refused > 0.9 * number


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, pytest.param("blosc2", marks=pytest.mark.slow)])
def test_the_header_of_an_entry(tmp_path, randoms, capsys, compression):
    """The checksum is made to fit, so only checking by result stands between these and the user."""

    def fetch():
        chain = [
            ours.ClassesToIndicesd("label", num_classes=3, compact=True),
            ours.FgBgToIndicesd("label", compact=True),
        ]
        chain += [mt.DeleteItemsd("label_cls_indices")] * bool(compression)
        crop = ours.RandCropByPosNegLabeld(KEYS, "label", 4, **INDEX_KEYS)
        chain = mt.Compose([*chain, crop]).set_random_state(0)
        sample = ours.PatchCacheDataset([source_case()], chain, tmp_path, compression=compression)[0][0]
        return [sample[key] for key in KEYS]

    expected = fetch()
    (path,) = tmp_path.glob("*.fgbg")
    data = path.read_bytes()
    for random in list(randoms)[::3]:
        path.unlink()
        shutil.rmtree(tmp_path / "notes", ignore_errors=True)
        path.write_bytes(with_header(data, mutated(random, header_of(data))))
        assert main(["cache", str(tmp_path), "--verify"]) in (0, 1)
        with warnings_are("ignore"):
            assert_same(fetch(), expected)


@pytest.mark.parametrize("name", ["fg", "coarse", "regions"])
def test_stored_indices(randoms, name):
    index = stored_objects()[name]
    for random in randoms:
        state = index.__getstate__()
        key = pick(random, list(state))
        if torch.is_tensor(state[key]) and state[key].numel() and random.random() < 0.7:
            state[key].view(torch.uint8).view(-1)[random.integers(state[key].nbytes)] ^= 1 << random.integers(8)
        elif isinstance(state[key], tuple) and random.random() < 0.7:
            state[key] = tuple(mutated(random, list(state[key])))
        else:
            state[key] = pick(random, [*ODD, torch.ones(3), torch.ones((2, 2), dtype=torch.int64)])
        try:
            (restored := object.__new__(type(index))).__setstate__(state)
        except ValueError as error:
            assert type(index).__name__ in str(error)
        else:
            assert (restored[:].tolist(), restored._grid) == (index[:].tolist(), index._grid)


def test_an_index_survives_its_own_check():
    file = io.BytesIO()
    torch.save(objects := stored_objects(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["coarse"][:].tolist() == objects["coarse"][:].tolist()


@pytest.mark.parametrize("attributes", [pyramid(CYX, scale(1, 2, 3), version="0.4"), version_6()], ids=["0.4", "0.6"])
def test_ome_attributes(tmp_path, randoms, attributes):
    for number, random in enumerate(randoms):
        changed = mutated(random, attributes)
        try:
            level = level_of(changed, 0)
            assert np.isfinite(placement(level.calibration or ())["affine"]).all()
        except ValueError as error:
            assert str(error).startswith(("it ", "its ", "a level "))
        if not number % 5:
            try:
                opened = volume(tmp_path / str(number), changed)
            except (OSError, ValueError) as error:
                assert str(tmp_path) in str(error)
            else:
                assert sorted(opened.load().flatten().tolist()) == COLORS.ravel().tolist()


@pytest.mark.parametrize("content", [VERSION_1, VERSION_2, LISTED], ids=["1", "2", "2 with a list"])
def test_datalists(raw, randoms, capsys, content):
    path, files = raw / "dataset.json", set(raw.rglob("*.gz"))
    for number, random in enumerate(randoms):
        text = json.dumps(mutated(random, content)).encode()
        path.write_bytes(damaged(random, text) if random.random() < 0.3 else text)
        try:
            cases = read_datalist(path).cases
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert {file for case in cases for file in case.images + case.labels if file.is_file()} <= files
        if not number % 30:
            assert main(["check", str(path)]) in (1, 2)
