"""The package as a user gets it: in a new environment, far from this folder, with no extra."""

import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from helpers import ROOT, snapshot

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    ignored = shutil.ignore_patterns(".*", "runs", "*.egg-info", "build", "dist", "_docs", "_proc", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path_factory.mktemp("build") / "source", ignore=ignored)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--wheel"], cwd=source, check=True, capture_output=True)
    [wheel], [sdist] = source.glob("dist/*.whl"), source.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The three installs share their dependencies, which take gigabytes."""
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("a new environment")], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_studies_probes_and_runs_notebooks(kind, sources, environment, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONPYCACHEPREFIX": str(environment / "compiled")}

    def run(program, *arguments, status=0):
        command = [environment / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    run("pip", "uninstall", "--yes", "vlm_hidden_evo")
    run("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", sources[kind])
    [package] = environment.glob("lib/*/site-packages/vlm_hidden_evo")
    assert not [name for name in ("nbdev", "fastcore", "jupyterlab", "notebook") if (package.parent / name).exists()]
    assert (package / "py.typed").exists()
    for shipped, source, pattern in [("experiments", "nbs/experiments", "*.ipynb"), ("shipped", "data", "**/*.*")]:
        files = [path.relative_to(ROOT / source) for path in (ROOT / source).glob(pattern) if path.suffix != ".pyc"]
        assert [name for name in files if not (package / shipped / name).exists()] == []

    before = snapshot(package)
    run("vlm-evo", *"study smoke --paradigms lw-at".split())
    run("vlm-evo", *"probe runs/smoke/lw-at/seed-0 scenes --task video --limit 2 --out probed".split())
    run("vlm-evo", *"run fourier --out drawn -p results probed".split())
    assert (tmp_path / "runs/smoke/report.html").exists() and (tmp_path / "drawn/figures/fourier-figure-4.png").exists()
    if kind == "wheel":
        assert "pip install" in run("vlm-evo", *"eval tiny-llama --suite language --out no".split(), status=2)
        run("papermill", package / "experiments" / "gates.ipynb", "gates.ipynb")
        assert "image/png" in nbformat.writes(nbformat.read(tmp_path / "gates.ipynb", 4))
    assert snapshot(package) == before
