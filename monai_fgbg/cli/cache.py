"""List what a patch cache holds, verify it, and prune it."""

from __future__ import annotations

import argparse
import json
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._core.checks import number
from .._core.optional import progress_bar
from .._core.tables import aligned
from ..cache.inventory import Listed, entry_paths, inspect_entry, leftovers, remove
from ..cache.store import Store

PRUNABLE = ("damaged", "orphaned", "stale", "leftover")
_FAULTS = (*PRUNABLE[:3], "unreadable", "newer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, help="the cache_dir of a PatchCacheDataset")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--verify", action="store_true", help="read all voxels and compare them with their checksums")
    add("--data-root", type=Path, help="where the data of entries that were made with data_root now lies")
    add("--prune", nargs="*", choices=PRUNABLE, help="show the files of these kinds (default: all) that --yes removes")
    add("--unused-days", type=float, help="with --prune, also the entries that were not used for so many days")
    add("--yes", action="store_true", help="with --prune, remove them")


def run(arguments: argparse.Namespace) -> int:
    for folder in filter(None, (arguments.folder, arguments.data_root)):
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder.")
    if arguments.prune is None and (arguments.yes or arguments.unused_days is not None):
        raise ValueError("--yes and --unused-days need --prune.")
    days = math.inf if arguments.unused_days is None else number(arguments.unused_days, "--unused-days")

    store = Store(arguments.folder)
    paths = entry_paths(store)
    shown = progress_bar(paths, len(paths), "Verifying", "cli") if arguments.verify else paths
    entries = [each for path in shown if (each := inspect_entry(store, path, arguments.verify, arguments.data_root))]
    files = entries + leftovers(store)
    doomed = [] if arguments.prune is None else _to_prune(files, arguments.prune or PRUNABLE, days)
    report: dict[str, Any] = {
        "chains": _chains(entries),
        "problems": [_file(each) for each in files if each.state != "ok"],
        "verified": sum(each.verified for each in entries),
        "prunable": [_file(each) for each in doomed],
    }
    if not arguments.json:
        _print(report, arguments)
    removed = [each.path for each in doomed if arguments.yes and remove(store, each)]
    if arguments.json:
        print(json.dumps(report | {"removed": removed}, indent=2))
    elif doomed:
        print(f"Removed {len(removed)} files." if arguments.yes else "Nothing was removed. Add --yes to remove them.")
    return int(bool({each.path for each in entries if each.state in ("damaged", "unreadable")} - set(removed)))


def _to_prune(files: Sequence[Listed], kinds: Collection[str], days: float) -> list[Listed]:
    """Entries of a newer release, and those that we cannot read, are always left alone."""
    oldest = time.time() - days * 86400
    unused = [each for each in files if each.state in ("ok", *PRUNABLE) and each.last_use < oldest]
    return [each for each in files if each.state in kinds] + [
        replace(each, state="unused", detail=f"last used {_date(each.last_use)}")
        for each in unused
        if each.state not in kinds
    ]


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="minutes")


def _file(listed: Listed) -> dict[str, Any]:
    return {"path": listed.path, "state": listed.state, "detail": listed.detail, "bytes": listed.bytes}


def _chains(entries: Sequence[Listed]) -> list[dict[str, Any]]:
    groups: dict[str, list[Listed]] = {}
    for each in entries:
        groups.setdefault(each.chain, []).append(each)
    return [
        {
            "chain": chain,
            "steps": list(own[0].steps),
            "cases": len(own),
            "bytes": sum(each.bytes for each in own),
            "last_use": _date(max(each.last_use for each in own)),
            **{state: sum(each.state == state for each in own) for state in _FAULTS},
        }
        for chain, own in sorted(groups.items())
    ]


def _print(report: dict[str, Any], arguments: argparse.Namespace) -> None:
    rows: list[Sequence[str]] = [("chain", "cases", "size", "last use", *PRUNABLE[:3], "steps")]
    for chain in report["chains"]:
        figures = (f"{chain['cases']:,}", f"{chain['bytes'] / 1e6:,.1f} MB", chain["last_use"])
        rows.append(
            (chain["chain"][:8], *figures, *(str(chain[state]) for state in PRUNABLE[:3]), ", ".join(chain["steps"]))
        )
    print("\n".join(aligned(rows)) if report["chains"] else f"{arguments.folder} holds no entries.")
    if arguments.verify:
        total = sum(chain["cases"] for chain in report["chains"])
        print(f"\n{report['verified']} of {total} entries match their checksums. The others are listed, or have none.")
    kept = [each for each in report["problems"] if each not in report["prunable"]]
    size = sum(each["bytes"] for each in report["prunable"]) / 1e6
    for title, files in (("Problems:", kept), (f"To remove, {size:,.1f} MB in all:", report["prunable"])):
        if files:
            print(
                f"\n{title}",
                *(f"  {each['state']}: {each['path']}: {each['detail']}" for each in files),
                sep="\n",
                flush=True,
            )
    if arguments.prune is not None and not report["prunable"]:
        print("\nThere is nothing to remove.")
