"""Finding the cases of a dataset."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

_EXTENSION = re.compile(r"(\.(nii|hdr|img))?\.gz$|\.[^.]+$", re.IGNORECASE)
_MODALITY = re.compile(r"_\d{4}$")  # nnU-Net's case_0000, case_0001
_NOT_IMAGES = (".json", ".txt", ".csv", ".md", ".db", ".ini", ".raw", ".zraw", ".img", ".img.gz")


class Case(NamedTuple):
    images: tuple[Path, ...]
    labels: tuple[Path, ...]
    problem: str | None = None
    name: str = ""

    @property
    def title(self) -> str:
        return self.name or (self.images or self.labels)[0].name


def cases_in_datalist(path: Path, root: Path | None = None) -> list[Case]:
    """The cases of a Decathlon dataset.json or a MONAI datalist. Paths count from `root`, or else from its folder."""
    path = path / "dataset.json" if path.is_dir() else path
    content = _read_json(path)
    sections = content if isinstance(content, dict) else {"cases": content}
    cases = []
    for section, entries in sections.items():
        if isinstance(entries, list) and _lists_cases(section, entries):
            for position, entry in enumerate(entries):
                case = _case(entry, root or path.parent, section, position)
                if not any(file.name.startswith("._") for file in case.images + case.labels):
                    cases.append(case)
    if not cases:
        raise ValueError(f'{path} lists no cases. Expected {{"training": [{{"image": ..., "label": ...}}, ...]}}.')
    return cases


def cases_in_folders(images: Path, labels: Path) -> list[Case]:
    """Files paired by name, whatever their extension."""
    by_name: dict[str, tuple[list[Path], list[Path]]] = {}
    for path in _files(labels):
        by_name.setdefault(_stem(path), ([], []))[1].append(path)
    labeled = set(by_name)
    for path in _files(images):
        name = _stem(path)
        base = _MODALITY.sub("", name)
        by_name.setdefault(base if name not in labeled and base in labeled else name, ([], []))[0].append(path)
    if not by_name:
        raise ValueError(f"There are no files in {images} or {labels}.")
    cases = []
    for _, (own_images, own_labels) in sorted(by_name.items()):
        problem = None
        if not (own_images and own_labels):
            problem = f"no label of this name in {labels}" if own_images else f"no image of this name in {images}"
        elif len(own_labels) > 1:
            problem = f"several labels have this name: {', '.join(path.name for path in own_labels)}"
        cases.append(Case(tuple(own_images), tuple(own_labels[:1]), problem))
    return cases


def _read_json(path: Path) -> Any:
    data = path.read_bytes()
    try:
        try:
            return json.loads(data)  # finds UTF-8, -16 and -32 by itself, with or without a BOM
        except UnicodeDecodeError:
            return json.loads(data.decode("cp1252"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error


def _lists_cases(section: str, entries: list[Any]) -> bool:
    known = section.lower().startswith(("train", "val", "test", "cases"))
    return known or any(isinstance(entry, dict) and "image" in entry for entry in entries)


def _case(entry: Any, root: Path, section: str, position: int) -> Case:
    fields = entry if isinstance(entry, dict) else {"image": entry}
    images, labels = (_paths(fields.get(key), root) for key in ("image", "label"))
    if not images or labels is None:
        return Case((), (), f'expected paths under "image" and "label", got {entry!r}', f"{section}[{position}]")
    unlabeled = not labels and not section.lower().startswith("test")
    return Case(images, labels, f'it is listed under "{section}" with no "label"' if unlabeled else None)


def _paths(value: Any, root: Path) -> tuple[Path, ...] | None:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.strip() for name in names):
        return None
    return tuple(_resolve(name, root) for name in names)


def _resolve(name: str, root: Path) -> Path:
    """The path as written, or else as it was meant by someone who typed it or saved it on Windows."""
    written, cleaned = (root / Path(text).expanduser() for text in (name, name.strip().replace("\\", "/")))
    return written if written.exists() else cleaned


def _files(folder: Path) -> list[Path]:
    """Hidden files are left out; the Decathlon archives have a ``._`` twin of every scan."""
    paths = sorted(folder.iterdir())
    return [path for path in paths if not (path.name.startswith(".") or path.name.lower().endswith(_NOT_IMAGES))]


def _stem(path: Path) -> str:
    return _EXTENSION.sub("", path.name)
