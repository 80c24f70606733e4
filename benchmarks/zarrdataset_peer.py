"""Prints zarrdataset's milliseconds per patch, with a mask and without. It runs in an environment of its own."""

import statistics
import sys
import time

import zarrdataset


def time_per_patch(image: str, mask: str | None) -> float:
    specs = [zarrdataset.ImagesDatasetSpecs(filenames=[image], source_axes="ZYX")]
    if mask:
        specs.append(zarrdataset.MasksDatasetSpecs(filenames=[mask], source_axes="ZYX"))
    sampler = zarrdataset.PatchSampler(patch_size={"Z": 32, "Y": 32, "X": 32})
    dataset = zarrdataset.ZarrDataset(specs, patch_sampler=sampler, shuffle=True)
    epochs = []
    for _ in range(3):
        start = time.perf_counter()
        count = sum(1 for _ in dataset)
        epochs.append(1000 * (time.perf_counter() - start) / count)
    return statistics.median(epochs)


if __name__ == "__main__":
    print(time_per_patch(sys.argv[1], sys.argv[2]), time_per_patch(sys.argv[1], None))
