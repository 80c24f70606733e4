"""Cases from a folder of images and a folder of labels."""

from __future__ import annotations

from pathlib import Path

from .dataset import CaseFiles, case_and_channel, stem

_NOT_IMAGES = (".json", ".txt", ".csv", ".md", ".db", ".ini", ".raw", ".zraw", ".img", ".img.gz", ".pkl")


def cases_in_folders(images: Path, labels: Path, ending: str = "") -> list[CaseFiles]:
    """Files paired by name, whatever their extension, unless one `ending` is asked for."""
    by_name: dict[str, tuple[list[Path], list[Path]]] = {}
    for path in files_in(labels, ending):
        by_name.setdefault(stem(path), ([], []))[1].append(path)
    labeled = set(by_name)
    for path in files_in(images, ending):
        name, base = stem(path), case_and_channel(path)[0]
        is_channel = ending or (name not in labeled and base in labeled)
        by_name.setdefault(base if is_channel else name, ([], []))[0].append(path)
    if not by_name:
        raise ValueError(f"There are no {ending and f'{ending} '}files in {images} or {labels}.")
    cases = []
    for _, (own_images, own_labels) in sorted(by_name.items()):
        problem = None
        if not (own_images and own_labels):
            problem = f"no label of this name in {labels}" if own_images else f"no image of this name in {images}"
        elif len(own_labels) > 1:
            problem = f"several labels have this name: {', '.join(path.name for path in own_labels)}"
        cases.append(CaseFiles(tuple(own_images), tuple(own_labels[:1]), problem))
    return cases


def channels_by_case(folder: Path, ending: str = "") -> dict[str, tuple[Path, ...]]:
    """The files in `folder` that are named as nnU-Net names channels, by their case."""
    found: dict[str, tuple[Path, ...]] = {}
    for path in files_in(folder, ending) if folder.is_dir() else ():
        name, channel = case_and_channel(path)
        if channel is not None:
            found[name] = (*found.get(name, ()), path)
    return found


def files_in(folder: Path, ending: str) -> list[Path]:
    """Hidden files are left out; the Decathlon archives have a ``._`` twin of every scan."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    names = {path: path.name.lower() for path in visible}
    wanted = (path for path, name in names.items() if name.endswith(ending.lower()) and not name.endswith(_NOT_IMAGES))
    return sorted(wanted, key=lambda path: (stem(path), path))
