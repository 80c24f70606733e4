"""Draws the manual's pictures from the phantom."""

from pathlib import Path

import monai.transforms as mt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from monai.transforms import Compose, Rotated, ScaleIntensityRanged

import monai_fgbg as fgbg
from monai_fgbg.cli.phantom import ct_phantom

FOLDER = Path(__file__).with_name("pictures")


def draw_ways() -> None:
    image, label = (volume.numpy() for volume in ct_phantom((200, 160, 96), seed=3))
    image, label = image[..., 48], label.max(axis=-1)
    positives = {"spatial_size": 16, "neg": 0, "num_samples": 300}
    content = dict(zip(("fg_indices", "bg_indices"), fgbg.PatchContentToIndices(16, 0.9)(label)))
    ways = {
        "by voxel": fgbg.RandCropByPosNegLabel(**positives),
        "by class": fgbg.RandCropByLabelClasses(16, [0, 1, 1], num_classes=3, num_samples=300),
        "by object": fgbg.RandCropByRegions(**positives),
        "by content: 90% foreground": fgbg.RandCropByPosNegLabel(**positives, **content),
    }
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    for panel, (title, cropper) in zip(figure.subplots(1, len(ways)), ways.items()):
        cropper.set_random_state(0).randomize(label)
        panel.imshow((image[0].clip(-200, 200) // 100 + 3 * (label[0] > 0)).T, cmap="gray", origin="lower")
        panel.scatter(*np.transpose(cropper.centers), s=3, color="#e8431f")
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(FOLDER / "ways.png", dpi=80)


def draw_controls() -> None:
    label = np.zeros((1, 64, 64))
    label[0, 8, 22] = 1
    settings = {
        "default: shifted inward": {},
        "keep_center=True": {"keep_center": True},
        "jitter=1": {"jitter": 1},
        "uniform=2": {"uniform": 2},
    }
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for panel, (title, options) in zip(figure.subplots(1, len(settings)), settings.items()):
        cropper = fgbg.RandCropByPosNegLabel(28, neg=0, num_samples=9, **options).set_random_state(0)
        cropper.randomize(label)
        panel.add_patch(Rectangle((0, 0), 64, 64, color="0.88"))
        for center in cropper.centers:
            panel.add_patch(Rectangle(np.subtract(center, 14), 28, 28, fill=False, color="C0"))
        panel.plot(8.5, 22.5, "o", color="#e8431f")
        panel.set(title=title, xlim=(-8, 66), ylim=(-2, 66), aspect=1)
        panel.set_axis_off()
    figure.savefig(FOLDER / "controls.png", dpi=80)


def draw_rotation() -> None:
    case = dict(zip(("image", "label"), (volume.as_tensor()[..., 48] for volume in ct_phantom((400, 320, 96), seed=3))))
    chain = [
        ScaleIntensityRanged("image", -200, 200, 0, 1, clip=True),
        fgbg.CropByROId(list(case), [70, 60, 230, 220]),
        Rotated(list(case), 0.6, mode=("bilinear", "nearest"), padding_mode="zeros"),
    ]
    pictures = {
        "the crop": Compose(chain[:-1]),
        "rotated by MONAI": Compose(chain),
        "resample_once=True": fgbg.accelerate(chain, resample_once=True),
    }
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for panel, (title, steps) in zip(figure.subplots(1, len(pictures)), pictures.items()):
        panel.imshow(steps(case)[0]["image"][0].numpy().T, cmap="gray", origin="lower", vmin=0, vmax=1)
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(FOLDER / "rotation.png", dpi=80)


def draw_preview() -> None:
    keys = ["image", "label"]
    cases = [dict(zip(keys, ct_phantom((200, 160, 96), seed=seed))) for seed in range(3)]
    chain = [
        ScaleIntensityRanged("image", -200, 200, 0, 1, clip=True),
        mt.RandCropByPosNegLabeld(keys, "label", (96, 96, 32), pos=2, num_samples=2),
        mt.RandRotated(keys, range_z=0.6, prob=0.4, mode=("bilinear", "nearest"), padding_mode="zeros"),
        mt.RandGaussianNoised("image", 0.3, std=0.3),
        mt.RandShiftIntensityd("image", 0.3, prob=0.3),
    ]
    fgbg.PatchLoader(cases, chain, batch_size=2, seed=1).preview().savefig(FOLDER / "preview.png", dpi=70)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    draw_ways()
    draw_controls()
    draw_rotation()
    draw_preview()
