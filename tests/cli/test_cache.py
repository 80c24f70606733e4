import json
import os
import shutil
import time
from pathlib import Path

import monai.transforms as mt
import pytest

import monai_fgbg as ours
from monai_fgbg.cli import main
from tests.helpers import KEYS, entries, write_cases

LOAD = mt.LoadImaged(KEYS, ensure_channel_first=True)


@pytest.fixture
def cache(tmp_path):
    """Three cases of one chain, and one of another."""
    cases = write_cases(tmp_path, 4)
    ours.PatchCacheDataset(cases[:3], [LOAD], tmp_path / "cache").prepare(progress=False)
    ours.PatchCacheDataset(cases[3:], [LOAD, mt.Flipd(KEYS)], tmp_path / "cache", compression="blosc2")[0]
    return tmp_path / "cache"


@pytest.fixture
def run(cache, capsys):
    def as_json(*flags, status=0):
        assert main(["cache", str(cache), "--json", *map(str, flags)]) == status
        return json.loads(capsys.readouterr().out)

    return as_json


def test_it_lists_by_chain(cache, run, capsys):
    chains = sorted(run()["chains"], key=lambda chain: chain["cases"])
    assert [(chain["cases"], chain["steps"]) for chain in chains] == [(1, ["LoadImaged", "Flipd"]), (3, ["LoadImaged"])]
    assert sum(chain["bytes"] for chain in chains) == sum(entry.stat().st_size for entry in entries(cache))
    assert main(["cache", str(cache)]) == 0
    assert "LoadImaged, Flipd" in capsys.readouterr().out


def test_only_verify_finds_damaged_voxels(cache, run):
    assert run("--verify")["verified"] == 4
    for entry in entries(cache):
        data = bytearray(entry.read_bytes())
        data[5000] ^= 4
        entry.write_bytes(data)
    assert run()["problems"] == []
    assert [problem["state"] for problem in run("--verify", status=1)["problems"]] == ["damaged"] * 4
    assert len(run("--verify", "--prune", "damaged", "--yes")["removed"]) == 4


def test_pruning_shows_first_and_touches_only_our_files(cache, run, tmp_path, capsys):
    (tmp_path / "image3.nii.gz").unlink()
    damaged, newer = cache / f"{'a' * 32}.fgbg", cache / f"{'b' * 32}.fgbg"
    damaged.write_bytes(b"FGBGPTCH")
    newer.write_bytes(b"FGBGPTCH" + (9).to_bytes(4, "little"))
    old, young = (cache / f"work/cc/{'c' * 32}.{digit * 32}.part" for digit in "01")
    old.parent.mkdir(exist_ok=True)
    for other in (cache / "notes.txt", cache / "mine.fgbg", old, young):
        other.write_text("x")
    (cache / f"{'d' * 32}.fgbg").symlink_to(cache / "notes.txt")
    os.utime(old, (0, 0))
    before = set(cache.rglob("*"))

    assert main(["cache", str(cache), "--prune"]) == 1
    assert "image3.nii.gz is gone" in capsys.readouterr().out
    shown = run("--prune", status=1)
    assert sorted(each["state"] for each in shown["prunable"]) == ["damaged", "leftover", "orphaned"]
    assert (shown["removed"], set(cache.rglob("*"))) == ([], before)
    run("--prune", "--yes")
    removed = {path for path in before - set(cache.rglob("*")) if not path.name.endswith(".intact.json")}
    assert removed == {Path(each["path"]) for each in shown["prunable"]}


def test_a_fetch_counts_as_use_and_a_listing_does_not(cache, run, tmp_path):
    long_ago = time.time() - 40 * 86400
    for entry in entries(cache):
        os.utime(entry, (long_ago, long_ago))
    run("--verify")
    case = {key: str(tmp_path / f"{key}0.nii.gz") for key in KEYS}
    dataset = ours.PatchCacheDataset([case], [LOAD], cache)
    dataset[0]
    assert len(run("--prune", "--unused-days", 30, "--yes")["removed"]) == 3
    assert dataset.prepare(progress=False) == 0


def test_entries_that_can_move_need_their_root_to_be_orphans(cache, run, tmp_path):
    (data := tmp_path / "data").mkdir()
    ours.PatchCacheDataset(write_cases(data, 1), [LOAD], cache, data_root=data)[0]
    moved = Path(shutil.move(data, tmp_path / "moved"))
    assert run()["problems"] == run("--data-root", moved)["problems"] == []
    (moved / "label0.nii.gz").unlink()
    assert [problem["state"] for problem in run("--data-root", moved)["problems"]] == ["orphaned"]


def test_format_1_is_listed(cache, run):
    shutil.copy(Path(__file__).parents[1] / "fixtures/format1/raw.fgbg", cache / f"{'a' * 32}.fgbg")
    report = run("--verify")
    assert (report["verified"], report["problems"], report["chains"][-1]["chain"]) == (4, [], "unknown")


@pytest.mark.parametrize("flags", [["absent"], [".", "--yes"], [".", "--prune", "--unused-days", "-1"]])
def test_bad_flags(flags, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["cache", *flags]) == 2
    assert (capsys.readouterr().err.count("\n"), list(tmp_path.iterdir())) == (1, [])
