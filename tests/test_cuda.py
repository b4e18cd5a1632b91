"""The whole product on one GPU. `test_attention.py` checks the flash kernels themselves."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, engine_for, gradients_of, log_of, mixed_samples, write_data
from torch._dynamo.utils import counters

from vlm_hidden_evo import VLM, probe
from vlm_hidden_evo.evaluate.scoring import evaluate
from vlm_hidden_evo.interventions import sweeps
from vlm_hidden_evo.model import fusing
from vlm_hidden_evo.model.stock import StockVLM, tiny_llava
from vlm_hidden_evo.train.features import FrozenEncoder, Shelf
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train

pytestmark = pytest.mark.cuda
PARADIGMS = ["in-ct", "lw-at", "lw-gc", "hybrid"]


def on_gpu(paradigm, **options):
    return VLM.from_backbones("tiny-qwen2", "tiny-siglip", paradigm, device="cuda", **options)


@pytest.mark.parametrize("paradigm", [*PARADIGMS, "in-ct-isolated"])
def test_training_follows_the_cpus(paradigm, tmp_path):
    losses = {}
    for device, precision in [("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "bf16")]:
        recipe = load_recipe("smoke", ["validations=1"], steps=3, precision=precision)
        train(recipe, paradigm, out := tmp_path / f"{device}-{precision}", device=device, progress=False)
        losses[device, precision] = log_of(out)["loss"]
    np.testing.assert_allclose(losses["cuda", "fp32"], losses["cpu", "fp32"], rtol=1e-3)
    np.testing.assert_allclose(losses["cuda", "bf16"], losses["cpu", "fp32"], rtol=2e-2)
    assert VLM.from_pretrained(out, device="cpu").device.type == "cpu"


@pytest.mark.parametrize("pipeline", ["square", "onevision"])
@pytest.mark.parametrize("encoder_lr", [0, 1e-4])
@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_a_step_waits_for_the_gpu_only_at_its_end(paradigm, encoder_lr, pipeline):
    vlm = on_gpu(paradigm, pipeline=pipeline)
    engine, examples = engine_for(vlm, f"stage2.encoder_lr={encoder_lr}"), list(map(vlm.prepare, mixed_samples()))
    gradients_of(engine, examples[:1])  # so that features are both found and missing
    with engine.optimizer.register_step_post_hook(lambda *_: torch.cuda.set_sync_debug_mode("default")):
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert engine.step([examples[:2], examples[2:]], 3, 20, rate=1)[0] > 0
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("paradigm", "recompute"), [("in-ct", False), ("hybrid", True)])
def test_compiled_steps_match_plain_ones_and_new_packs_compile_nothing(paradigm, recompute, monkeypatch):
    vlm = on_gpu(paradigm)
    engine = engine_for(vlm, "stage2.encoder_lr=1e-4", f"activation_checkpointing={recompute}")
    examples = list(map(vlm.prepare, mixed_samples()))
    packs, graphs = [examples, examples[2:4], examples[3:], examples * 9], []
    plain = [gradients_of(engine, pack) for pack in packs]
    monkeypatch.setattr(fusing, "worth_compiling", lambda rows: len(rows) > 1)
    for pack, expected in zip(packs, plain, strict=True):
        for ours, theirs in zip(gradients_of(engine, pack), expected, strict=True):
            assert (ours - theirs).norm() < 0.05 * theirs.norm()
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and len(set(graphs)) == 1


def test_a_miss_is_exactly_a_hit(tmp_path):
    vlm, pixels = on_gpu("in-ct"), torch.randint(256, (11, 3, 32, 32), dtype=torch.uint8)
    cached, bare = (FrozenEncoder(vlm, vlm.device, Shelf(tmp_path, limit)) for limit in (1e9, 0))
    with cached.encoder.register_forward_hook(lambda *_: torch.cuda._sleep(10**9)):  # the host runs ahead
        first = cached(pixels)
    cached.finish_writing()
    assert len(list(tmp_path.glob("*/*"))) == 11
    assert cached(pixels).equal(first) and bare(pixels[3:].flip(0)).equal(first[3:].flip(0))


@pytest.mark.parametrize("paradigm", [*PARADIGMS, "onevision", "stock"])
def test_answers_and_measures_are_the_cpus(paradigm, tmp_path):
    data, results = write_data(tmp_path, images=3), []
    for device in ("cpu", "cuda"):
        if paradigm == "stock":
            model, processor = tiny_llava()
            vlm = StockVLM(model.to(device), processor)
        else:
            vlm = on_gpu(paradigm.replace("onevision", "hybrid"), precision="fp32").to(device)
            vlm.use_images(replace(vlm.encoder.images, pipeline="onevision" if paradigm == "onevision" else "square"))
            for newline in vlm.paradigm.newlines.values():
                newline.data.fill_(0.1)
        found = probe(vlm, data, max_new_tokens=4, untrained=True, progress=False)
        answers = evaluate(vlm, data, max_new_tokens=4, progress=False).predictions["prediction"].tolist()
        results.append((answers, found.cka["cka"], found.fourier["delta_log_amplitude"], found.attention["mass"]))
    assert results[0][0] == results[1][0]
    for on_cpu, on_cuda in list(zip(*results, strict=True))[1:]:
        np.testing.assert_allclose(on_cuda.astype(float), on_cpu.astype(float), atol=2e-4)


@pytest.mark.parametrize("name", ["cut", "freeze", "filter", "mass", "shut"])
def test_interventions_move_the_logits_as_on_a_cpu(name):
    vlm, results = on_gpu("lw-gc" if name == "shut" else "hybrid", precision="fp32").requires_grad_(False), []
    for weight in [weight for name, weight in vlm.named_parameters() if name.endswith(("alpha", "beta"))]:
        weight.fill_(0.8)
    questions = [question for sample in mixed_samples() for question, _ in sample.questions()]
    donor = pd.DataFrame({"task": "all", "segment": "image", "layer": range(4), "mass": [0.7, 0.1, 0.4, 0.2]})
    trials = partial(sweeps.mass_trials, donor) if name == "mass" else getattr(sweeps, f"{name}_trials")
    for device in ("cpu", "cuda"):
        pack = vlm.to(device).pack(list(map(vlm.prepare, questions)))
        for trial in trials(vlm, questions):
            with trial.change():
                results.append(vlm(pack).cpu())
    torch.testing.assert_close(results[: len(results) // 2], results[len(results) // 2 :], atol=1e-3, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_compiled_steps_run_under_a_strategy_on_nccl(strategy, tmp_path):
    command = [sys.executable, ROOT / "tests" / "team_of_one.py", strategy, (tmp_path / "store").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
