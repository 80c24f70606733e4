"""Trains on several ranks from one shared patch cache.

    torchrun --nproc-per-node 2 examples/train_ddp.py --cache-dir cache --images imagesTr --labels labelsTr

On several machines, give all of them the same --cache-dir.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import monai.transforms as mt
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from monai_fgbg import PatchLoader

KEYS = ("image", "label")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of NIfTI files")
    parser.add_argument("--labels", type=Path, required=True, help="a folder of labels with the same names")
    parser.add_argument("--cache-dir", type=Path, help="without it, the prepared cases are kept in memory")
    parser.add_argument("--size", type=int, default=32, help="the patch length, a multiple of 4")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def make_loader(
    images: Path, labels: Path, cache_dir: Path | None, size: int, device: torch.device, seed: int
) -> PatchLoader:
    cases = [{"image": str(path), "label": str(labels / path.name)} for path in sorted(images.glob("[!.]*.nii*"))]
    if not cases:
        raise SystemExit(f"There are no NIfTI files in {images}.")
    chain = [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.NormalizeIntensityd("image"),
        mt.SpatialPadd(KEYS, size),
        mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=4),
        mt.RandFlipd(KEYS, 0.5, 0),
    ]
    return PatchLoader(cases, chain, device=device, cache_dir=cache_dir, seed=seed)


def main() -> None:
    arguments = parse_arguments()
    local_rank = int(os.environ["LOCAL_RANK"])
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)

    distributed.init_process_group("nccl" if on_gpu else "gloo")
    # The ranks share the preparation, and each then gets its own cases and patches, in equally many batches.
    loader = make_loader(
        arguments.images, arguments.labels, arguments.cache_dir, arguments.size, device, arguments.seed
    )

    torch.manual_seed(arguments.seed)
    network = DistributedDataParallel(UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).to(device))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    centers, losses = [], []
    for _ in range(arguments.epochs):
        for batch in loader:
            image, label = (batch[key].as_tensor() for key in KEYS)
            optimizer.zero_grad()
            loss = loss_function(network(image), label > 0)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            centers += torch.stack(batch["image"].meta["crop_center"], dim=1).tolist()

    summary = {"rank": distributed.get_rank(), "last_loss": losses[-1], "first_centers": centers[:16]}
    print(json.dumps(summary) + "\n", end="", flush=True)  # one write, so that the ranks' lines do not mix
    # If the network outlived the group, freeing it could deadlock with a gloo thread that waits for the GIL.
    del network
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
