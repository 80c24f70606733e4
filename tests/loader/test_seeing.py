"""The preview and the summary."""

import logging
import pickle
import subprocess
import sys
import threading
import types

import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.detection.transforms.dictionary import RandCropBoxByPosNegLabeld

import monai_fgbg as ours
from monai_fgbg._core import startup
from monai_fgbg.runtime.history import HISTORY
from tests.helpers import (
    CASES,
    KEYS,
    blobs,
    images,
    light_chain,
    loader,
    needs_cuda,
    one_warning,
    preprocessing,
    write_cases,
)


class Adding(mt.RandomizableTransform):
    def __call__(self, data):
        assert HISTORY not in data
        self.randomize(None)
        return {"image": data["image"] + 100 * self._do_transform}


def test_the_history_names_the_case_and_the_steps_that_fired():
    def shift(offset):
        return mt.RandShiftIntensityd("image", (offset, offset), prob=0.5)

    steps = [
        mt.RandSpatialCropSamplesd("image", 4, 3),
        shift(1),
        mt.SelectItemsd("image"),
        mt.OneOf([mt.ShiftIntensityd("image", 10), mt.Compose([mt.Flipd("image")])]),
        Adding(0.5),
        mt.RandRotate90d("image", 0.5),
    ]
    cases = [{"image": np.full((1, 6, 6), 1000.0 * at, np.float32)} for at in range(3)]
    samples = [sample for batch in loader(cases, steps)._upcoming(8) for sample in batch]
    for sample in samples:
        (case, *names), image = sample[HISTORY], sample["image"]
        offsets = {"RandShiftIntensityd": 1, "ShiftIntensityd": 10, "Adding": 100}
        assert image.max() == 1000 * int(case.title.split()[1]) + sum(offsets.get(name, 0) for name in names)
        assert ("Flipd" in names) != ("ShiftIntensityd" in names)
        assert ("RandRotate90d" in names) == image.applied_operations[-1]["do_transforms"]
    assert len({own[HISTORY][1:] for own in samples}) > 8


def middle_planes(figure):
    return [panel.images[0].get_array()[..., 0].T for panel in figure.axes if panel.images]


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
def test_a_preview_shows_the_next_batch_and_does_not_move_the_loader(tmp_path, device):
    cases = [{"image": blobs((20, 24), seed)[0]} for seed in range(4)]
    steps = [mt.RandSpatialCropSamplesd("image", 9, 2), mt.RandFlipd("image", 0.5)]
    own, untouched = (loader(cases, steps, device=device) for _ in range(2))
    batches, before = iter(own), pickle.dumps(np.random.get_state())
    first, figure = next(batches), own.preview(tmp_path / "batch.png")
    rest = [*batches, *own]
    assert images([first, *rest]) == images([*untouched, *untouched]) and before == pickle.dumps(np.random.get_state())
    for plane, patch in zip(middle_planes(figure), rest[0]["image"].cpu()):
        assert np.corrcoef(plane.ravel(), patch.ravel())[0, 1] > 0.99
    assert (tmp_path / "batch.png").read_bytes()[:4] == figure._repr_png_()[:4] == b"\x89PNG"


def test_a_preview_leaves_a_sampler_as_it_is():
    def made():
        return loader(sampler=torch.utils.data.RandomSampler(CASES, generator=torch.Generator().manual_seed(0)))

    (own := made()).preview()
    assert images(own) == images(made())


def outlined(panel, shape):
    """The class whose outline each pixel of `panel` lies in."""
    classes, pixels = np.zeros(shape), list(np.ndindex(shape))
    for lines in panel.collections:
        classes[lines.get_paths()[0].contains_points(pixels).reshape(shape)] = int(lines.get_label())
    return classes


