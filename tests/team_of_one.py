"""Three compiled steps under DDP or FSDP2 on one GPU, beside plain ones. NCCL lets no two processes share a GPU."""

import os
import sys

import torch
from accelerate import Accelerator
from helpers import mixed_samples
from torch._dynamo.utils import counters

from vlm_hidden_evo import VLM
from vlm_hidden_evo.model import fusing
from vlm_hidden_evo.train.engines import start_engine, thaw
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.team import Team, _plugins

if __name__ == "__main__":
    strategy, meeting = sys.argv[1:]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("nccl", meeting, world_size=1, rank=0)
    accelerator, results = Accelerator(**_plugins(strategy, on_cpu=False)), []
    stage = load_recipe("smoke", ["stage2.encoder_lr=1e-4"]).stage2
    for name in ("single", strategy):
        vlm = VLM.from_backbones("tiny-qwen2", "tiny-siglip", "hybrid", device="cuda")
        thaw(vlm, stage, 2, recompute=True)
        engine = start_engine(Team(accelerator, name, accelerator.device), vlm, stage, 0, None)
        if name == strategy:
            fusing.worth_compiling = lambda rows: len(rows) > 1
        examples = list(map(vlm.prepare, mixed_samples()))
        results.append([engine.step([examples[:3], examples[3:]], 2, 40, rate=0.1)[:2] for _ in range(3)])
    torch.testing.assert_close(*map(torch.tensor, results), rtol=0.03, atol=0)
    assert 0 < counters["stats"]["unique_graphs"] <= 5, counters["stats"]
    torch.distributed.destroy_process_group()
