"""The loader reads the user's random steps again at each pass."""

import os
from types import SimpleNamespace

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import Dataset, MetaTensor, NumpyReader

import monai_fgbg as ours
from tests.helpers import KEYS, images, light_chain, loader, needs_cuda


def chain_with(prob, size=6):
    return mt.Compose([mt.RandCropByPosNegLabeld(KEYS, "label", size), mt.RandShiftIntensityd("image", 9, prob=prob)])


@pytest.mark.parametrize("wrap", [lambda chain: chain, ours.accelerate])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_schedule_for_prob(wrap, threads):
    chain = chain_with(0)
    scheduled, never, always = (
        loader(steps_of_chain=each, num_threads=threads) for each in (wrap(chain), chain_with(0), chain_with(1))
    )
    assert images(scheduled) == images(never) != images(always)
    chain.transforms[1].prob = 1
    assert images(scheduled) == images(always) != images(never)


def test_a_schedule_for_the_size():
    chain = chain_with(0.5)
    scheduled = loader(steps_of_chain=chain)
    assert {batch["image"].shape[2:] for batch in scheduled} == {(6, 6, 6)}
    chain.transforms[0].cropper.spatial_size = 8
    assert {batch["image"].shape[2:] for batch in scheduled} == {(8, 8, 8)}


class Plain:
    def __init__(self):
        self.offset, self.table, self.settings = 0, {"offset": [0]}, SimpleNamespace(offset=0)
        self.array, self.tensor = np.zeros(100), torch.zeros(100)

    def __call__(self, sample):
        offsets = self.offset, self.table["offset"][0], self.settings.offset, self.array[70], self.tensor[70]
        return sample | {"image": sample["image"] * 0 + float(sum(offsets))}


class OfMonai(Plain, mt.Transform):
    pass


class Random(Plain, mt.Randomizable):
    pass


def levels(batches):
    return {batch["image"].max().item() for batch in batches}


@pytest.mark.parametrize("kind", [Plain, OfMonai, Random])
def test_a_change_to_anything_that_a_step_holds(kind):
    step = kind()
    own = loader(steps_of_chain=[*light_chain()[:1], step], num_threads=2)
    edits = ["offset", "table['offset'][0]", "settings.offset", "array[70]", "tensor[70]"]
    for count, edit in enumerate(edits):
        assert levels(own) == {count}
        exec(f"step.{edit} = 1")
    assert levels(own) == {len(edits)}


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("at", ["after the crop", "in a front that is not kept"])
def test_a_value_that_a_function_reads_from_around_it(threads, at):
    level, crop = 0, light_chain()[0]
    step = mt.Lambdad("image", lambda x: x * 0 + level)
    chain, rate = ([crop, step], 1) if at == "after the crop" else ([step, crop], 0)
    own = loader(steps_of_chain=chain, num_threads=threads, cache_rate=rate)
    for level in range(3):
        assert levels(own) == {level}


ARGS = SimpleNamespace(level=0, path=None)
READERS = {
    "object": lambda x: x * 0 + ARGS.level,
    "environment": lambda x: x * 0 + int(os.environ["LEVEL_OF_A_TEST"]),
    "file": lambda x: x * 0 + int(ARGS.path.read_text()),
}


@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.parametrize(
    ("read", "place", "device"),
    [
        ("object", "memory", None),
        *((read, "disk", None) for read in READERS),
        pytest.param("file", "disk", "cuda", marks=needs_cuda),
    ],
)
def test_what_a_kept_step_reads_is_followed_in_the_very_next_pass(read, place, device, tmp_path, monkeypatch):
    def set_level(level):
        if read == "object":
            monkeypatch.setattr(ARGS, "level", level)
        monkeypatch.setenv("LEVEL_OF_A_TEST", str(level * (read == "environment")))
        ARGS.path.write_text(str(level))

    monkeypatch.setattr(ARGS, "path", tmp_path / "level.txt")
    set_level(0)
    chain, folder = [mt.Lambdad("image", READERS[read]), light_chain()[0]], tmp_path / "cache"
    own = loader(steps_of_chain=chain, num_threads=4, cache_dir=folder if place == "disk" else None, device=device)
    for level in range(3):
        set_level(level)
        assert levels(own) == levels(own) == {level}


def test_a_folder_that_is_rewritten_under_a_patch_cache(tmp_path):
    (folder := tmp_path / "series").mkdir()
    np.save(folder / "slice.npy", np.zeros((1, 4, 4), np.float32))

    class FolderReader(NumpyReader):
        def read(self, data):
            return np.load(os.path.join(data[0], "slice.npy"))

    own = loader([{"image": str(folder)}], [mt.LoadImaged("image", FolderReader())], cache_dir=tmp_path / "cache")
    assert levels(own) == {0}
    np.save(folder / "slice.npy", np.ones((1, 4, 4), np.float32))
    assert levels(own) == {1}


def test_a_plain_dataset_whose_metadata_is_edited(monkeypatch):
    monkeypatch.setattr("monai_fgbg.loader.prepared.time.thread_time", lambda: 0)  # so checking never costs too much
    image = MetaTensor(torch.ones(2, 3, 4), meta={"original_channel_dim": 0})
    own = ours.PatchLoader(Dataset([{"image": image}], mt.Compose([mt.EnsureChannelFirstd("image")])))
    assert [batch["image"].shape for batch in own] == [(1, 2, 3, 4)]
    image.meta["original_channel_dim"] = -1
    assert [batch["image"].shape for batch in own] == [(1, 4, 2, 3)]
