"""Several processes, and runs that are killed."""

import json
import os
import subprocess
import sys

import pytest
from helpers import BIN, ROOT, free_port, log_of, outcome, write_data

from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train
from vlm_hidden_evo.train.steps import plan_steps

pytestmark = pytest.mark.slow
PARADIGMS = ["in-ct", "lw-at", "lw-gc", "hybrid"]
# 15 rows in steps of 2, and a micro-batch for each.
SMALL_STEPS = [f"stage{number}.{key}" for number in (1, 2) for key in ("batch_size=2", "steps=null")]
HARD = ["llm=tiny-qwen2", "stage2.encoder_lr=1e-4", "micro_batch_tokens=50", "activation_checkpointing=true"]


def forked(folder, data, runs):
    plan = [{"paradigm": "hybrid", **run, "out": str(folder / run["out"]), "data": str(data)} for run in runs]
    command = [sys.executable, ROOT / "tests" / "forked_runs.py", json.dumps(plan)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def assert_same_losses(first, second):
    assert log_of(first)["samples"].equals(log_of(second)["samples"])
    assert log_of(first)["loss"].tolist() == pytest.approx(log_of(second)["loss"].tolist(), abs=1e-4)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_two_processes_train_as_one_does_under_every_strategy(tmp_path, paradigm):
    data, strategies = write_data(tmp_path), ["ddp", "fsdp2", "zero2"]
    sizes = {
        "pairs": SMALL_STEPS,
        "sevens": [*SMALL_STEPS, "stage1.steps=1", "stage2.batch_size=7", "pipeline=onevision"],
    }
    steps = plan_steps(15, load_recipe("smoke", SMALL_STEPS).stage2, [0, 2])
    assert len(steps[-1]) == 1 and any(
        len(step) == 2 and (step < 2).sum() == 1 for step in steps
    )  # rows 0 and 1 are text
    runs = [
        {
            "out": f"{size}-{name}",
            "paradigm": paradigm,
            "processes": 1 + (name != "auto"),
            "changes": [*changes, *HARD, f"strategy={name}"],
        }
        for size, changes in sizes.items()
        for name in ["auto", *strategies]
    ]
    forked(tmp_path, data, runs)
    for size in sizes:
        for name in strategies:
            assert_same_losses(tmp_path / f"{size}-auto", tmp_path / f"{size}-{name}")
            assert manifest_of(tmp_path / f"{size}-{name}")["strategy"] == name


@pytest.mark.parametrize(("strategy", "processes"), [("auto", 1), ("ddp", 3), ("fsdp2", 2), ("zero2", 2)])
def test_a_killed_run_ends_bit_for_bit_as_one_left_alone(tmp_path, strategy, processes):
    data = write_data(tmp_path)
    (tmp_path / "4.png").write_bytes(b"not an image")
    changes = [
        *HARD,
        f"strategy={strategy}",
        "stage1.steps=8",
        "stage2.steps=10",
        "stage1.batch_size=4",
        "stage2.batch_size=4",
    ]
    changes += ["checkpoint_steps=3", "bad_rows=skip", "validation_data=validation-scenes", "validation_limit=1"]
    run = {"paradigm": "own_paradigm:Noisy", "processes": processes, "changes": changes}
    moments = [1, "saving", 5, 8, 10, "saving", 14, "saving", 17]
    kills = forked(tmp_path, data, [run | {"out": "alone"}, run | {"out": "killed", "kills": moments}])
    assert {stage for stage, _ in kills} == {1, 2} and any(while_saving for _, while_saving in kills)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "alone") and len(outcome(tmp_path / "alone")) == 5
    assert not (tmp_path / "killed" / "checkpoints").exists()


def test_a_run_resumes_with_other_processes_and_strategies(tmp_path):
    changes = [*SMALL_STEPS, *HARD, "checkpoint_steps=1"]
    legs = [("zero2", 2, 3), ("fsdp2", 3, 10), ("ddp", 2, 13)]
    runs = [
        {
            "out": "moved",
            "processes": processes,
            "changes": [*changes, f"strategy={name}"],
            "kills": [line],
            "finish": False,
        }
        for name, processes, line in legs
    ]
    forked(
        tmp_path,
        write_data(tmp_path),
        [*runs, {"out": "moved", "changes": changes}, {"out": "alone", "changes": changes}],
    )
    assert_same_losses(tmp_path / "moved", tmp_path / "alone")
    assert (
        outcome(tmp_path / "moved")["stages"]["stage2"]["data_order"]
        == manifest_of(tmp_path / "alone")["stage2"]["data_order"]
    )


def test_a_bad_row_in_one_worker_stops_all_and_the_run_goes_on_once_it_is_repaired(tmp_path):
    recipe = load_recipe("smoke", SMALL_STEPS, data=write_data(tmp_path))
    train(recipe, "in-ct", tmp_path / "alone", device="cpu")
    whole = (tmp_path / "5.png").read_bytes()
    (tmp_path / "5.png").write_bytes(whole[:99])
    with pytest.raises(InputError, match=r"5\.png"):
        train(recipe, "in-ct", tmp_path / "run", processes=2, device="cpu")
    (tmp_path / "5.png").write_bytes(whole)
    train(recipe, "in-ct", tmp_path / "run", processes=2, device="cpu")
    assert_same_losses(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "papermill"])
def test_plain_launchers(tmp_path, launcher):
    meeting = ["127.0.0.1", str(free_port())]
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr", meeting[0], "--master-port", meeting[1]]
    # On a CPU, accelerate starts several processes only in its GPU and FSDP modes.
    accelerate = [
        BIN / "accelerate",
        "launch",
        "--num_processes=2",
        "--use_fsdp",
        "--fsdp_version=2",
        "--mixed_precision=bf16",
    ]
    accelerate += ["--main_process_ip", meeting[0], "--main_process_port", meeting[1]]
    command = ["train", "smoke", "--paradigm", "lw-at", "--device", "cpu"]
    if launcher == "papermill":
        command = ["run", "train", "-p", "paradigm", "lw-at", "-p", "device", "cpu"]
    start = accelerate if launcher == "accelerate" else torchrun
    done = subprocess.run(
        [*start, "-m", "vlm_hidden_evo.cli", *command, "--out", tmp_path / "two"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    train(load_recipe("smoke"), "lw-at", tmp_path / "one", device="cpu")
    assert_same_losses(tmp_path / "one", tmp_path / "two")
    manifest = manifest_of(tmp_path / "two")
    assert (manifest["processes"], manifest["strategy"]) == (2, "fsdp2" if launcher == "accelerate" else "ddp")
    assert (tmp_path / "two" / "train.ipynb").exists() == (launcher == "papermill")
