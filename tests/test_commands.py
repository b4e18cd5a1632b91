import json
import shutil
import sys

import nbformat
import pandas as pd
import pytest
from helpers import noise, snapshot, write_data
from transformers import AutoConfig, SiglipConfig, SiglipModel

from vlm_hidden_evo import VLM
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.jobs import Job
from vlm_hidden_evo.model.backbones import encoder_config, load_llm


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VLM.from_backbones("tiny-llama", "tiny-siglip", "lw-at").save_pretrained("model")
    write_data(tmp_path / "data")


def run(command):
    return main(command.split())


TRAIN = "train smoke --paradigm in-ct --out out --steps 2"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("study smok --out out", "Did you mean 'smoke'"),
        ("study none.yaml --out out", "Cannot read the recipe"),
        ("study smoke --out out --paradigms in-ct hybird", "Did you mean 'hybrid'"),
        ("study smoke --out out --seeds 0 0", "repeat"),
        ("study smoke --out out --test-data none.json", "none.json"),
        ("study smoke --out out --set probe_limt=2", "Did you mean 'probe_limit'"),
        ("study smoke --out out --set metric=exakt", "Did you mean 'exact'"),
        ("study smoke --out out --set llm=./no/such/folder", "Cannot load the backbone"),
        ("study smoke --out out --processes 0", "processes"),
        ("studdy smoke", "study"),
        ("train smoke --out out", "--paradigm"),
        (f"{TRAIN} --seed x", "--seed"),
        (f"{TRAIN} --set stage2.llm_lr", "KEY=VALUE"),
        (f"{TRAIN} --set stage1.connector_lr=0", "trains nothing"),
        (f"{TRAIN} --set vision=tiny-siglp", "Did you mean 'tiny-siglip'"),
        (f"{TRAIN} --set image_size=4", "smaller than one"),
        (f"{TRAIN} --set max_length=10", "max_length=10"),
        (f"{TRAIN} --data data/none.json", "none.json"),
        (f"{TRAIN} --device gpu", "Unknown device"),
        ("train smoke --out out --paradigm no_module:Mine", "Cannot import"),
        ("train smoke --out out --paradigm own_paradigm:Poled", "Did you mean 'Pooled'"),
        ("train smoke --out data/0.png --paradigm in-ct", "Cannot write"),
        ("eval none scenes --out out", "not a saved model"),
        ("eval model --out out", "either the data"),
        ("eval model --suite vidoe --out out", "Did you mean 'video'"),
        ("eval model --suite video --metric anls --out out", "their own metrics"),
        ("eval model scenes --out out --max-pixels 9", "for stock VLMs"),
        ("compare model --out out", "has no scores"),
        ("eval model scene --out out", "Did you mean 'scenes'"),
        ("eval model scenes --out out --limit 0", "at least 1"),
        ("eval model scenes --out out --metric relax", "Did you mean 'relaxed'"),
        ("probe model scenes --out out --task vidoe --limit 1", "Did you mean 'video'"),
        ("probe model scenes --out out --precision fp16", "Unknown precision"),
        ("ask model What? none.png", "none.png"),
        ("run fourrier --out out", "Did you mean 'fourier'"),
        ("run cka --out out -p tsak video", "Did you mean 'task'"),
        ("run score --out out -p limit ten", "cannot be 'ten'"),
        ("run cka --out out -p out elsewhere", "set by --out"),
        ("train smoke --out out --paradigm ./mine.py:Mine", "module:Class"),
        ("run train --out out -p seed one", "cannot be 'one'"),
        ("run data/data.json --out out", "not a Jupyter notebook"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, message, capsys, tmp_path):
    assert run(command) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error
    assert not [path for path in tmp_path.glob("out/[!.]*") if not path.name.endswith(".job.json")]


def test_a_backbone_that_cannot_be_downloaded(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run(f"{TRAIN} --set llm=nobody/no-such-model") == 2
    assert "Cannot load the backbone 'nobody/no-such-model'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "kind", "settings", "message"),
    [
        ("llm", "mistral", {}, "'mistral'"),
        ("llm", "qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("llm", "llama", {}, "Cannot load"),
        ("vision", "dinov2", {}, "'dinov2'"),
    ],
)
def test_other_backbones_are_refused_by_name(key, kind, settings, message, capsys):
    AutoConfig.for_model(kind, **settings).save_pretrained("other")
    assert run(f"{TRAIN} --set {key}=other") == 2
    assert message in capsys.readouterr().err


def test_backbones_load_from_folders():
    for part in load_llm("tiny-qwen2"):
        part.save_pretrained("llm")
    text = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 8}
    both = SiglipModel(SiglipConfig(text_config=text, vision_config=encoder_config("tiny-siglip").to_dict()))
    both.save_pretrained("vision")
    with open("vision/preprocessor_config.json", "w") as file:
        json.dump({"image_mean": [0.1, 0.2, 0.3], "resample": 2}, file)
    vlm = VLM.from_backbones("llm", "vision", "in-ct", device="cpu")
    assert vlm.encoder.blocks[1].mlp.fc1.weight.equal(both.vision_model.encoder.layers[1].mlp.fc1.weight)
    assert vlm.decoder.head.weight.equal(load_llm("tiny-qwen2")[0].lm_head.weight)
    vlm.save_pretrained("saved")
    assert VLM.from_pretrained("saved").encoder.images == vlm.encoder.images
    assert (vlm.encoder.images.mean, vlm.encoder.images.resample) == ((0.1, 0.2, 0.3), 2)


