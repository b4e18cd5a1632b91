"""lmms-eval's own command line and tasks, offline, on local stand-ins for their data."""

import json
import os
import socket
import subprocess

import pandas as pd
import pytest
import torch
from helpers import BIN, free_port, noise, snapshot
from lmms_eval.api.instance import GenerationResult, Instance
from lmms_eval.tasks import TaskManager
from lmms_eval.utils import load_yaml_config
from stand_ins import OPTIONS, write_stand_ins
from stock import stock_llm

from vlm_hidden_evo import VLM
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.media import read_image
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.evaluate import suites
from vlm_hidden_evo.evaluate.benchmarks import benchmarks
from vlm_hidden_evo.evaluate.lmms_model import LmmsModel
from vlm_hidden_evo.tables import read_table


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    vlm = VLM.from_backbones("tiny-qwen2", "tiny-siglip", "hybrid", device="cpu", precision="fp32")
    vlm.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def offline(monkeypatch):
    """The addresses that were tried. None is reached."""
    tried = []

    def refuse(host, *_, **__):
        tried.append(host)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("nltk.download", lambda *_, **__: None)  # two tasks fetch word lists when they are imported
    return tried


def plain_loss(vlm, question, option):
    stock, prompt = (
        stock_llm(vlm),
        vlm.tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True),
    )
    tokens = torch.tensor([prompt["input_ids"] + (ending := vlm.tokenizer.encode(option))])
    log_probabilities = stock(tokens).logits[0, -len(ending) - 1 : -1].log_softmax(-1)
    return -log_probabilities[range(len(ending)), ending].sum().item()


def test_every_column_names_a_task_and_metric_that_exist():
    manager = TaskManager()
    for row in benchmarks().itertuples():
        name = "mmlu_anatomy" if row.task == "mmlu" else row.task
        assert row.task in manager.all_tasks and (row.task != "mmlu" or row.part in manager.all_groups)
        config = load_yaml_config(manager.task_index[name]["yaml_path"], mode="simple")
        assert row.metric in [each["metric"] for each in config["metric_list"]], row


@pytest.mark.slow
def test_an_oracle_gets_full_marks_in_every_column_and_nothing_is_sent(model, tmp_path, monkeypatch, offline):
    """So each column's task, metric and scale are right, as far as lmms-eval's own scoring goes."""

    def answers(self, requests):
        docs = [self.task_dict[request.args[4]]["test"][request.args[3]] for request in requests]
        assert len(list(self._samples(requests))) == len(docs)
        return [doc.get("oracle", "B") for doc in docs]

    def losses(self, requests):
        list(self._samples(requests))
        return [GenerationResult(text=(float(request.idx != 1), False)) for request in requests]

    monkeypatch.setattr(LmmsModel, "generate_until", answers)
    monkeypatch.setattr(LmmsModel, "loglikelihood", losses)
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    status = main(
        [
            "eval",
            str(model),
            "--suite",
            "paper",
            "--out",
            str(tmp_path / "out"),
            "--task-folder",
            str(write_stand_ins(tmp_path / "tasks")),
        ]
    )
    scores = read_table(tmp_path / "out" / "scores.csv").set_index("task")
    assert status == 0 and scores["status"].eq("complete").all(), scores["note"].dropna().to_dict()
    expected = pd.Series(1.0, benchmarks()["benchmark"].tolist())
    expected["MME-P"] = 0.1  # one of its ten categories
    assert scores["score"].to_dict() == pytest.approx(expected.to_dict())
    assert (scores["low"] < scores["score"]).all() and not offline and not list(work.iterdir())


def test_a_suite_keeps_finished_tasks_and_marks_partial_and_failed_ones(model, tmp_path, monkeypatch, offline, capsys):
    monkeypatch.setattr(
        suites, "benchmarks", lambda *_: benchmarks().query("task in ['chartqa', 'ocrbench', 'arc_easy']")
    )
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)  # between lmms-eval's five tries
    folder, out = write_stand_ins(tmp_path / "tasks", only=["chartqa", "ocrbench", "arc_easy"]), tmp_path / "out"
    (folder / "ocrbench-rows").rename(folder / "moved")
    command = ["eval", str(model), "--suite", "paper", "--out", str(out), "--task-folder", str(folder), "--limit", "3"]
    assert main(command) == 1 and "ocrbench: FileNotFoundError" in capsys.readouterr().err
    scores = read_table(out / "scores.csv")
    assert scores["status"].tolist() == ["partial", "failed", "partial"] and scores["score"].isna().tolist() == [
        False,
        True,
        False,
    ]

    [kept] = out.glob("tasks/chartqa.*")
    finished = kept.stat().st_mtime_ns
    (folder / "moved").rename(folder / "ocrbench-rows")
    assert main(command) == 0 and kept.stat().st_mtime_ns == finished
    assert (
        read_table(out / "scores.csv")["n"].tolist() == [3, 3, 3]
        and len((out / "predictions.jsonl").read_text().splitlines()) == 9
    )
    assert main(command[:-2]) == 0 and read_table(out / "scores.csv")["status"].eq("complete").all() and kept.exists()
    assert main([*command[:-3], str(tmp_path / "none")]) == 2

    noise(0).save(tmp_path / "cut.jpg")  # lmms-eval has told Pillow to accept this
    with pytest.raises(InputError, match="truncated"):
        read_image(tmp_path / "cut.jpg", (tmp_path / "cut.jpg").read_bytes()[:-300])


