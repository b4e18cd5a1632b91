"""A model, a checkpoint and a result folder of format 1, written by commit 380e22d. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, log_of, logits_of, mixed_samples

from vlm_hidden_evo import VLM
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.probes.close_ups import load_close_ups
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.report.fairness import require_fair
from vlm_hidden_evo.report.findings import findings
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.study.saved_models import score_model
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train

STORED = ROOT / "tests" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_the_model_gives_the_logits_that_it_gave():
    logits = logits_of(VLM.from_pretrained(STORED / "run"), *mixed_samples())
    assert_close(logits[::40, 0], torch.tensor(EXPECTED["logits"]))


def test_the_checkpoint_goes_on_as_the_whole_run_did(tmp_path):
    out = shutil.copytree(STORED / "stopped", tmp_path / "run")
    changes = {"stage1": {"data": str(STORED / "data" / "data.json")}, "stage2": {"steps": 0}}
    before, recipe = log_of(out), load_recipe("smoke", ["validation_data=null"], **changes)
    train(recipe, "lw-gc-4", out, init=STORED / "run", progress=False)
    assert log_of(out)[:2].equals(before) and log_of(out)["loss"].tolist() == pytest.approx(
        EXPECTED["losses"], abs=1e-4
    )


def test_the_results_open_whole_and_count_as_finished(tmp_path):
    results = Results(run := shutil.copytree(STORED / "run", tmp_path / "run"))
    for name, columns in COLUMNS.items():
        assert set(results.table(name)) >= set(columns)
    assert len(results.costs()) == len(load_close_ups(run)) == 1 and len(findings(results)) == 42
    written = (run / "scores.csv").stat().st_mtime_ns
    assert score_model(run, STORED / "data" / "data.json", run, max_new_tokens=3)["n"].item() == 9
    assert (run / "scores.csv").stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "Upgrade"),
        ("config.json", lambda data: data.replace(b"lw-gc-4", b"this:Theirs"), "If you trust it"),
        ("config.json", lambda data: data[:100], "damaged"),
        ("model.safetensors", lambda data: data[:-100], "damaged"),
    ],
)
def test_a_newer_a_foreign_or_a_damaged_model_is_refused(name, change, message, tmp_path):
    path = shutil.copytree(STORED / "run" / "model", tmp_path / "model") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        VLM.from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda text: text.replace("{", '{"format_version": 2,', 1), "Upgrade"),
        ("eval.job.json", lambda text: text.replace("{", '{"format_version": 2,', 1), "Upgrade"),
        ("manifest.json", lambda text: text[:100], "damaged"),
        ("manifest.json", lambda text: "[]", "damaged"),
        ("eval.job.json", lambda text: text[:100], "damaged"),
        ("log.jsonl", lambda text: text[:-20], "damaged"),
        ("scores.csv", lambda text: "", "Cannot read the table"),
        ("scores.csv", lambda text: text.replace(",", ";"), "no column `task`"),
        ("cka.csv", lambda text: text + "all,text,text,0,0,high\n", "no column `cka` of numbers"),
    ],
)
def test_newer_or_damaged_results_are_refused_by_name(name, change, message, tmp_path):
    path = shutil.copytree(STORED / "run", tmp_path / "run") / name
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=message) as caught:
        require_fair(results := Results(path.parent))
        for table in ("scores", "log", "cka"):
            results.table(table)
    assert name in str(caught.value)


def test_nothing_stored_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    run = shutil.copytree(STORED / "run", tmp_path / "run")
    names = np.load(run / "close_ups.npz").files
    np.savez(run / "close_ups.npz", **dict.fromkeys(names, np.array([Trap()])))
    torch.save(Trap(), run / "model" / "model.safetensors")
    for load in (load_close_ups, VLM.from_pretrained):
        with pytest.raises(InputError, match="damaged"):
            load(run)
    assert not (tmp_path / "sprung").exists()
