"""The notebooks, the package that they export, and what ships."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from helpers import BIN, ROOT

from vlm_hidden_evo.cli import main

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
EXPERIMENTS = [path for path in NOTEBOOKS if path.parent.name == "experiments"]
LIBRARY = [path for path in NOTEBOOKS if path not in EXPERIMENTS]


def name_of(path):
    return str(path.relative_to(ROOT / "nbs"))


def modules(root):
    return {str(path.relative_to(root)): path.read_text("utf-8") for path in root.glob("vlm_hidden_evo/**/*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([BIN / "nbdev-export"], cwd=tmp_path, check=True)
    assert modules(ROOT) == modules(tmp_path), "run `make export`, and delete the modules of removed notebooks"


@pytest.mark.parametrize("path", LIBRARY, ids=name_of)
def test_a_library_notebook_runs_offline(path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [BIN / "nbdev-test", path, "--n-workers", "0"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Success" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPERIMENTS, ids=name_of)
def test_an_experiment_runs_with_its_defaults(path, tmp_path):
    smaller = ["-p", "shapes", "tiny", "-p", "rounds", "1"] if path.stem == "speed" else []
    assert main(["run", path.stem, "--out", str(tmp_path), *smaller]) == 0
    assert list(tmp_path.glob("figures/*.png"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_stored_outputs_are_fit_to_read(path):
    cells = nbformat.read(path, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert outputs and not any(output.output_type == "error" for output in outputs)
    texts = [output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs]
    assert not re.search(r"(?<![\w.])/(home|root|tmp|Users|work|var)/", " ".join(texts))
    tags = [tag for cell in cells for tag in cell.metadata.get("tags", [])]
    assert tags == ["parameters"] * (path in EXPERIMENTS)


def test_imports_point_one_way():
    order = [
        "errors",
        "jobs",
        "tables",
        "settings",
        "stopping",
        "data",
        "model",
        "evaluate",
        "train",
        "probes",
        "interventions",
        "report",
        "study",
        "speed",
        "cli",
    ]
    for name, source in modules(ROOT).items():
        own = Path(name).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(source)):
            if own in order and isinstance(node, ast.ImportFrom) and node.level == len(Path(name).parts) - 1:
                used = node.module.split(".")[0]
                assert order.index(used) <= order.index(own) and (own, used) != ("probes", "train"), name


def test_the_core_loads_no_notebook_plotting_or_video_package():
    code = "import sys, vlm_hidden_evo.train.run, vlm_hidden_evo.probes.run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {
        "matplotlib",
        "papermill",
        "nbformat",
        "IPython",
        "av",
        "datasets",
        "lmms_eval",
        "nbdev",
        "fastcore",
    } & set(loaded)


@pytest.mark.slow
def test_the_wheel_ships_recipes_experiments_and_tables(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    names = {name.removeprefix("vlm_hidden_evo/") for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()}
    shipped = ["recipes/quick.yaml", "paper_scores.csv", "results/quick/hybrid/seed-0/log.jsonl"]
    assert names >= {"py.typed", "model/vlm.py", *map(name_of, EXPERIMENTS), *(f"shipped/{name}" for name in shipped)}


def test_links_lead_somewhere():
    pages = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    for path in NOTEBOOKS:
        pages[path] = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    for path, text in pages.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.exists(), f"{path.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", pages.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert anchor in anchors | {""}, f"{path.name} links to {name}#{anchor}"
