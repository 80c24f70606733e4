"""Cases from a dataset.json or a MONAI datalist."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .._core.limits import parsed_json
from . import nnunet
from .dataset import CaseFiles, CaseList, is_scan, typed_path


def read_datalist(path: Path, root: Path | None = None) -> CaseList:
    """The dataset in a JSON list of cases: the Decathlon's, nnU-Net's or MONAI's.

    Paths count from `root`, or else from its folder.
    """
    path = path / "dataset.json" if path.is_dir() else path
    content, root = _read_json(path), root or path.parent
    sections = content if isinstance(content, dict) else {"cases": content}
    cases = []
    for section, entries in sections.items():
        if isinstance(entries, list) and _lists_cases(section, entries):
            for position, entry in enumerate(entries):
                case = _case(entry, root, section, position)
                if not any(file.name.startswith("._") for file in case.images + case.labels):
                    cases.append(case)
    if any(case.labels for case in cases):  # else the list is for detection, classification or no supervision
        cases = list(map(_needing_a_label, cases))
    try:
        if "file_ending" in sections and not any(file.exists() for case in cases for file in case.images):
            return nnunet.version_2(sections, root)
        if cases:
            return nnunet.version_1(sections, cases) or CaseList(cases)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid nnU-Net dataset: {str(error).rstrip('.')}.") from error
    raise ValueError(
        f'{path} lists no cases. Expected {{"training": [{{"image": ..., "label": ...}}, ...]}}, or nnU-Net\'s '
        '"file_ending".'
    )


def _read_json(path: Path) -> Any:
    data = path.read_bytes()
    try:
        try:
            return parsed_json(data)  # finds UTF-8, -16 and -32 by itself, with or without a BOM
        except UnicodeDecodeError:
            return parsed_json(data.decode("cp1252"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error


def _lists_cases(section: str, entries: list[Any]) -> bool:
    known = section.lower().startswith(("train", "val", "test", "cases"))
    return known or any(isinstance(entry, dict) and "image" in entry for entry in entries)


def _case(entry: Any, root: Path, section: str, position: int) -> CaseFiles:
    fields = entry if isinstance(entry, dict) else {"image": entry}
    paths = {key: _paths(value, root) for key, value in fields.items()}
    images, labels, given = paths.pop("image", ()), paths.pop("label", ()), fields.get("label")
    are_numbers = all(isinstance(own, (int, float)) for own in (given if isinstance(given, list) else [given]))
    if are_numbers or ("box" in fields and not any(map(is_scan, labels or ()))):
        labels = ()  # they are the classes of the image or of its boxes
    if not images or labels is None:
        return CaseFiles(
            (), (), f'expected paths under "image" and "label", got {entry!r:.200}', f"{section}[{position}]"
        )
    others = tuple((key, own) for key, own in paths.items() if own and all(map(is_scan, own)))
    return CaseFiles(images, labels, others=others, section=section)


def _needing_a_label(case: CaseFiles) -> CaseFiles:
    if case.labels or case.problem or case.section.lower().startswith("test"):
        return case
    return case._replace(problem=f'it is listed under "{case.section}" with no "label"')


def _paths(value: Any, root: Path) -> tuple[Path, ...] | None:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.strip() for name in names):
        return None
    return tuple(typed_path(name, root) for name in names)
