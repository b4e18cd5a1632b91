"""Runs of `train` in forked processes, which start in milliseconds. Run as a script, by the tests.

Each entry of the JSON plan is a run: `out`, `paradigm`, `changes`, `data`, `processes`, and `kills`, a list of moments
at which an attempt is ended by SIGKILL. A moment is a number of lines in the log, or "saving".
"""

import json
import multiprocessing
import os
import random
import socket
import sys
import time
from pathlib import Path

import deepspeed  # noqa: F401 (once here, and not in each fork)
from helpers import free_port

from vlm_hidden_evo import VLM
from vlm_hidden_evo.train.recipes import load_recipe
from vlm_hidden_evo.train.run import train


def work(run, rank, port, moment):
    if moment == "saving":  # a slow disk, so that the kill lands in time
        os.fsync = lambda _: time.sleep(0.1)
    if (size := run.get("processes", 1)) > 1:  # what torchrun sets
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    train(
        load_recipe("smoke", run["changes"], data=run["data"]),
        run["paradigm"],
        run["out"],
        device="cpu",
        progress=False,
    )


def attempt(run, moment=None):
    """Returns the stage at the kill, and whether a checkpoint was half written."""
    fork, port, out = multiprocessing.get_context("fork"), free_port(), Path(run["out"])
    workers = [fork.Process(target=work, args=(run, rank, port, moment)) for rank in range(run.get("processes", 1))]
    stale, log = {path.stat().st_ctime_ns for path in out.glob("checkpoints/*.partial")}, out / "log.jsonl"
    for worker in workers:
        worker.start()
    while moment is not None and workers[0].is_alive():
        try:
            if moment == "saving":
                if {path.stat().st_ctime_ns for path in out.glob("checkpoints/*.partial")} - stale:
                    break
            elif log.read_text().count("\n") >= moment:
                time.sleep(random.uniform(0, 0.05))
                break
        except FileNotFoundError:
            pass
        time.sleep(0.0002)
    for worker in workers if moment is not None else ():
        worker.kill()
    for worker in workers:
        worker.join()
    assert {worker.exitcode for worker in workers} <= ({0} if moment is None else {-9, 0, 1}), run
    return 1 + ('"stage": 2' in log.read_text()), any(out.glob("checkpoints/*.partial"))


if __name__ == "__main__":
    random.seed(0)
    VLM.without_weights("tiny-qwen2", "tiny-siglip", "in-ct", None)  # imports the backbones' code
    kills = []
    for run in json.loads(sys.argv[1]):
        kills += [attempt(run, moment) for moment in run.get("kills", [])]
        if run.get("finish", True):
            attempt(run)
    print(json.dumps(kills))