LABEL = np.zeros((1, 12, 12, 9), np.float32)
LABEL[0, :6, :4, 1], LABEL[0, 8:, :4, 1] = 1, 2
FORMS = {
    "3D": ({"image": LABEL, "label": LABEL}, 1, ["class 1", "class 2"]),
    "2D": ({"image": LABEL[..., 1], "seg": LABEL[..., 1]}, 1, ["class 1", "class 2"]),
    "RGB": ({"image": np.repeat(LABEL[..., 1], 3, 0), "label": LABEL[..., 1]}, 1, ["class 1", "class 2"]),
    "channels": ({"ct": np.repeat(LABEL, 2, 0), "pet": LABEL, "label": LABEL}, 3, ["class 1", "class 2"]),
    "one-hot": ({"image": LABEL, "label": np.arange(3).reshape(3, 1, 1, 1) == LABEL}, 1, ["channel 1", "channel 2"]),
    "regions": ({"image": LABEL, "label": np.concatenate([LABEL > 0, LABEL > 1])}, 1, ["channel 0", "channel 1"]),
    "no label": ({"image": LABEL, "label": 3}, 1, []),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_image_and_label(form):
    case, width, legend = FORMS[form]
    figure = loader([case | {"file": "$a_$b.nii"}], [mt.RandShiftIntensityd(next(iter(case)), 1, prob=1)], 1).preview()
    image = figure.axes[0].images[0].get_array()
    assert image.shape == (12, 12 * width, 3) and "$a_$b.nii" in figure.axes[0].get_title()
    assert figure.axes[0].get_title().endswith("\nRandShiftIntensityd") and len(figure._repr_png_()) > 1000
    np.testing.assert_array_equal(
        outlined(figure.axes[0], (12 * width, 12)), np.tile(LABEL[0, ..., 1] * bool(legend), (width, 1))
    )
    assert [text.get_text() for own in figure.legends for text in own.texts] == legend


@pytest.mark.parametrize("turn", [[], [mt.RandFlipd(KEYS, 1, 2), mt.RandRotate90d(KEYS, 1, spatial_axes=(0, 2))]])
@pytest.mark.parametrize("drawn", [2, 3, 4])
def test_a_preview_shows_the_class_that_was_drawn(drawn, turn):
    label = np.zeros((1, 48, 48, 48), np.float32)
    label[0, 8:40, 8:40, 6:42] = 1  # every middle slice has this organ
    label[0, 24, 24, 1], label[0, 46, 20, 45], label[0, 24, 24, 22] = 2, 3, 4  # the first two move a patch inward
    crop = mt.RandCropByLabelClassesd(KEYS, "label", 32, np.eye(5)[drawn].tolist(), 5)
    figure = loader([{"image": label, "label": label}], [crop, *turn], 1).preview()
    for panel in figure.axes:
        ((across, up),) = np.argwhere(outlined(panel, (32, 32)) == drawn)
        assert f"class {drawn}" in panel.get_title() and panel.lines[0].get_xydata().tolist() == [[across, up]]


@pytest.mark.slow
def test_no_two_classes_of_a_preview_share_a_color():
    label = np.arange(36, dtype=np.float32).reshape(1, 6, 6).repeat(8, 1).repeat(8, 2)
    (legend,) = loader([{"image": label, "label": label}], [mt.RandFlipd(KEYS)], 1).preview().legends
    assert len({line.get_color() for line in legend.get_lines()}) == len(legend.texts) == 19
    assert legend.texts[-1].get_text() == "others"


def test_the_summary_gives_the_share_of_patches_with_each_class(monkeypatch):
    monkeypatch.setattr("monai_fgbg.loader.summary._MOST_SECONDS", np.inf)
    (label := np.zeros((1, 30, 30), np.float32))[0, 3, 3], label[0, 20:23, 20] = 1, 2
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 5, num_samples=32)
    own = loader([{"image": label, "label": label}] * 4, [crop])
    line, patches = own.summary().splitlines()[-1], torch.cat([batch["label"] for batch in own])
    shares = ", ".join(f"class {at} in {(patches == at).flatten(1).any(1).double().mean():.0%}" for at in range(3))
    assert line == f"Of the next 128 patches, the label has {shares}."


def test_the_summary_of_many_classes_is_a_few_short_lines():
    label = np.arange(100, dtype=np.float32).reshape(1, 10, 10)
    label[0, :, 5:] = 7
    label = label.repeat(8, 1).repeat(8, 2)  # so that it is taken for a map of classes
    own = loader([{"image": label, "label": label}], [mt.RandSpatialCropSamplesd(KEYS, (80, 48), 64)])
    lines = own.summary().split("The share of the next")[1].splitlines()[1:]
    nearly_always = sorted([7, *range(3, 100, 10), *range(4, 100, 10)])
    assert lines[0].replace(",", "").split() == ["90", "to", "100%", *map(str, nearly_always)]
    assert len(lines) < 9 and max(map(len, lines)) <= 100
    assert (
        sorted(int(word) for line in lines for word in line[14:].replace(",", "").split()) == np.unique(label).tolist()
    )


def test_the_summary_tells_who_has_prepared_the_cases(tmp_path):
    cases, steps = write_cases(tmp_path, 2), [*preprocessing(), *light_chain()]

    def summary_of(dataset):
        return " ".join(ours.PatchLoader(dataset, progress=False).summary().split())

    slow, fast = (
        summary_of(md.CacheDataset(cases, wrap(steps), progress=False)) for wrap in (mt.Compose, ours.accelerate)
    )
    assert slow.count("the dataset has run it, at MONAI's speed") == 4 and "it is folded" not in slow
    assert "Write accelerate for its Compose" in slow and "MONAI's speed" not in fast
    uncached = summary_of(md.CacheDataset(cases, steps, cache_rate=0))
    assert "Spacingd not cached it runs at each fetch" in uncached and "A cache_dir would keep them" in uncached
    with one_warning("cannot see how"):
        opaque = summary_of(md.SmartCacheDataset(cases, steps, cache_num=2, progress=False))
    assert opaque.startswith("SmartCacheDataset makes each of its 2 items") and "no steps" not in opaque


