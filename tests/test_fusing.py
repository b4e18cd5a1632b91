"""Compiled steps give what plain ones do. `test_cuda.py` has the real thing; here a CPU stands in."""

from functools import cache, partial

import pytest
import torch
from helpers import engine_for, gradients_of, mixed_samples
from torch.utils.flop_counter import FlopCounterMode

from vlm_hidden_evo import VLM
from vlm_hidden_evo.model import decoder, fusing
from vlm_hidden_evo.train.manifest import counting_flops


@pytest.fixture
def graphs(monkeypatch):
    """Makes a CPU trace what a GPU would compile, and lists the graphs."""
    found = []
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: found.append(1) or graph))
    monkeypatch.setattr(fusing, "_compiled", cache(fusing._compiled.__wrapped__))
    monkeypatch.setattr(fusing, "worth_compiling", lambda rows: len(rows) > 1)
    return found


@pytest.mark.parametrize(("paradigm", "recompute"), [("in-ct", False), ("hybrid", True), ("lw-gc", False)])
def test_four_graphs_serve_all_layers_and_packs(paradigm, recompute, graphs, monkeypatch):
    vlm = VLM.from_backbones("tiny-qwen2", "tiny-siglip", paradigm, device="cpu")
    engine = engine_for(vlm, "stage2.encoder_lr=1e-4", f"activation_checkpointing={recompute}")
    examples = list(map(vlm.prepare, mixed_samples()))
    monkeypatch.setattr(decoder, "MOST_LOGITS", 258 * 8)
    packs = [examples, examples[2:4], examples[3:], examples[:3]]
    compiled = [gradients_of(engine, pack) for pack in packs]
    assert len(graphs) == 4
    monkeypatch.setattr(fusing, "worth_compiling", lambda _: False)
    torch.testing.assert_close(compiled, [gradients_of(engine, pack) for pack in packs], atol=1e-5, rtol=1e-4)


def test_answering_is_never_compiled(graphs):
    assert VLM.from_backbones("tiny-llama", "tiny-siglip", "in-ct", device="cpu").ask("What?", max_new_tokens=9)
    assert not graphs


def test_a_missing_compiler_is_named_and_not_fatal(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda *_: open("no-such-compiler")))  # noqa: SIM115
    with pytest.warns(UserWarning, match="Training will be slower"):
        assert not fusing.can_compile.__wrapped__(torch.device("cpu"))


def test_flops_are_those_that_pytorch_counts_for_linear_layers(vlm):
    pack = vlm.pack(list(map(vlm.prepare, mixed_samples())))
    with FlopCounterMode(display=False) as theirs:
        with counting_flops(vlm) as ours:
            loss = vlm(pack, *pack.targets())
        loss.backward()
    counts = theirs.get_flop_counts()["Global"]
    assert ours.total() == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