@pytest.mark.parametrize(
    ("command", "change", "named"),
    [
        (TRAIN, "--set stage2.llm_lr=0.5", "stage2.llm_lr was 0.003, is now 0.5"),
        ("eval model data/data.json --out out", "--limit 3", "limit was None"),
        ("probe model data/data.json --out out --max-new-tokens 2", "--limit 5", "limit was None"),
        ("run gates --out out", "-p results elsewhere", "parameters.results was None"),
    ],
)
def test_a_finished_folder_is_left_alone(command, change, named, tmp_path, capsys):
    assert run(command) == 0
    before = snapshot(tmp_path)
    assert run(command) == 0
    assert run(f"{command} {change}") == 2
    assert named in capsys.readouterr().err and snapshot(tmp_path) == before


def test_other_peoples_files_are_not_overwritten(tmp_path, capsys):
    (tmp_path / "scores.csv").write_text("mine")
    assert run("eval model scenes --out . --limit 1") == run("train smoke --paradigm in-ct --out .") == 2
    assert (tmp_path / "scores.csv").read_text() == "mine" and "Choose another --out" in capsys.readouterr().err
    AutoConfig.for_model("llama").save_pretrained("stock")
    with pytest.raises(InputError, match="not saved by vlm_hidden_evo"):
        VLM.from_pretrained("model").save_pretrained("stock")


def test_saving_spares_files_that_are_not_a_models(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    with pytest.raises(InputError, match="not part of a saved model"):
        VLM.from_pretrained("model").save_pretrained(".")


def test_a_deleted_output_is_made_again(tmp_path):
    assert run(TRAIN) == 0
    shutil.rmtree("out/model")
    assert run(TRAIN) == 0
    assert VLM.from_pretrained("out").paradigm_name == "in-ct"


def test_run_notices_an_edited_input(tmp_path, capsys):
    cell = nbformat.v4.new_code_cell("%pwd\nrecipe = ''", metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "mine.ipynb")
    for text, status in (("seeds: [0]", 0), ("seeds: [0]", 0), ("seeds: [1]", 2)):
        (tmp_path / "mine.yaml").write_text(text)
        assert run("run mine.ipynb --out out -p recipe mine.yaml") == status
    assert "parameters.recipe was" in capsys.readouterr().err


def test_a_study_tries_its_test_images_before_it_trains(tmp_path, capsys):
    (tmp_path / "data" / "3.png").write_bytes(b"not an image")
    assert run("study smoke --out out --test-data data/data.json") == 2
    assert "3.png" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_second_job_in_one_folder_is_refused(tmp_path, capsys):
    with Job("train", tmp_path / "out", {}, ()).running():
        assert run(TRAIN) == 2
    assert "Another train job" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path, capsys):
    assert run("train smoke --paradigm in-ct --out out --set stage2.llm_lr=1e30") == 1
    last = pd.read_json("out/log.jsonl", lines=True).iloc[-1]
    assert f"stage 2, step {int(last['step']) + 1}:" in capsys.readouterr().err
    assert not (tmp_path / "out" / "model").exists()


def test_eval_writes_predictions_and_keeps_text_as_text(tmp_path):
    rows = [{**row, "task": "=1+1"} for row in json.loads((tmp_path / "data" / "data.json").read_text())]
    (tmp_path / "tasks.json").write_text(json.dumps(rows))
    assert run("eval model tasks.json --out out --media-root data") == 0
    [scores] = pd.read_csv("out/scores.csv").to_dict("records")
    assert (scores["task"], scores["n"], scores["blind_n"]) == ("'=1+1", 15, 12)
    first = json.loads((tmp_path / "out" / "predictions.jsonl").read_text().splitlines()[2])
    assert (first["question"], first["reference"]) == ("Which?", "n0")
    assert first["prediction"] == VLM.from_pretrained("model").ask("Which?", "data/0.png", max_new_tokens=66)


def test_ask_takes_images_and_folders_of_frames(capsys):
    assert main(["ask", "model", "Is <image> in <video>?", "data/0.png", "data", "--max-new-tokens", "6"]) == 0
    expected = VLM.from_pretrained("model").ask("Is <image> in <video>?", [noise(0)], [[*map(noise, range(6))]], 6)
    assert capsys.readouterr().out == expected + "\n"


def test_a_users_paradigm_runs_only_when_named(capsys):
    assert run("train smoke --paradigm own_paradigm:Pooled --out out --steps 2 --set image_size=48") == 0
    del sys.modules["own_paradigm"]
    assert run("probe out/model scenes --out out --limit 1") == 2
    assert "own_paradigm" not in sys.modules and "--paradigm" in capsys.readouterr().err
    assert run("probe out/model scenes --out out --limit 1 --max-new-tokens 2 --paradigm own_paradigm:Pooled") == 0
    grids = pd.read_csv("out/fourier.csv").groupby("path")["grid"].first()
    assert grids.to_dict() == {"in-context": "3x3", "key-value": "6x6"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer/tokenizer.json"])
def test_a_damaged_model_gets_a_clear_message(name, tmp_path, capsys):
    path = tmp_path / "model" / name
    path.write_bytes(path.read_bytes()[:200])
    assert run("ask model Hello") == 2
    assert "damaged" in capsys.readouterr().err
