"""A study with experiments, variants of one seed and no room for weights."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import snapshot

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.study.tasks import LAST_TABLES, drop_weights, plan, remaining
from vlm_hidden_evo.train.recipes import load_recipe


def finish(task, out):
    """Leave what the task's notebook would."""
    (task.folder / "model" if task.notebook == "train" else task.folder).mkdir(parents=True, exist_ok=True)
    (task.folder / LAST_TABLES.get(task.notebook, f"{task.notebook}.csv")).touch()
    record = {"finished": True, "request": {}, "outputs": ["model"] * (task.notebook == "train")}
    (task.folder / f"{task.notebook.replace('score', 'eval')}.job.json").write_text(json.dumps(record))
    task.executed(out).parent.mkdir(exist_ok=True)
    task.executed(out).touch()


def test_the_full_plan_drops_each_model_after_its_last_use_and_never_repeats_a_run(tmp_path):
    recipe = load_recipe("full-controls", llm="tiny-llama", vision="tiny-siglip", seeds=[0, 1])
    tasks, most = plan(recipe, dict.fromkeys(["", *recipe.variants], "stage1"), tmp_path, "cpu", 1), 0
    for index, task in enumerate(tasks):
        assert remaining(tasks, tmp_path)[0] == task and set(task.after) <= {each.name for each in tasks[:index]}
        needs = [task.parameters.get("stage1")] if task.notebook == "train" else [task.folder]
        assert all(Path(folder, "model").exists() for folder in filter(None, needs))
        finish(task, tmp_path)
        drop_weights(tasks, tmp_path)
        most = max(most, len(list(tmp_path.glob("*/*/model"))))
    assert not remaining(tasks, tmp_path) and not list(tmp_path.glob("*/*/model")) and most <= 4
    done = pd.DataFrame({"notebook": task.notebook, "variant": task.folder.parent.name} for task in tasks)
    applied = done.groupby("notebook")["variant"].agg(set)
    assert applied[["freeze", "mass", "shut"]].tolist() == [{"in-ct", "hybrid"}, {"in-ct", "lw-at"}, {"lw-gc"}]
    assert (done["notebook"] == "evolution").sum() == 4


@pytest.mark.slow
def test_a_study_goes_on_from_its_tables_and_keeps_them_safe(tmp_path, capsys):
    command = ["study", "smoke", "--paradigms", "in-ct", "lw-at", "--out", str(out := tmp_path / "study"), "--set"]
    command += ["stage1.steps=1", "stage2.steps=4", "test_limit=2", "probe_limit=2", "probe_new_tokens=2"]
    command += ["keep_weights=false"]
    assert main([*command, "experiments=[mass, evolution, language]"]) == 0
    assert not [*out.glob("*/*/model"), *out.glob("*/*/snapshots")]
    assert Results(out).table("evolution")["steps"].unique().tolist() == [0, 1, 2, 5]
    assert pd.read_csv(out / "findings.csv").set_index("claim").at["4-quality", "seeds"] == 1

    before = snapshot(out)
    assert main([*command, "experiments=[mass, cut]"]) == 2
    assert "has no model, which `cut` needs" in capsys.readouterr().err and snapshot(out) == before

    kept, table = snapshot(out / "in-ct"), (out / "findings.csv").read_text()
    for name in ("notebooks", "figures", "lw-at"):
        shutil.rmtree(out / name)
    assert main([*command, "experiments=[mass, evolution, language]"]) == 0
    assert snapshot(out / "in-ct") == kept and (out / "findings.csv").read_text() == table
