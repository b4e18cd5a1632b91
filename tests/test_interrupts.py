"""Whole commands in a hostile place: Ctrl-C, a full disk, odd folders and missing extras."""

import os
import resource
import signal
import subprocess
import time
from functools import partial

import nbformat
import psutil
import pytest
from helpers import BIN, log_of, write_data

from vlm_hidden_evo import VLM
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.train.checkpoints import Checkpoint

STEPS = "--set stage1.steps=1 stage2.steps=30 stage2.batch_size=2 validations=0"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    VLM.from_backbones("tiny-llama", "tiny-siglip", "lw-at").save_pretrained("model")
    write_data(tmp_path / "data")


def interrupt(command, folder, sign, lines=0, presses=1):
    """Press Ctrl-C as a terminal does, once a file matching `sign` has that many lines. Returns the message."""

    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen([BIN / "vlm-evo", *command.split()], stderr=stderr, preexec_fn=as_in_a_terminal)
    while not any(path.read_bytes().count(b"\n") >= lines for path in folder.glob(sign)):
        assert process.poll() is None, (folder / "stderr").read_text()
        time.sleep(0.005)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    while presses > 1 and "Ctrl-C again" not in (folder / "stderr").read_text():
        time.sleep(0.001)
    if presses > 1:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 1
    assert [child for child in psutil.wait_procs(children, 20)[1] if child.status() != psutil.STATUS_ZOMBIE] == []
    return (folder / "stderr").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "sign", "lines"),
    [
        (f"train smoke --paradigm lw-at {STEPS}", "log.jsonl", 3),
        (f"train smoke --paradigm lw-at --processes 2 {STEPS}", "log.jsonl", 3),
        (f"study smoke --paradigms lw-at {STEPS} test_limit=1 probe_limit=1", "lw-at/seed-0/log.jsonl", 3),
        (
            f"study smoke --paradigms lw-at in-ct --lanes 2 {STEPS} test_limit=1 probe_limit=1",
            "lw-at/seed-0/log.jsonl",
            3,
        ),
        ("eval model scenes --limit 20", "eval.job.json", 0),
        ("probe model scenes --task video --limit 2", "figures/cka.png", 0),
        ("run architectures", "figures/*.png", 0),
    ],
    ids=["train", "processes", "study", "lanes", "eval", "probe", "run"],
)
def test_ctrl_c_leaves_nothing_behind_and_the_command_goes_on(command, sign, lines, tmp_path):
    message = interrupt(command := f"{command} --out out", tmp_path, f"out/{sign}", lines)
    assert "Run the same command again" in message and "Traceback" not in message
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob(".saving-*")]
    if lines:  # no step is lost
        before = log_of(run := (tmp_path / "out" / sign).parent)
        assert 1 < Checkpoint.latest(run).step == before["step"].iloc[-1] < 30
    assert main(command.split()) == 0
    assert not lines or (log_of(run)[: len(before)].equals(before) and len(log_of(run)) == 31)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run train -p changes", "study smoke --lanes 2 --set"])
def test_a_second_ctrl_c_leaves_no_process(command, tmp_path):
    message = interrupt(f"{command} stage2.steps={10**4} --out out", tmp_path, "out/**/log.jsonl", 3, presses=2)
    assert "Traceback" not in message


@pytest.mark.parametrize(
    "command", ["eval model data/data.json --max-new-tokens 2", "probe model data/data.json --max-new-tokens 2"]
)
def test_a_full_disk_is_named_and_leaves_no_half_of_a_file(command, tmp_path, monkeypatch):
    limits, messages = resource.getrlimit(resource.RLIMIT_FSIZE), []
    with monkeypatch.context() as patch, open(os.devnull, "w") as nowhere:  # pytest's own file would be full too
        patch.setattr("sys.stderr", nowhere)
        patch.setattr("vlm_hidden_evo.cli.print", lambda text, **_: messages.append(text), raising=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
        try:
            status = main([*command.split(), "--out", "out"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Cannot write out/" in messages[0]
    assert {path.suffix for path in tmp_path.glob("out/*")} <= {".json", ".lock"}
    assert main([*command.split(), "--out", "out"]) == 0


def test_a_notebook_that_fills_the_disk_is_named(tmp_path):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("print('x' * 10**6)")]), "long.ipynb")
    command = [BIN / "vlm-evo", *"run long.ipynb --out out".split()]
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (500_000, 500_000))
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (
        done.returncode == 1 and "Cannot write out/long.ipynb" in done.stderr and not list(tmp_path.glob("out/*.ipynb"))
    )


def test_a_notebook_runs_with_a_deep_temporary_folder(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("6 * 7")]), "short.ipynb")
    assert main("run short.ipynb --out out".split()) == 0
    assert nbformat.read("out/short.ipynb", 4).cells[0].outputs[0].data["text/plain"] == "42"


def test_weights_are_as_readable_as_any_file(tmp_path):
    assert len({path.stat().st_mode for path in (tmp_path / "model").rglob("*.*")}) == 1


@pytest.mark.parametrize(
    ("command", "packages"),
    [
        ("eval model --suite video", "'lmms-eval<0.8,>=0.7.3'"),
        ("train smoke --paradigm in-ct --processes 2 --set strategy=zero2", "pip install 'deepspeed>="),
        ("train smoke --paradigm in-ct --set trackers=wandb", "pip install wandb"),
        ("probe adapter scenes", "pip install peft"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(command, packages, tmp_path, monkeypatch, capsys):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("vlm_hidden_evo.extras.find_spec", lambda _: None)
    assert main([*command.split(), "--out", "out"]) == 2
    assert packages in capsys.readouterr().err
