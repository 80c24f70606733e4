"""From a Decathlon folder to a trained network, its Dice on whole volumes, and predictions on the original grid.

    python examples/decathlon.py Task04_Hippocampus --out predictions

The folder has imagesTr and labelsTr, or images and labels. Every fifth case is held out. The defaults suit the
hippocampus; for a CT, pass a larger --size and --spacing.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import monai.transforms as mt
import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

from monai_fgbg import DiceMetric, PatchLoader, accelerate

KEYS, MODES = ("image", "label"), ("bilinear", "nearest")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("predictions"))
    parser.add_argument("--classes", type=int, default=3, help="with the background")
    parser.add_argument("--size", type=int, default=32, help="the patch length, a multiple of 4")
    parser.add_argument("--spacing", type=float, default=1.0, help="in mm")
    parser.add_argument("--steps", type=int, default=300)
    return parser.parse_args()


def cases_in(folder: Path) -> list[dict[str, Path]]:
    ending = "Tr" if (folder / "imagesTr").is_dir() else ""
    images = sorted(folder.glob(f"images{ending}/[!.]*.nii*"))
    if len(images) < 2:
        raise SystemExit(f"{folder} needs at least two NIfTI files in imagesTr or images.")
    return [{"image": path, "label": folder / f"labels{ending}" / path.name} for path in images]


def preprocessing(spacing: float, keys: tuple[str, ...]) -> list[mt.Transform]:
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(keys, "RAS"),
        mt.Spacingd(keys, (spacing,) * 3, mode=MODES[: len(keys)]),
        mt.ScaleIntensityRangePercentilesd("image", 1, 99, -1, 1, clip=True, channel_wise=True),
    ]


def train(cases: list[dict[str, Path]], arguments: argparse.Namespace, device: torch.device) -> torch.nn.Module:
    chain = [
        *preprocessing(arguments.spacing, KEYS),
        mt.SpatialPadd(KEYS, arguments.size),
        mt.RandCropByPosNegLabeld(KEYS, "label", arguments.size, pos=2, num_samples=2),
        mt.RandAffined(KEYS, prob=0.5, rotate_range=(0.2,) * 3, scale_range=(0.1,) * 3, mode=MODES),
        mt.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
        mt.RandGaussianNoised("image", 0.2),
    ]
    loader = PatchLoader(cases, chain, batch_size=2, steps=arguments.steps, device=device)
    channels = len(loader.dataset[0][0]["image"])
    network = UNet(3, channels, arguments.classes, (16, 32, 64), (2, 2), num_res_units=1).to(device)
    optimizer, loss_function = torch.optim.AdamW(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=arguments.steps)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = loss_function(network(batch["image"].as_tensor()), batch["label"].as_tensor())
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print(loader.summary())
    return network.eval()


@torch.no_grad()
def validate(
    network: torch.nn.Module, cases: list[dict[str, Path]], arguments: argparse.Namespace, device: torch.device
) -> float:
    """The label is not resampled, so the Dice is that of the files which are saved."""
    chain = mt.Compose(preprocessing(arguments.spacing, ("image",)))
    saving = [
        mt.Invertd("prediction", chain, "image", nearest_interp=False),
        mt.AsDiscreted("prediction", argmax=True),
        mt.SaveImaged(
            "prediction", output_dir=arguments.out, output_postfix="", output_dtype="uint8", separate_folder=False
        ),
    ]
    save = accelerate(saving)
    dice = DiceMetric(include_background=False, num_classes=arguments.classes)
    for case in PatchLoader(cases, chain, device=device, shuffle=False, collate_fn=lambda samples: samples[0]):
        logits = sliding_window_inference(case["image"][None], arguments.size, 4, network, 0.5)
        assert isinstance(logits, torch.Tensor)
        case = save(case | {"prediction": logits[0]})
        dice(case["prediction"][None], case["label"][None])
    return float(dice.aggregate())  # type: ignore[arg-type]


def main() -> None:
    arguments = parse_arguments()
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cases = cases_in(arguments.folder)
    network = train([case for at, case in enumerate(cases) if at % 5], arguments, device)
    print(f"mean Dice of {len(cases[::5])} held-out cases: {validate(network, cases[::5], arguments, device):.3f}")
    torch.save(network.state_dict(), arguments.out / "network.pt")


if __name__ == "__main__":
    main()
