"""The notebooks, the package that they export, and what ships."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import BIN, ROOT

from vlm_hidden_evo.model.catalogue import NAMED

SCRATCH = {".ipynb_checkpoints", "runs"}  # what JupyterLab leaves beside a notebook
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if not SCRATCH & set(path.relative_to(ROOT).parts))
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


def papermill(name, folder, *options):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "VLM_EVO_TEST_DATA": ""}
    command = [BIN / "papermill", ROOT / "nbs" / "experiments" / f"{name}.ipynb", "executed.ipynb", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPERIMENTS, ids=name_of)
def test_an_experiment_runs_under_bare_papermill_with_its_defaults(path, tmp_path):
    (tmp_path / "mine.yaml").write_text("out: my results")
    smaller = ["-p", "shapes", "tiny", "-p", "rounds", "1"] if path.stem == "speed" else []
    done = papermill(path.stem, tmp_path, "-f", "mine.yaml", *smaller)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("my results/figures/*.png"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["executed.ipynb", "mine.yaml", "my results"]


@pytest.mark.slow
def test_bare_papermills_values_mean_what_they_look_like(tmp_path):
    done = papermill("probe", tmp_path, *"-p pdf false -p untrained no -p limit 1 -p task video -r out 2024".split())
    assert done.returncode == 0, done.stderr
    assert "untrained" not in (tmp_path / "2024" / "cka.csv").read_text() and not list(tmp_path.rglob("*.pdf"))
    done = papermill("attention", tmp_path, "-p", "task", "video")
    assert done.returncode == 1 and "Did you mean 'tasks'" in done.stderr


@pytest.mark.parametrize("path", EXPERIMENTS, ids=name_of)
def test_an_experiment_checks_its_parameters_first(path):
    first, second, *_ = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert first.metadata.tags == ["parameters"] and second.source.endswith("check_parameters()")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_stored_outputs_are_fit_to_read(path):
    cells = nbformat.read(path, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert outputs and not any(output.output_type == "error" for output in outputs)
    texts = [output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs]
    assert not re.search(r"(?<![\w.])/(home|root|tmp|Users|work|var)/", " ".join(texts))
    tags = [tag for cell in cells for tag in cell.metadata.get("tags", [])]
    assert tags == ["parameters"] * (path in EXPERIMENTS)
    assert re.fullmatch(r"# .*\n\n> .*", cells[0].source), "the site shows nothing else of the first cell"


def test_imports_point_one_way():
    order = "errors disk jobs tables settings stopping extras".split()
    order += "data model evaluate train probes interventions report study speed cli".split()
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


def test_checking_data_without_a_recipe_loads_no_model_code():
    code = "import sys; from vlm_hidden_evo.cli import main; main(['check', 'scenes']); print(*sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "rows are usable" in said and "transformers" not in said.split()


def test_no_code_outside_a_paradigm_asks_which_one_it_has():
    names = {*NAMED, *(kind.__name__ for kind in NAMED.values())}
    own = ("model/paradigms.py", "model/controls.py")
    for name, source in modules(ROOT).items():
        if Path(name).parts[1] in ("data", "model", "evaluate", "train", "probes", "interventions"):
            for node in [] if name.endswith(own) else ast.walk(ast.parse(source)):
                if isinstance(node, ast.Compare | ast.Match | ast.Dict | ast.ImportFrom):
                    assert not names & set(re.findall(r"[\w-]+", ast.unparse(node))), (name, ast.unparse(node))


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
