import json
import signal

import pandas as pd
import pytest
from fake_slurm import Cluster
from helpers import log_of, outcome, write_data

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.probes.result import COLUMNS
from vlm_hidden_evo.report.results import Results
from vlm_hidden_evo.study.slurm import requeue


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster(tmp_path / "queue", monkeypatch)


def has_logged(folder, lines):
    return lambda: (folder / "log.jsonl").exists() and (folder / "log.jsonl").read_text().count("\n") >= lines


def test_jobs_get_the_recipes_options_and_are_never_submitted_twice(cluster, capsys):
    command = "study smoke --slurm --out out --processes 8 --paradigms in-ct lw-at --seeds 0 1".split()
    command += ["--set", "slurm={time: 24:00:00, partition: 'a b;c', exclusive: true, nodes: 2}"]
    assert main(command) == 0
    jobs = {job["job-name"]: job for job in cluster.waiting().values()}
    assert len(jobs) == 4 * 3 + 1 and jobs["report"]["dependency"].count(":") == 12
    keys = ("nodes", "ntasks-per-node", "gpus-per-node", "time", "partition", "exclusive")
    assert [jobs["train-lw-at-seed-1"][key] for key in keys] == ["2", "8", "8", "24:00:00", "a b;c", ""]
    assert [jobs["score-lw-at-seed-1"][key] for key in keys[:3]] == ["1", "1", "1"]
    assert main(command) == main(["study", "smoke", "--out", "out"]) == 2
    assert "scancel 101 102" in capsys.readouterr().err and len(cluster.waiting()) == 13


def test_a_refused_job_takes_the_others_back(cluster, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_SLURM_REFUSES", "score-lw-at-seed-0")
    assert main(["study", "smoke", "--slurm", "--out", "out"]) == 2
    assert "QOSMaxSubmit" in capsys.readouterr().err and not cluster.waiting()


def test_a_cancelled_job_does_not_come_back(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (cluster.queue / "7.cancelled").touch()
    requeue([signal.SIGTERM])
    assert not (cluster.queue / "7.waiting").exists()


@pytest.mark.slow
def test_a_study_on_slurm_gives_the_tables_of_a_local_one(cluster, tmp_path):
    command = [
        "study",
        "smoke",
        "--data",
        str(write_data(tmp_path, images=30)),
        "--paradigms",
        "hybrid",
        "--device",
        "cpu",
    ]
    command += ["--set", "stage2.steps=30", "probe_new_tokens=2", "variants.tiled.pipeline=onevision"]
    local, submitted = tmp_path / "local", tmp_path / "on slurm 100%j"
    assert main([*command, "--out", str(local)]) == main([*command, "--out", str(submitted), "--slurm"]) == 0
    assert len(cluster.waiting()) == 1 + 2 * 3 + 1 and not (submitted / "report.html").exists()

    interrupts = {
        "train-hybrid-seed-0": (signal.SIGTERM, has_logged(submitted / "hybrid" / "seed-0", 6)),  # pre-empted
        "train-hybrid+tiled-seed-0": (
            signal.SIGUSR1,
            has_logged(submitted / "hybrid+tiled" / "seed-0", 6),
        ),  # out of time
    }
    while jobs := cluster.waiting():
        name = jobs[number := cluster.ready()]["job-name"]
        status = cluster.run(number, interrupt := interrupts.pop(name, None))
        log = (submitted / "slurm" / f"{name}.log").read_text()
        assert status == bool(interrupt) and (not interrupt or "Stopped by a signal after stage 2" in log), log

    assert not interrupts and (submitted / "scores.csv").read_text() == (local / "scores.csv").read_text()
    for table in COLUMNS:
        pd.testing.assert_frame_equal(Results(submitted).table(table), Results(local).table(table))
    for variant in ("hybrid", "hybrid+tiled"):
        assert outcome(submitted / variant / "seed-0") == outcome(local / variant / "seed-0")
        assert log_of(submitted / variant / "seed-0").head(4).equals(log_of(submitted / "stage1" / "hybrid-seed-0"))
    assert main([*command, "--out", str(submitted), "--slurm"]) == 0 and not cluster.waiting()


@pytest.mark.slow
def test_a_job_on_two_nodes_saves_and_requeues_itself(cluster, tmp_path):
    assert (
        main("study smoke --slurm --out out --paradigms lw-at --device cpu --set slurm.nodes=2 stage2.steps=30".split())
        == 0
    )
    run = tmp_path / "out" / "lw-at" / "seed-0"
    assert cluster.run("101", (signal.SIGUSR1, has_logged(run, 6))) == 1
    assert list(run.glob("checkpoints/stage-2-*")) and cluster.run("101") == 0
    assert json.loads((run / "manifest.json").read_text())["processes"] == 2 and len(log_of(run)) == 34