def test_start_up_is_charged_to_no_step(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(startup, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def slow(sample):
        now[0] += 1
        return sample

    def compiling(sample):
        with startup.starting_up:
            now[0] += 50
        return sample

    list(own := loader(CASES, light_chain(compiling, slow), num_threads=1))
    seconds = own._waits.seconds
    assert seconds["compiling"] == pytest.approx(0)  # earlier start-up in this process leaves rounding in the clock
    assert seconds[startup.STARTUP] == pytest.approx(50 * seconds["slow"], 0.5)
    ranked = own.summary().split("of its loop:\n")[1].splitlines()
    assert ranked[0].endswith("slow") and "loading and compiling kernels" in ranked[-2]


def test_compiling_on_two_threads_is_counted_once(monkeypatch):
    now, both = [0.0], threading.Barrier(2, timeout=60)
    monkeypatch.setattr(startup, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(startup.starting_up, "_state", (0.0, None))

    def compiling(image):
        if threading.current_thread() is not threading.main_thread():  # where it is only tried
            with startup.starting_up:
                now[0] += 5 * (both.wait() == 0)
                both.wait()
        return image

    summary = loader(CASES[:2], [mt.Lambdad("image", compiling), *light_chain()], num_threads=2).summary()
    assert "spent 5.000 s on loading and compiling kernels" in summary


@pytest.mark.slow
def test_compiling_is_start_up_and_is_said_once():
    script = """
from concurrent.futures import ThreadPoolExecutor
from monai_fgbg._core import compiled, startup
assert all(ThreadPoolExecutor(4).map(lambda _: compiled.has_numba(), range(4)))
import numba
before = startup.starting_up.seconds()
for source in ("lambda: 1", "lambda: 2"):
    numba.njit(eval(source, {"__name__": "monai_fgbg.some"}))()
assert startup.starting_up.seconds() > before
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert said.count("compiles its kernels") == 1


def test_a_message_can_be_silenced(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    loader(progress=True)
    assert [own.name for own in caplog.records if "progress bar" in own.message] == ["monai_fgbg"]
    with caplog.at_level(logging.ERROR, "monai_fgbg"):
        loader(progress=True)
    assert caplog.text.count("progress bar") == 1


def test_both_tables_use_the_same_names():
    list(own := loader(CASES, light_chain(mt.RandGibbsNoised("image"), mt.RandLambdad("image", abs))))
    report, times = own.summary().split("cases are")
    assert "(trace)" in report and "(trace)" in times and "(Volumes)" in times and "we have no faster code" in report
    assert not any(word in times for word in ("Retraced", "Protected", "Indexing"))


def test_a_step_that_falls_back_is_reported_so():
    cases = [{"image": np.ones((1, 8, 8), np.int16)}] * 3
    own = loader(cases, [mt.RandSpatialCropd("image", 4), mt.RandAdjustContrastd("image", 1)])
    with one_warning("RandAdjustContrastd runs as it is"):
        list(own)
    assert "RandAdjustContrastd run as it is on" in " ".join(own.summary().split()) and "not float32" in own.summary()


def test_advice_can_be_followed():
    steps = [mt.RandGibbsNoised("image"), mt.RandFlipd("image")]
    assert "after the crop" not in str(ours.accelerate(steps).report)
    boxes = RandCropBoxByPosNegLabeld("image", "box", "label", 4)
    first, cropper, *later = ours.accelerate([steps[0], boxes, *steps]).report.lines
    assert "after the crop" in first.reason and "box_key" in cropper.reason
    assert not any("after the crop" in own.reason or "whole" in own.reason for own in (cropper, *later))


def test_a_key_that_no_step_touches_is_copied_only_into_the_batch(monkeypatch):
    copies, usual = [], ours.loader.prepared.replicate
    own = loader([{"image": torch.ones(1, 4, 4), "other": torch.ones(3)}], [mt.Flipd("image")], 1)
    monkeypatch.setattr(ours.loader.prepared, "replicate", lambda *given: copies.append(given) or usual(*given))
    for batch in (*own, *own):
        assert batch["image"].add_(1).max() == batch["other"].add_(1).max() == 2
    assert len(batch) == 2 and not copies
