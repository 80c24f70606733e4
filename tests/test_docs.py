"""The Python examples of the README and the manual run as written."""

import ast
import doctest
import inspect
import re
from pathlib import Path
from unittest import mock

import monai.transforms as mt
import nibabel
import numpy as np
import pytest

import monai_fgbg
from benchmarks import chart
from benchmarks.measure import Row
from benchmarks.recipe_steps import RECIPES
from monai_fgbg.cli import main
from monai_fgbg.cli.phantom import ct_phantom
from monai_fgbg.ops.registry import EXAMPLES, REGISTRY
from tests.helpers import KEYS

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if EXAMPLE.search(page.read_text())]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # its examples get only what its first command writes
        first_command = re.search(r"^```sh\n(.*?)\n```", page.read_text(), re.MULTILINE | re.DOTALL)[1]
        assert main(first_command.partition("/monai-fgbg ")[2].split()) == 0
    else:
        for key, volume in zip(KEYS, ct_phantom((80, 72, 48))):
            nibabel.save(nibabel.Nifti1Image(volume.numpy()[0], volume.affine.numpy()), f"{key}.nii.gz")
    names = {}
    with mock.patch.dict(REGISTRY), mock.patch.dict(EXAMPLES):  # a page may add a step
        for example in EXAMPLE.findall(page.read_text()):
            exec(compile(example, str(page), "exec"), names)
    if page.name == "README.md":  # the manual's examples hold their own assertions
        assert [patch["image"].shape for patch in names["patches"]] == [(1, 32, 32, 32)] * 4
        assert names["dice"][0, 0] > 0.9 and len([*tmp_path.glob("predictions/*/*.nii.gz")]) == 1
    if page.name == "architecture.md":
        assert f"```text\n{capsys.readouterr().out}```" in page.read_text()


@pytest.mark.slow
def test_each_class_and_each_imported_function_has_a_docstring():
    trees = {path: ast.parse(path.read_text()) for path in ROOT.glob("monai_fgbg/**/*.py")}
    imports = [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported = {((node.module or "").rpartition(".")[2], name.name) for node in imports for name in node.names}
    bare = [
        f"{path.name}: {getattr(node, 'name', 'the module')}"
        for path, tree in trees.items()
        for node in (tree, *tree.body)
        if isinstance(node, (ast.Module, ast.ClassDef))
        or (isinstance(node, ast.FunctionDef) and (path.stem, node.name) in imported)
        if not ast.get_docstring(node)
    ]
    assert not bare


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"auto(?:class|function):: (\w+)(?![\w.])", (ROOT / "docs/api.md").read_text()))
    assert listed == {name for name in monai_fgbg.__all__ if not name.endswith(("D", "Dict"))}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in monai_fgbg.__all__
        if inspect.isclass(getattr(monai_fgbg, name)) and not name.endswith(("D", "Dict"))
    ],
)
def test_each_class_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, **vars(monai_fgbg)}
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, 0)
    )
    assert attempted and not failed


def test_the_table_of_steps_names_each_that_is_read_and_no_other():
    page = (ROOT / "docs/accelerate.md").read_text()
    rows = [
        line.split("|")[1]
        for line in page.split("## What becomes of each step")[1].split("\n## ")[0].splitlines()
        if line[:1] == "|"
    ]
    listed = {name for row in rows for name in re.findall(r"`([A-Z]\w+)`", row)}
    replaced = {name for name in monai_fgbg.__all__ if name.endswith("d") and hasattr(mt, name)}
    has_keys = {kind.__name__ for kind in REGISTRY if issubclass(kind, (mt.MapTransform, mt.Compose))}
    assert listed == has_keys | replaced


def test_the_chart_is_drawn_from_rows_of_the_benchmark():
    rows = [
        Row("a", "`DataLoader`", 30, 10),
        Row("a, both options", "`DataLoader`", 30, 5),
        Row("a", "a plain copy", 1, 10),
    ]
    assert chart.ratios_in("\n".join(map(str, rows))) == {"a": 3}
    fronts, recipes, ends, labels = chart.stages_in((ROOT / "docs/performance.md").read_text()).values()
    assert len(fronts) == 3 and set(recipes) == set(RECIPES) and "invert and argmax, 14 classes" in ends
    assert {"largest component", "saving", "Dice from maps"} <= labels.keys()
