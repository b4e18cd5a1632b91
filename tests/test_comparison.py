"""The fairness check, paired differences, and the paper's tables."""

import csv
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import snapshot, write_data
from markdown_it import MarkdownIt

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.evaluate.benchmarks import benchmarks, paper_scores
from vlm_hidden_evo.evaluate.intervals import paired_interval
from vlm_hidden_evo.report.differences import paired_differences
from vlm_hidden_evo.report.fairness import require_fair, unfair
from vlm_hidden_evo.report.paper_tables import paper_tables
from vlm_hidden_evo.report.results import QUICK_STUDY, Results
from vlm_hidden_evo.report.table_formats import as_markdown
from vlm_hidden_evo.tables import read_table, write_table
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train


def write_scores(table, folder):
    write_table(pd.DataFrame(table).assign(low=None, high=None), folder / "scores.csv")


@pytest.fixture
def trained(tmp_path):
    data = write_data(tmp_path)

    def run(folder, paradigm, *changes, **options):
        train(load_recipe("smoke", changes, data=data, steps=2), paradigm, tmp_path / folder, progress=False, **options)
        return tmp_path / folder

    return run


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("stage2.llm_lr=1e-3", ["stage2.llm_lr"]),
        ("stage2.encoder_lr=1e-3", ["stage2.encoder_lr"]),
        ("stage1.warmup=0.5", ["stage1.warmup"]),
        ("stage2.steps=3", ["stage2.steps", "stage2.samples", "stage2.data_order"]),
        ("llm=tiny-qwen2", ["llm"]),
        ("precision=bf16", ["precision"]),
        ("micro_batch_tokens=50", []),
    ],
)
def test_each_undeclared_difference_is_named(trained, change, named):
    results = Results([trained("a", "in-ct"), trained("b", "lw-at", change), trained("c", "in-ct", seed=1)])
    assert [line.split()[0] for line in unfair(results)] == named
    assert "3 trained runs agree" in require_fair(results, named[:1])


def test_one_changed_row_is_named_and_stops_the_comparison(trained, tmp_path, capsys):
    first, rows = trained("a", "in-ct"), json.loads((tmp_path / "data.json").read_text())
    rows[7]["conversations"][1]["value"] = "changed"
    (tmp_path / "data.json").write_text(json.dumps(rows))
    assert main(["compare", str(first), str(trained("b", "lw-at")), "--out", str(tmp_path / "out")]) == 2
    assert re.search(
        r"stage2\.data is \w+ in in-ct/seed-0, but \w+ in lw-at/seed-0; the first to differ is row 7,",
        capsys.readouterr().err,
    )
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="In stage2 the first to differ is row 7"):
        trained("a", "in-ct")


def test_a_variant_may_differ_only_as_it_declares(trained, tmp_path):
    trained("study/in-ct/seed-0", "in-ct")
    trained("study/in-ct+slow/seed-0", "in-ct", "stage2.llm_lr=1e-4")
    (tmp_path / "study" / "study.recipe.yaml").write_text("variants: {slow: {stage2: {llm_lr: 1.0e-4}}}")
    assert "except as declared: stage2.llm_lr" in require_fair(Results(tmp_path / "study"))
    trained("study/lw-at+slow/seed-0", "lw-at", "stage2.llm_lr=2e-4", "stage1.clip_norm=2")
    assert sorted(line.split()[0] for line in unfair(Results(tmp_path / "study"))) == [
        "stage1.clip_norm",
        "stage2.llm_lr",
    ]


def test_paired_intervals_cover_the_truth_and_pair_by_seed():
    rng = np.random.default_rng(0)
    covered = [low <= 0.02 <= high for _, low, high in map(paired_interval, rng.normal(0.02, 0.05, (4000, 3)))]
    assert 0.935 < np.mean(covered) < 0.965 and np.isnan(paired_interval([0.1, 0.2])[1])
    runs = [("in-ct", seed, seed / 10 + 0.05) for seed in (2, 0, 1, 7)] + [
        ("lw-at", seed, seed / 10) for seed in range(3)
    ]
    [row, _] = paired_differences(pd.DataFrame(runs, columns=["variant", "seed", "score"]).assign(task="all")).to_dict(
        "records"
    )
    assert (row["difference"], row["low"], row["seeds"]) == (pytest.approx(0.05), pytest.approx(0.05), 3)


def test_the_papers_own_scores_as_results_give_its_tables(tmp_path):
    known, published = benchmarks().set_index("benchmark"), paper_scores().query("llm == '0.5B'")
    suffixes = {"next-700k": "", "next-500k-no-ocr": "+500k", "ov-1.6m": "+ov"}
    for (paradigm, mixture), scores in published.groupby(["paradigm", "mixture"], dropna=False):
        folder = (
            tmp_path / "base-llm" if paradigm == "base-llm" else tmp_path / (paradigm + suffixes[mixture]) / "seed-0"
        )
        if paradigm != "base-llm":
            shutil.copytree(QUICK_STUDY / "in-ct" / "seed-0", folder)
        (folder / "benchmarks").mkdir(parents=True)
        table = pd.DataFrame(
            {"task": scores["benchmark"], "metric": "m", "lmms_task": "t", "paradigm": paradigm, "status": "complete"}
        )
        write_scores(
            table.assign(score=scores["score"] / scores["benchmark"].map(known["points"])), folder / "benchmarks"
        )
    (tmp_path / "study.recipe.yaml").write_text("variants: {500k: {stage2: {exclude_sources: [ocr]}}}")
    for table in paper_tables(Results(tmp_path), published=True):
        if table.number != 7:
            ours, theirs = (table.cells[(table.cells["source"] == "ours") == side] for side in (True, False))
            ours, theirs = (
                ours[ours["benchmark"].isin(theirs["benchmark"])],
                theirs[theirs["setting"].str.startswith("0.5B")],
            )
            keys = ["model", "benchmark", "score", "change", "mark"]
            assert len(ours) and sorted(map(str, ours[keys].round(2).to_numpy())) == sorted(
                map(str, theirs[keys].round(2).to_numpy())
            ), table.number
            assert as_markdown(table).count("published numbers") == 1
    first = paper_tables(Results(tmp_path))[0].cells.query("benchmark == 'MME-P' and setting == 'base'")
    assert first[["model", "mark"]].to_numpy().tolist()[:3] == [["IN-CT", "best"], ["LW-AT", "second"], ["LW-GC", ""]]


