import json

import pandas as pd
import pytest
from helpers import log_of, outcome, write_data
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vlm_hidden_evo import VLM
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.train import loop
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train


@pytest.mark.parametrize(
    ("changes", "trained"),
    [
        (["stage2.steps=0"], {"paradigm"}),
        ([], {"paradigm", "decoder"}),
        (["stage2.encoder_lr=1e-3"], {"paradigm", "decoder", "encoder"}),
    ],
)
def test_stages_train_only_what_they_should(tmp_path, changes, trained):
    after = VLM.from_pretrained(train(load_recipe("smoke", changes, steps=2), "hybrid", tmp_path)).state_dict()
    before = VLM.from_backbones("tiny-llama", "tiny-siglip", "hybrid").state_dict()
    assert {name.split(".")[0] for name in before if not before[name].equal(after[name])} == trained


def test_paradigms_share_backbones_and_data_order_and_a_seed_repeats(tmp_path):
    runs = {"a": ("in-ct", 0), "again": ("in-ct", 0), "b": ("lw-gc", 0), "other": ("in-ct", 1)}
    for name, (paradigm, seed) in runs.items():
        train(load_recipe("smoke", steps=3), paradigm, tmp_path / name, seed=seed, device="cpu")
    a, _, b, other = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in runs)
    assert a["stage2"]["data_order"] == b["stage2"]["data_order"] != other["stage2"]["data_order"]
    assert a["starting_weights"]["llm"] == b["starting_weights"]["llm"] == other["starting_weights"]["llm"]
    assert a["starting_weights"]["connector"] != other["starting_weights"]["connector"]
    assert log_of(tmp_path / "a")["loss"].equals(log_of(tmp_path / "again")["loss"])
    validation = pd.read_csv(tmp_path / "a" / "validation.csv")
    assert validation[["stage", "step"]].drop_duplicates().to_numpy().tolist() == [[1, 3], [2, 2], [2, 3]]


def test_one_epoch_sees_every_row_once_and_steps_may_run_past_it(tmp_path):
    data = write_data(tmp_path)
    train(load_recipe("smoke", ["stage1.steps=null", "stage2.steps=5"], data=data), "lw-at", tmp_path / "run")
    log = log_of(tmp_path / "run")
    assert log[["stage", "step", "samples"]].to_numpy().tolist() == [
        *([1, step, size] for step, size in enumerate([8, 7], start=1)),
        *([2, step, size] for step, size in enumerate([8, 7, 8, 7, 8], start=1)),
    ]


def test_an_interrupted_run_starts_again_with_a_clean_log(tmp_path, monkeypatch):
    recipe = load_recipe("smoke", steps=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "evaluate", lambda *_, **__: 1 / 0)
        train(recipe, "in-ct", tmp_path)
    assert len(log_of(tmp_path)) == 2 and not (tmp_path / "model").exists()
    train(recipe, "in-ct", tmp_path)
    assert len(log_of(tmp_path)) == 4


def test_recipes_extend_and_paths_start_from_their_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "base.yaml").write_text("extends: smoke\nstage2: {data: rows.json, llm_lr: 1e-5}\n")
    (tmp_path / "mine.yaml").write_text("extends: sub/base.yaml\r\nseeds: 3\r\n", encoding="utf-8-sig")
    recipe = load_recipe(tmp_path / "mine.yaml", ["paradigms=[in-ct, hybrid]"])
    assert (recipe.stage2.data, recipe.stage2.llm_lr) == (str(tmp_path / "sub" / "rows.json"), 1e-5)
    assert (recipe.seeds, recipe.paradigms, recipe.stage2.batch_size) == ([3], ["in-ct", "hybrid"], 8)
    assert recipe.test_data is None and recipe.validation_data is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("extends: smoke\nseeds: [1]\nseeds: [2]", "appears twice"),
        ("extends: smoke\nstage2: {llm_lr: -1}", "stage2.llm_lr.*not -1"),
        ("extends: smoke\nstage2: {batch_size: 2.5}", "stage2.batch_size"),
        ("extends: smoke\nstage2: {steps: yes}", "stage2.steps"),
        ("extends: smoke\nstage_2: {steps: 1}", "Did you mean 'stage2'"),
        ("extends: smoke\nstage2: 5", "stage2"),
        ("llm: tiny-llama", "'vision'.*required"),
        ("- a list", "must be a mapping"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_recipes_name_their_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.yaml")


def test_activation_checkpointing_changes_nothing(tmp_path):
    changes = ["stage2.encoder_lr=1e-3", "pipeline=onevision", "validations=0"]
    for name in ("false", "true"):
        train(load_recipe("smoke", [*changes, f"activation_checkpointing={name}"], steps=2), "hybrid", tmp_path / name)
    assert log_of(tmp_path / "true")["loss"].equals(log_of(tmp_path / "false")["loss"])
    flops = [
        json.loads((tmp_path / name / "manifest.json").read_text())["stage2"]["flops"] for name in ("true", "false")
    ]
    assert flops[0] == flops[1]


def test_init_starts_from_a_saved_model(tmp_path):
    first = train(load_recipe("smoke", steps=4), "lw-at", tmp_path / "first")
    recipe = load_recipe("smoke", ["stage1.steps=0", "stage2.steps=1", "stage2.llm_lr=0", "pipeline=onevision"])
    before = VLM.from_pretrained(first).state_dict()
    after = VLM.from_pretrained(train(recipe, "lw-at", tmp_path / "second", init=first)).state_dict()
    assert after["decoder.norm.weight"].equal(before["decoder.norm.weight"]) and "paradigm.newlines.0-3" in after
    assert 0 < (after[name := "paradigm.connectors.0.0.weight"] - before[name]).abs().max() < 4e-3  # one step of AdamW
    with pytest.raises(InputError, match="init was"):
        train(recipe, "lw-at", tmp_path / "second")
    with pytest.raises(InputError, match="holds the paradigm 'lw-at'"):
        train(recipe, "in-ct", tmp_path / "third", init=first)


def test_a_shared_stage_1_gives_the_run_that_it_replaces(tmp_path):
    train(load_recipe("smoke", ["stage2.steps=0", "validation_data=null"]), "hybrid", tmp_path / "one")
    recipe = load_recipe("smoke", ["stage2.steps=2", "pipeline=onevision"])
    train(recipe, "hybrid", tmp_path / "whole")
    train(recipe, "hybrid", tmp_path / "shared", stage1=tmp_path / "one")
    assert outcome(tmp_path / "shared") == outcome(tmp_path / "whole")
    with pytest.raises(InputError, match="another stage 1: seed was 0"):
        train(recipe, "hybrid", tmp_path / "other", stage1=tmp_path / "one", seed=1)


def test_tensorboard_is_off_by_default_and_gets_every_step(tmp_path):
    train(load_recipe("smoke", steps=2), "in-ct", tmp_path / "off")
    train(load_recipe("smoke", ["trackers=tensorboard"], steps=2), "in-ct", tmp_path / "on")
    events = EventAccumulator(str(tmp_path / "on" / "tensorboard" / "vlm_hidden_evo")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(log_of(tmp_path / "on")["loss"].tolist())
    assert [event.step for event in events.Scalars("validation/video")] == [2, 3, 4]
    assert not (tmp_path / "off" / "tensorboard").exists()
