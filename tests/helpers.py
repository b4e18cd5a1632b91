import hashlib
import json
import socket
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from vlm_hidden_evo.data.samples import Media, Sample, conversation
from vlm_hidden_evo.train.engines import lone_engine
from vlm_hidden_evo.train.recipes import load_recipe

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def chat(*texts, images=(), frames=(), task="all"):
    """A sample from alternating user and assistant texts. `images` and `frames` are seeds."""
    messages = [(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    videos = [Media.of("video", [noise(seed) for seed in frames])] if frames else []
    return Sample("chat", conversation(messages, [Media.of("image", noise(seed)) for seed in images], videos), task)


def mixed_samples():
    return [
        chat("What?", "A cat", images=[1]),
        chat("No picture here", "Fine", "Sure?", "Yes"),
        chat("Is <image> like <image>?", "No", "And <image><image>?", "A bit", images=[2, 3, 4, 5]),
        chat("Which way?", "Left", frames=[6, 7, 8]),
        chat("No picture yet", "Go on", "Now <video> and <image>", "Seen", images=[9], frames=[10, 11]),
    ]


def logits_of(vlm, *samples):
    with torch.no_grad():
        return vlm(vlm.pack([vlm.prepare(sample) for sample in samples]))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)


def row(question="<image>\nWhat?", answer="A cat", **fields):
    return {**fields, "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def write_data(folder, images=6):
    """A LLaVA file with two questions for each image, two text-only rows and a multi-image row."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [row("One plus one?", "2"), row("Two plus two?", "4")]
    for index in range(images):
        noise(index).save(folder / f"{index}.png")
        rows += [row(f"<image>\n{text}", f"n{index}", id=index, image=f"{index}.png") for text in ("Which?", "Name?")]
    rows.append(row("<image><image>Alike?", "no", image=["0.png", "1.png"]))
    (folder / "data.json").write_text(json.dumps(rows))
    return folder / "data.json"


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def log_of(folder):
    return pd.read_json(folder / "log.jsonl", lines=True, precise_float=True)


def outcome(folder):
    """All that a run leaves, but for times and memory."""
    stages = {key: value for key, value in json.loads((folder / "manifest.json").read_text()).items() if "stage" in key}
    files = ["model/model.safetensors", "validation.csv", "skipped.jsonl"]
    return {
        "log": log_of(folder).drop(columns="seconds").to_dict("records"),
        "stages": {name: {**entry, "seconds": 0, "peak_memory": 0} for name, entry in stages.items()},
        **{
            name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files if (folder / name).exists()
        },
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_video(name, times, rotation=0):
    """Frame i is a grey of 8i with a white left edge, shown at `times[i]` milliseconds."""
    import av

    with av.open(name, "w", options={"movflags": "faststart"} if name.endswith("mp4") else {}) as video:
        track = video.add_stream("mpeg4", rate=25, width=64, height=32)
        track.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(times):
            pixels = np.full((32, 64, 3), 8 * index, np.uint8)
            pixels[:, :8] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            video.mux(track.encode(frame))
        video.mux(track.encode(None))
    if rotation:  # a phone's quarter turn clockwise, written into the track header's matrix
        content = bytearray(Path(name).read_bytes())
        at = content.index(b"tkhd") + 44
        content[at : at + 20] = np.array([0, 1 << 16, 0, -(1 << 16), 0], ">i4").tobytes()
        Path(name).write_bytes(content)
    return Media.of("video", name)


def engine_for(vlm, *changes):
    """For stage 2 of the smoke recipe."""
    return lone_engine(vlm, load_recipe("smoke", changes))


def gradients_of(engine, examples):
    """The loss of one step that changes no weight, and its clipped gradient as one vector."""
    found = []

    def keep(*_):
        found.append(torch.cat([weight.grad.flatten() for weight in engine.weights.values()]))

    with engine.optimizer.register_step_pre_hook(keep):
        loss, *_ = engine.step([examples], 1, sum(sum(example.supervised) for example in examples), rate=0)
    return torch.tensor(loss), found[0].cpu()
