"""Stops, bad rows and full disks, in one process."""

import json
import resource
import shutil
import signal

import pytest
from helpers import log_of, noise, outcome, row, write_data

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.errors import InputError, StoppedError
from vlm_hidden_evo.jobs import finished_request
from vlm_hidden_evo.model.backbones import load_llm
from vlm_hidden_evo.train import loop
from vlm_hidden_evo.train.checkpoints import Checkpoint
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train

STEPS = ["stage1.steps=3", "stage2.steps=null", "stage1.batch_size=1", "stage2.batch_size=3"]


@pytest.fixture
def recipe(tmp_path):
    data = write_data(tmp_path)
    return lambda *changes: load_recipe("smoke", [*STEPS, *changes], data=data)


@pytest.fixture
def after_step(monkeypatch):
    """Calls an action once, as the given step ends."""
    actions, take = {}, loop._take_step

    def watched(trainer, engine, number, step, share):
        line = take(trainer, engine, number, step, share)
        actions.pop((number, step), lambda: None)()
        return line

    monkeypatch.setattr(loop, "_take_step", watched)
    return actions


def stop(recipe, out, after_step, at=(2, 2), number=signal.SIGTERM):
    after_step[at] = lambda: signal.raise_signal(number)
    with pytest.raises(StoppedError):
        train(recipe, "lw-gc", out)


@pytest.mark.parametrize(
    ("number", "at", "saved"),
    [(signal.SIGTERM, (1, 2), (1, 2)), (signal.SIGUSR1, (1, 3), (2, 0)), (signal.SIGUSR1, (2, 4), (2, 4))],
)
def test_a_signal_saves_and_the_same_command_goes_on(tmp_path, recipe, after_step, number, at, saved):
    train(recipe(), "lw-gc", tmp_path / "alone")
    stop(recipe(), out := tmp_path / "stopped", after_step, at, number)
    checkpoint, before = Checkpoint.latest(out), (out / "log.jsonl").read_text()
    assert (checkpoint.stage, checkpoint.step) == saved and signal.getsignal(number) == signal.SIG_DFL
    train(recipe("micro_batch_tokens=5000", "checkpoint_minutes=0"), "lw-gc", out)
    assert outcome(out) == outcome(tmp_path / "alone") and (out / "log.jsonl").read_text().startswith(before)


@pytest.mark.parametrize(("at", "is_finished"), [((2, 2), False), ((2, 5), True)])
def test_ctrl_c_loses_no_step_however_late(tmp_path, recipe, after_step, at, is_finished):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    after_step[at] = lambda: signal.raise_signal(signal.SIGINT)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(recipe(), "lw-gc", out := tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert finished_request("train", out) if is_finished else Checkpoint.latest(out).step == 2


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path, recipe, after_step):
    train(recipe(), "lw-gc", tmp_path / "alone")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step[2, 3] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write a checkpoint"):
            train(recipe("checkpoint_steps=2"), "lw-gc", out := tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in out.glob("checkpoints/*")] == ["stage-2-step-2"]
    train(recipe(), "lw-gc", out)
    assert outcome(out) == outcome(tmp_path / "alone")


def test_a_changed_recipe_data_or_backbone_is_refused_by_name(tmp_path, recipe, after_step):
    for part in load_llm("tiny-llama"):
        part.save_pretrained(tmp_path / "llm")
    own, out = f"llm={tmp_path / 'llm'}", tmp_path / "run"
    stop(recipe(own), out, after_step)
    (out / "log.jsonl").unlink()  # the checkpoint alone must protect the run
    with pytest.raises(InputError, match=r"stage2\.warmup was 0\.03, is now 0\.5"):
        train(recipe(own, "stage2.warmup=0.5"), "lw-gc", out)
    text = (tmp_path / "data.json").read_text()
    (tmp_path / "data.json").write_text(text.replace("Alike?", "Same?"))
    with pytest.raises(InputError, match=r"stage2\.data .* was"):
        train(recipe(own), "lw-gc", out)
    (tmp_path / "data.json").write_text(text)
    llm, _ = load_llm("tiny-llama")
    llm.model.norm.weight.data += 1
    llm.save_pretrained(tmp_path / "llm")
    with pytest.raises(InputError, match=r"backbones' weights.*llm was"):
        train(recipe(own), "lw-gc", out)
    assert Checkpoint.latest(out).step == 2


