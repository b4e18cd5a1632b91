"""Notebooks side by side: their order, their threads, their failures and their memory."""

from types import SimpleNamespace

import nbformat
import pytest
from helpers import outcome

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.model.hardware import memory_limit
from vlm_hidden_evo.study import lanes
from vlm_hidden_evo.study.notebooks import kernels
from vlm_hidden_evo.study.tasks import Task
from vlm_hidden_evo.train.inputs import RunData
from vlm_hidden_evo.train.recipes import load_recipe

START = """
import os, signal, sys, time
from pathlib import Path

def meet(name):
    deadline = time.monotonic() + 120
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def task(name, code, after=()):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(START + code)]), f"{name}.ipynb")
    return Task(name, f"{name}.ipynb", {}, after)


def test_tasks_overlap_wait_for_what_they_need_and_keep_their_lines_apart(tmp_path, capsys):
    halves = "print('\\rold\\r{0} be', end='', file=sys.stderr, flush=True); Path('{0}').touch(); meet('{1}')\n"
    halves += "print('gan', file=sys.stderr)\n"
    tasks = [
        task("a", halves.format("a", "b") + "Path('threads').write_text(os.environ['OMP_NUM_THREADS'])"),
        task("last", "assert Path('notebooks/a.ipynb').exists() and Path('notebooks/b.ipynb').exists()", ["a", "b"]),
        task("b", halves.format("b", "a"), ["finished-earlier"]),
    ]
    with kernels(2, threads=3) as pythons:
        lanes.run_tasks(pythons, tasks, tmp_path)
    assert all(each.executed(tmp_path).exists() for each in tasks) and (tmp_path / "threads").read_text() == "3"
    assert sorted(capsys.readouterr().err.splitlines()) == ["a began", "b began"]


def test_a_failure_lets_the_other_lane_save_and_is_the_error_that_is_raised(tmp_path):
    saves = "signal.signal(signal.SIGTERM, lambda *_: Path('asked').touch()); Path('ready').touch(); meet('asked')\n"
    tasks = [
        task("saves", saves + "time.sleep(0.5); Path('saved').touch(); raise ValueError('a later error')"),
        task("fails", "from vlm_hidden_evo.errors import InputError; meet('ready'); raise InputError('the cause')"),
        task("never", "Path('started').touch()"),
    ]
    with pytest.raises(InputError, match="the cause"), kernels(2) as pythons:
        lanes.run_tasks(pythons, tasks, tmp_path)
    assert (tmp_path / "saved").exists() and not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "5000\n", "job/step/memory.max": "max\n", "other/memory.max": "1"}),
        ("0::/\n", {"memory.max": "5000\n"}),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/unseen\n0::/\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
    ids=["slurm", "container", "version-1"],
)
def test_the_memory_limit_is_the_tightest_of_the_control_groups(groups, files, tmp_path):
    assert memory_limit(tmp_path) == lanes.psutil.virtual_memory().total
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 5000


@pytest.mark.parametrize(
    ("limit", "available", "disk", "expected"),
    [(64, 64, 99, (4, 2)), (64, 25, 99, (2, 2)), (64, 64, 12, (1, 2)), (32, 64, 99, (2, 4)), (16, 64, 99, (1, None))],
)
def test_a_busy_machine_gets_fewer_lanes_and_the_same_threads(limit, available, disk, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "lane_memory", lambda *_: 10e9)
    monkeypatch.setattr(lanes, "memory_limit", lambda: limit * 1e9)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available * 1e9))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=disk * 1e9))
    assert lanes.choose_lanes(load_recipe("smoke"), {}, tmp_path) == expected


def test_a_paradigm_that_cannot_be_rehearsed_runs_alone(tmp_path, monkeypatch):
    (tmp_path / "peeking.py").write_text(
        "from own_paradigm import Pooled\nclass Peeking(Pooled):\n    def visual_tokens(self, path, layer, pictures):\n"
        "        pictures.features.max().item()\n        return super().visual_tokens(path, layer, pictures)\n"
    )
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr(lanes, "memory_limit", lambda: 64e9)
    data = {"": RunData.load(load_recipe("smoke"))}
    for name, threads in (("own_paradigm:Pooled", 1), ("peeking:Peeking", None)):
        assert lanes.choose_lanes(load_recipe("smoke", paradigms=[name], seeds=[0, 1]), data, tmp_path)[1] == threads


@pytest.mark.parametrize("options", ["--lanes 0", "--lanes 2 --processes 2", "--lanes 2 --slurm"])
def test_lanes_that_cannot_work_are_refused(options, tmp_path, capsys):
    assert main(f"study smoke --out out {options}".split()) == 2
    assert "--lanes cannot be" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_lanes_give_the_results_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = "study smoke --paradigms in-ct lw-at --set stage1.steps=1 stage2.steps=4 test_limit=2 probe_limit=2"
    command += " probe_new_tokens=2 keep_weights=false experiments=[mass]"
    for count in "12":
        assert main([*command.split(), "--out", count, "--lanes", count]) == 0
    for run in ("in-ct/seed-0", "lw-at/seed-0"):
        one, two = (tmp_path / count / run for count in "12")
        assert outcome(one) == outcome(two) and not (two / "model").exists()
        assert all(
            (one / name).read_text() == (two / name).read_text() for name in ("scores.csv", "cka.csv", "mass.csv")
        )
    assert len({frozenset(path.name for path in tmp_path.glob(f"{count}/figures/*")) for count in "12"}) == 1
