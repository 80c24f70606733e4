"""nnU-Net's raw datasets, in version 1 and version 2."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from .dataset import CaseFiles, CaseList, stem, typed_path
from .folders import cases_in_folders, channels_by_case


def version_2(content: dict[str, Any], root: Path) -> CaseList:
    """The dataset in a ``dataset.json`` of nnU-Net 2, which lists its cases only if they are not in imagesTr and
    labelsTr.
    """
    ending = content["file_ending"]
    if not (isinstance(ending, str) and ending):
        raise ValueError(f'"file_ending" must be text such as ".nii.gz", got {ending!r:.100}')
    if "dataset" in content:
        cases = [_listed_case(name, entry, root) for name, entry in _mapping(content, "dataset").items()]
    else:
        cases = cases_in_folders(root / "imagesTr", root / "labelsTr", ending)
        cases += [CaseFiles(images, ()) for images in channels_by_case(root / "imagesTs", ending).values()]
    stated = _mapping(content, "labels")
    labels: dict[int, str] = {}
    # A region is a list of values. Plain labels come last, so that they name the values that they share.
    for name, values in sorted(stated.items(), key=lambda item: not isinstance(item[1], list)):
        labels |= {_whole(value, "labels"): name for value in (values if isinstance(values, list) else [values])}
    ignored = _whole(stated["ignore"], "labels") if "ignore" in stated else None
    channels = _numbered(content, "channel_names" if "channel_names" in content else "modality")
    is_read_by_itk = content.get("overwrite_image_reader_writer") in (
        None,
        "None",
        "SimpleITKIO",
        "SimpleITKIOWithReorient",
    )
    return CaseList(cases, channels, dict(sorted(labels.items())), ignored, is_read_by_itk)


def version_1(content: dict[str, Any], cases: Sequence[CaseFiles]) -> CaseList | None:
    """The dataset in a ``dataset.json`` of nnU-Net 1, or None for any other.

    It is a Decathlon list whose ``case.nii.gz`` stands for ``case_0000.nii.gz`` and so on. None if this is not.
    """
    channels_in = cache(channels_by_case)

    def with_channels(case: CaseFiles) -> CaseFiles:
        if len(case.images) != 1 or os.path.exists(image := case.images[0]) or not os.path.isdir(image.parent):
            return case
        return case._replace(images=channels_in(image.parent).get(stem(image), case.images))

    found = list(map(with_channels, cases))
    if found == list(cases):
        return None
    channels, labels = (_numbered(content, name) if name in content else None for name in ("modality", "labels"))
    return CaseList(found, channels, labels, is_read_by_itk=True)


def _listed_case(name: str, entry: Any, root: Path) -> CaseFiles:
    images, label = (entry.get("images"), entry.get("label")) if isinstance(entry, dict) else (None, None)
    if not (isinstance(images, list) and images and all(isinstance(each, str) for each in (*images, label))):
        return CaseFiles((), (), f'expected paths under "images" and "label", got {entry!r:.200}', name or "(no name)")
    paths = [typed_path(os.path.expandvars(str(each)), root) for each in (*images, label)]
    return CaseFiles(tuple(paths[:-1]), (paths[-1],), None, name)


def _mapping(content: dict[str, Any], name: str) -> dict[str, Any]:
    if not (isinstance(found := content.get(name), dict) and found):
        raise ValueError(f'"{name}" must be an object with entries, got {found!r:.100}')
    return found


def _numbered(content: dict[str, Any], name: str) -> dict[int, str]:
    return dict(sorted((_whole(number, name), str(text)) for number, text in _mapping(content, name).items()))


def _whole(value: Any, name: str) -> int:
    if not (text := str(value).strip().removesuffix(".0")).isdecimal() or len(text) > 18:
        raise ValueError(f'"{name}" has {value!r:.100} where a whole number is needed')
    return int(text)