def test_a_partial_or_failed_score_is_never_ranked_or_shown_as_zero(tmp_path):
    study = shutil.copytree(QUICK_STUDY, tmp_path / "study")
    for name, status, score in (("in-ct", "partial", 0.9), ("lw-at", "failed", None), ("lw-gc", "complete", 0.2)):
        (study / name / "seed-0" / "benchmarks").mkdir()
        table = pd.DataFrame([{"task": "GQA", "metric": "m", "score": score, "status": status, "lmms_task": "gqa"}])
        write_scores(table, study / name / "seed-0" / "benchmarks")
    rows = as_markdown(paper_tables(Results(study))[0]).splitlines()[-3:]
    assert [row.split("|")[-2].strip() for row in rows] == ["90.0†", "failed", "20.0"]


def test_hostile_names_stay_text_in_every_file(trained, tmp_path):
    name = r'=HYPERLINK("x") <script>alert(1)</script> $\frac{1}$ \input{x} 5% a|b *c* [d](e)'
    rows = [each | {"task": name} for each in json.loads((tmp_path / "data.json").read_text())]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    runs = [str(trained(folder, paradigm)) for folder, paradigm in (("a", "in-ct"), ("b", "lw-at"))]
    for run in runs:
        assert main(["eval", run, str(tmp_path / "test.json"), "--out", run, "--max-new-tokens", "2"]) == 0
    command = ["compare", *runs, "--out", str(out := tmp_path / "out")]
    assert main(command) == 0
    before = snapshot(out)
    assert main(command) == 0 and snapshot(out) == before and len(list(out.glob("tables/*"))) == 27
    for path in tmp_path.rglob("*.csv"):
        assert not [cell for line in csv.reader(path.read_text().splitlines()) for cell in line if cell.startswith("=")]
    assert name in read_table(out / "tables" / "table-1.csv")["benchmark"].tolist()
    assert (
        name in read_table(out / "differences.csv")["task"].tolist()
        and "<script" not in (out / "report.html").read_text()
    )
    header = next(
        token
        for token in MarkdownIt().enable("table").parse((out / "tables" / "table-1.md").read_text())
        if "HYPER" in token.content
    )
    assert [(child.type, child.content) for child in header.children] == [("text", name)]
    assert not re.search(r"\\input|\\frac|(?<!\\)%|<", (out / "tables" / "table-1.tex").read_text())


def test_a_head_start_another_test_or_another_models_scores_are_caught(trained, tmp_path):
    first, second = (
        trained("a", "in-ct", "stage2.llm_lr=0", "stage1.steps=0"),
        trained("b", "lw-at", "stage2.llm_lr=0", "stage1.steps=0"),
    )
    again = trained("c", "in-ct", "stage2.llm_lr=0", "stage1.steps=0", init=first)
    assert [line.split()[0] for line in unfair(Results([again, second]))] == ["init"]
    for run, length in ((first, "1"), (second, "2")):
        assert main(["eval", str(run), "scenes", "--limit", "1", "--out", str(run), "--max-new-tokens", length]) == 0
    assert [line.split()[0] for line in unfair(Results([first, second]))] == ["test.max_new_tokens"]
    assert main(["eval", str(first), "scenes", "--limit", "1", "--out", str(again), "--max-new-tokens", "2"]) == 0
    with pytest.raises(InputError, match="of another model"):
        require_fair(Results([again, second]), ["init"])


def test_separate_runs_are_seeds_of_one_variant_only_if_their_settings_agree(trained):
    runs = [
        trained("slow", "in-ct"),
        trained("slow-1", "in-ct", seed=1),
        trained("fast", "in-ct", "stage2.llm_lr=1e-2", seed=2),
    ]
    assert [run[:2] for run in Results(runs).runs()] == [("in-ct+fast", 2), ("in-ct+slow", 0), ("in-ct+slow", 1)]
    longer = trained("long", "lw-at", "stage2.steps=3")
    assert next(unfair(Results([runs[0], longer]), ["stage2.data"])).startswith("stage2.steps")


def test_an_own_task_is_never_averaged_with_its_namesake(tmp_path):
    (run := tmp_path / "in-ct" / "seed-0" / "benchmarks").mkdir(parents=True)
    write_scores([{"task": "ChartQA", "metric": "exact", "score": 0.9}], run.parent)
    write_scores([{"task": "ChartQA", "metric": "m", "score": 0.1, "lmms_task": "chartqa"}], run)
    cells = paper_tables(Results(tmp_path))[0].cells
    assert dict(zip(cells["benchmark"], cells["score"], strict=True)) == {"ChartQA (own test)": 90, "ChartQA": 10}