def test_a_damaged_or_newer_checkpoint_gets_a_clear_message(tmp_path, recipe, after_step):
    stop(recipe(), out := tmp_path / "run", after_step)
    folder = Checkpoint.latest(out).folder
    (folder / "tensors.safetensors").write_bytes((folder / "tensors.safetensors").read_bytes()[:-8])
    with pytest.raises(InputError, match="is damaged"):
        train(recipe(), "lw-gc", out)
    (folder / "state.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        train(recipe(), "lw-gc", out)


def test_a_kill_while_the_model_is_moved_in_is_mended(tmp_path, recipe, after_step):
    train(recipe(), "lw-gc", tmp_path / "alone")
    stop(recipe(), out := tmp_path / "run", after_step)
    shutil.copytree(tmp_path / "alone" / "model", out / "model", ignore=shutil.ignore_patterns("config.json"))
    (out / "model" / ".saving-x").mkdir()
    (out / "checkpoints" / "notes").mkdir()
    train(recipe(), "lw-gc", out)
    assert outcome(out) == outcome(tmp_path / "alone") and not list(out.glob("model/.*"))
    assert [path.name for path in out.glob("checkpoints/*")] == ["notes"]  # not ours


def test_a_bad_row_stops_the_run_and_it_goes_on_by_skipping_or_after_a_repair(tmp_path, recipe):
    train(recipe(), "lw-gc", tmp_path / "clean")
    (tmp_path / "4.png").write_bytes(b"not an image")
    for name in ("skips", "repaired"):
        with pytest.raises(InputError, match=r"(?s)row 1[01] \(id 4\).*4\.png.*bad_rows=skip"):
            train(recipe(), "lw-gc", tmp_path / name)
    checkpoint = Checkpoint.latest(tmp_path / "skips")
    assert len(log_of(tmp_path / "skips")) == checkpoint.step + 3 * (checkpoint.stage - 1) > 0

    for name in ("skips", "from the start"):
        train(recipe("bad_rows=skip"), "lw-gc", tmp_path / name)
    assert outcome(tmp_path / "skips") == outcome(tmp_path / "from the start")
    noise(4).save(tmp_path / "4.png")
    train(recipe(), "lw-gc", tmp_path / "repaired")
    assert outcome(tmp_path / "repaired")["log"] == outcome(tmp_path / "clean")["log"]


def test_every_paradigm_skips_the_same_rows_and_records_each(tmp_path, capsys):
    rows = json.loads(write_data(tmp_path).read_text())
    rows += [
        row(id="lost", image="none.png"),
        row("Long? " * 50, id="long"),
        row("<image>" * 20, id="many", image=["0.png"] * 20),
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    (tmp_path / "2.png").write_bytes(b"not an image")
    command = ["train", "smoke", "--data", str(tmp_path / "data.json"), "--set", "max_length=200"]
    command += ["stage1.steps=0", "stage2.steps=null", "stage2.batch_size=1"]
    assert main([*command, "--paradigm", "in-ct", "--out", str(tmp_path / "stops")]) == 2
    assert "row 15 (id lost)" in capsys.readouterr().err and not (tmp_path / "stops").exists()
    assert (
        main(
            [*command, "bad_rows=skip", "most_bad_share=0.01", "--paradigm", "in-ct", "--out", str(tmp_path / "stops")]
        )
        == 2
    )

    for paradigm in ("lw-gc", "hybrid"):
        assert main([*command, "bad_rows=skip", "--paradigm", paradigm, "--out", str(tmp_path / paradigm)]) == 0
    skipped = [(tmp_path / paradigm / "skipped.jsonl").read_text() for paradigm in ("lw-gc", "hybrid")]
    assert skipped[0] == skipped[1] and sorted(json.loads(line)["row"] for line in skipped[0].splitlines()) == [
        6,
        7,
        15,
        16,
        17,
    ]
    entry = outcome(tmp_path / "hybrid")["stages"]["stage2"]
    assert (entry["skipped"], entry["samples"], log_of(tmp_path / "hybrid")["samples"].sum()) == (5, 13, 13)


def test_position_ids_past_the_limit_are_never_skipped(tmp_path, recipe):
    llm, tokenizer = load_llm("tiny-llama")
    llm.config.max_position_embeddings = 100
    for part in (llm, tokenizer):
        part.save_pretrained(tmp_path / "llm")
    settings = recipe(f"llm={tmp_path / 'llm'}", "bad_rows=skip")
    train(settings, "in-ct", tmp_path / "fits")
    with pytest.raises(InputError, match=r"row 14: hybrid needs 1\d\d position ids.*has 100"):
        train(settings, "hybrid", tmp_path / "does not")
