import json
import os
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from helpers import ROOT, row, snapshot, write_data

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.sources import load_samples
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.study.plan import split_data
from vlm_hidden_evo.train.inputs import RunData
from vlm_hidden_evo.train.recipes import load_recipe

PARADIGMS = ["in-ct", "lw-at", "lw-gc", "hybrid"]
SHORT = ["--set", "stage1.steps=1", "stage2.steps=2", "probe_limit=3", "probe_new_tokens=2"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The smoke study, run offline by the installed command."""
    out = tmp_path_factory.mktemp("study") / "a {folder} with spaces"
    command = [os.path.join(os.path.dirname(sys.executable), "vlm-evo"), "study", "smoke", "--out", out]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(out.parent / "no-models")}
    done = subprocess.run(command, env=offline, capture_output=True, text=True, cwd=out.parent)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{out / 'report.html'}\n" and "hybrid, stage 2" in done.stderr
    return out


def test_every_run_leaves_its_files(study):
    expected = {"model", "log.jsonl", "manifest.json", "validation.csv", "predictions.jsonl", "scores.csv", "figures"}
    for paradigm in PARADIGMS:
        names = {path.name for path in (study / paradigm / "seed-0").iterdir()}
        assert names >= expected | {f"{name}.csv" for name in COLUMNS}
    assert pd.read_csv(study / "findings.csv")["verdict"].tolist() == ["undecided"] * 42
    scores = pd.read_csv(study / "scores.csv")
    assert scores["variant"].tolist() == [name for name in PARADIGMS for _ in range(5)]
    assert (scores["low"] <= scores["score"]).all() and (scores["blind_score"] <= scores["blind_high"]).all()


def test_the_notebooks_ran_and_show_all_fifteen_figures(study):
    for kind, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        figures = {int(path.stem.split("-")[-1]): path for path in study.glob(f"figures/*-figure-*.{kind}")}
        assert sorted(figures) == list(range(1, 16)) and all(
            path.read_bytes()[:4] == start for path in figures.values()
        )
    notebooks = [nbformat.read(path, 4) for path in study.glob("notebooks/*.ipynb")]
    assert len(notebooks) == 23
    for notebook in notebooks:
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert any("image/png" in output.get("data", {}) for output in outputs)
        assert not any("Warning" in output.get("text", "") for output in outputs)


def test_the_report_is_self_contained(study):
    page = (study / "report.html").read_text(encoding="utf-8")
    sources = re.findall(r'(?:src|href)="(?!#)(.{0,22})', page)
    assert sources == ["data:image/png;base64,"] * len(list(study.glob("figures/*.png"))) and len(sources) == 26
    assert re.findall(r'href="#(.*?)"', page) == re.findall(r'<section id="(.*?)"', page) != []
    assert "<script" not in page


def test_a_finished_study_is_left_alone(study, capsys):
    before = snapshot(study)
    assert main(["study", "smoke", "--out", str(study)]) == 0
    assert main(["study", "smoke", "--out", str(study), "--seeds", "1"]) == 2
    assert main(["run", "cka", "--out", str(study), "-p", "task", "video"]) == 2
    assert main(["eval", str(study / "in-ct" / "seed-0"), "scenes", "--out", str(study)]) == 2
    assert "seeds was [0], is now [1]" in capsys.readouterr().err and snapshot(study) == before


def test_a_study_on_a_file_holds_images_out_and_goes_on_after_a_failure(tmp_path, capsys, monkeypatch):
    data, out = write_data(tmp_path, images=30), tmp_path / "out"
    module = tmp_path / "flaky.py"
    module.write_text(
        "import os\nfrom own_paradigm import Pooled\n"
        "class Flaky(Pooled):\n    def arrange(self):\n"
        "        assert not os.path.exists('broken'), 'node lost'\n        return super().arrange()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    command = ["study", "smoke", "--out", "out", "--data", str(data), "--paradigms", "lw-gc-4", "flaky:Flaky"]
    command += ["--seeds", "0", "1", *SHORT]

    (tmp_path / "broken").touch()
    assert main(command) == 1
    assert re.search(r"node lost.*train-flaky:Flaky-seed-0\.unfinished\.ipynb", capsys.readouterr().err)
    finished = snapshot(out / "lw-gc-4" / "seed-0" / "model")
    (tmp_path / "broken").unlink()
    assert main(command) == 0
    assert snapshot(out / "lw-gc-4" / "seed-0" / "model") == finished and not list(out.rglob("*.unfinished.*"))

    trained = RunData.load(load_recipe(out / "study.recipe.yaml")).stages
    parts = {path.stem: load_samples(path) for path in out.glob("split/*")}
    parts |= {f"stage{number}": found.samples for number, found in trained.items()}
    images = {name: {media for row in part for media in row.media} for name, part in parts.items()}
    assert images["stage1"] == images["stage2"] and images["test"] and images["validation"]
    assert len(images["stage2"]) + len(images["validation"]) + len(images["test"]) == 30
    assert len(Results(out).table("scores")) == 4


def test_bad_input_inside_a_notebook_is_status_2(tmp_path, capsys):
    assert main(["run", "cka", "--out", str(tmp_path), "-p", "task", "vidoe"]) == 2
    error, kept = capsys.readouterr().err, tmp_path / "cka.unfinished.ipynb"
    assert "Did you mean 'video'" in error and str(kept) in error and kept.exists()
    assert main(["run", "cka", "--out", str(tmp_path), "-p", "task", "video"]) == 0
    assert (tmp_path / "figures" / "cka-figure-3.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["charts/chartqa.json", "photos/llava_bench.jsonl", "clips/signs.json"])
def test_the_smoke_study_takes_real_files(shared_data, tmp_path, name):
    command = ["study", "smoke", "--out", str(tmp_path), "--data", str(shared_data / name), "--paradigms", "lw-at"]
    assert main([*command, *SHORT]) == 0
    assert Results(tmp_path).table("scores")["n"].item() > 0 and (tmp_path / "report.html").exists()


def test_a_row_too_long_to_ask_about_is_not_held_out_and_such_a_test_is_refused_early(tmp_path, capsys):
    rows = json.loads(write_data(tmp_path, images=30).read_text())
    for each in rows[2::2]:
        each["conversations"] += row("Long? " * 11_000, "Yes")["conversations"]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    recipe = load_recipe("smoke", data=data)
    assert [
        {len(sample.turns) for sample in part}
        for part in split_data(recipe, RunData.load(recipe, with_links=True)).values()
    ] == [{2}] * 2
    assert main(["study", "smoke", "--test-data", str(data), "--out", str(tmp_path / "out")]) == 2
    assert "position ids" in capsys.readouterr().err and not (tmp_path / "out").exists()