def test_requests_become_the_right_samples(model):
    harness, vlm = LmmsModel(model, device="cpu"), VLM.from_pretrained(model, device="cpu")
    harness.task_dict["t"] = {"test": [[noise(0), noise(1)], None]}

    def ask(context, number=0, **settings):
        arguments = (context, {"max_new_tokens": 6, **settings}, lambda doc: doc, number, "t", "test")
        return Instance("generate_until", arguments, 0, {"task": "t", "doc_id": number, "repeats": 1})

    images = [noise(0), noise(1)]
    expected = [
        vlm.ask("Is <image> like <image>?", images, max_new_tokens=6),
        vlm.ask("Alike?", images, max_new_tokens=3),
    ]
    assert (
        harness.generate_until([ask("Is <image> like <image>?"), ask("<image>\nAlike?", max_new_tokens=3)]) == expected
    )
    [whole] = harness.generate_until([ask("What is an <image> tag?", 1)])
    assert harness.generate_until([ask("What is an <image> tag?", 1, until=[whole[-1]])]) == [
        whole[: whole.index(whole[-1])]
    ]
    with pytest.raises(InputError, match="only greedy"):
        harness.generate_until([ask("Hi", do_sample=True, temperature=0.7)])


@pytest.mark.slow
def test_the_plain_command_line_with_any_batch_size_and_two_processes(model, tmp_path):
    names = ["chartqa", "llava_interleave_bench_in_domain", "videomme", "arc_easy"]
    folder = write_stand_ins(tmp_path / "tasks", prefix="local_", only=names, rows=5)
    torchrun = [
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "-m",
        "lmms_eval",
    ]
    runs = {}
    for name, start, order in (("batched", [BIN / "lmms-eval"], names), ("pairs", torchrun, names[::-1])):
        command = [*start, "--model", "vlm_hidden_evo", "--model_args", f"pretrained={model}", "--include_path", folder]
        command += [
            "--tasks",
            ",".join(f"local_{each}" for each in order),
            "--log_samples",
            "--output_path",
            tmp_path / name,
        ]
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "ACCELERATE_USE_CPU": "true",
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        }
        done = subprocess.run(
            [*command, *["--batch_size", "2"] * (name == "pairs")],
            capture_output=True,
            text=True,
            env=environment,
            timeout=900,
        )
        files = {each: list(tmp_path.glob(f"{name}/**/*samples_local_{each}.jsonl")) for each in names}
        assert all(files.values()), done.stdout[-3000:] + done.stderr[-3000:]
        runs[name] = {
            each: sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda line: line["doc_id"])
            for each, [path] in files.items()
        }

    vlm = VLM.from_pretrained(model, device="cpu")
    for task in names:
        assert [[line["doc_id"] for line in run[task]] for run in runs.values()] == [list(range(5))] * 2
    for task in names[:3]:
        assert [line["filtered_resps"] for line in runs["batched"][task]] == [
            line["filtered_resps"] for line in runs["pairs"][task]
        ]
    first = runs["batched"]["chartqa"][0]
    assert vlm.ask(first["input"], noise(0), max_new_tokens=16) in (first["filtered_resps"], *first["filtered_resps"])
    for line in runs["batched"]["arc_easy"] + runs["pairs"]["arc_easy"]:
        losses = [plain_loss(vlm, line["input"], option) for option in OPTIONS]
        assert [float(each[0]) for each in line["filtered_resps"]] == pytest.approx(losses, abs=1e-4)
        assert line["acc"] == (losses.index(min(losses)) == 1)


def test_the_likelier_option_wins_and_a_bare_llm_can_be_scored(tmp_path, monkeypatch, offline):
    vlm = VLM.from_backbones("tiny-llama", "tiny-siglip", "in-ct")
    folder = write_stand_ins(tmp_path / "tasks", only=["arc_easy"])
    monkeypatch.setattr(suites, "benchmarks", lambda *_: benchmarks().query("task == 'arc_easy'"))
    losses = [
        [plain_loss(vlm, f"Question: {'Which? ' * count}\nAnswer:", option) for option in OPTIONS]
        for count in range(1, 9)
    ]
    best = [each.index(min(each)) for each in losses]
    (folder / "arc_easy.yaml").write_text((folder / "arc_easy.yaml").read_text() + f"doc_to_target: {best[0]}\n")
    assert (
        main(
            ["eval", "tiny-llama", "--suite", "language", "--out", str(tmp_path / "out"), "--task-folder", str(folder)]
        )
        == 0
    )
    [row] = read_table(tmp_path / "out" / "scores.csv").to_dict("records")
    assert (row["paradigm"], row["score"]) == ("base-llm", best.count(best[0]) / 8)
    assert main(["eval", "tiny-llama", "--suite", "video", "--out", str(tmp_path / "other")]) == 2
    assert main(["eval", "tiny-llama", "scenes", "--limit", "1", "--out", str(tmp_path / "other")]) == 2


@pytest.mark.slow
def test_benchmarks_can_be_added_to_a_finished_study(tmp_path, monkeypatch):
    (words := tmp_path / "nltk" / "tokenizers" / "punkt").mkdir(parents=True)  # so that IFEval does not fetch it
    monkeypatch.setenv("NLTK_DATA", str(words.parent.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [
        "study",
        "smoke",
        "--paradigms",
        "lw-at",
        "--out",
        str(out := tmp_path / "out"),
        "--set",
        "stage2.steps=1",
    ]
    assert main(command) == 0
    before = snapshot(out / "lw-at" / "seed-0" / "model")
    assert (
        main(
            [*command, "suite=language", "suite_limit=1", f"task_folder={write_stand_ins(tmp_path / 'tasks', rows=2)}"]
        )
        == 0
    )
    ours = read_table(out / "tables" / "table-5.csv").query("source == 'ours'")
    assert ours["model"].tolist() == ["Base LLM"] * 4 + ["LW-AT"] * 4 and ours["status"].eq("partial").all()
    assert (
        snapshot(out / "lw-at" / "seed-0" / "model") == before
        and "published numbers" in (out / "report.html").read_text()
    )
