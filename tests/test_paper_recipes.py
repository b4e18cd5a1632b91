"""The paper's recipes, on tiny backbones and on files laid out like the real ones."""

import io
import json
from pathlib import Path

import datasets
import pytest
from helpers import log_of, noise, row, write_video
from transformers import AutoConfig

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.prompts import byte_tokenizer
from vlm_hidden_evo.train.estimate import estimate
from vlm_hidden_evo.train.recipes import load_recipe, variants_of
from vlm_hidden_evo.train.run import train

NEXT = [
    "coco/train2017",
    "gqa/images",
    "vg/VG_100K",
    "ocr_vqa/images",
    "docvqa",
    "ai2d",
    "chartqa",
    "dvqa",
    "synthdog-en",
]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows, indent=2))


def pictured(root, name, size=(40, 30)):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    noise(len(name), size).save(root / name)
    return name


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The changes that scale a paper recipe down."""
    root = tmp_path_factory.mktemp("llava")
    captions = [
        row("Describe.\n<image>", image=pictured(root / "LLaVA-Pretrain/images", f"00000/{index}.jpg"))
        for index in range(6)
    ]
    write(root / "LLaVA-Pretrain/blip_laion_cc_sbu_558k.json", captions)
    raw = root / "LLaVA-NeXT-Data/llava_next_raw_format"
    rows = [row(image=pictured(raw, f"{folder}/{index}.jpg", (90, 40))) for index in range(2) for folder in NEXT]
    write(raw / "llava_next_raw_format_processed.json", [*rows, row("Hi", "Hello")])
    pair = [pictured(root / "M4-Instruct-Data", f"nlvr2/{index}.png") for index in range(2)]
    write(
        root / "M4-Instruct-Data/m4_instruct_annotations.json",
        [row("<image><image>\nAlike?", image=pair, metadata={"dataset": "nlvr2"})],
    )
    for part in load_recipe("paper-0.5b-onevision", data_root=root).stage2.data:
        if "LLaVA-Video" in part.path:
            write(path := Path(part.path), [row(video="academic_source/clip.mp4")])
            (path.parent / "academic_source").mkdir(exist_ok=True)
            write_video(str(path.parent / "academic_source/clip.mp4"), range(0, 1200, 40))
        elif "OneVision" in part.path:
            noise(0).save(content := io.BytesIO(), "png")
            own = (
                row("Hi", image=None)
                if "magpie" in part.path
                else row(image={"bytes": content.getvalue(), "path": None})
            )
            table = datasets.Dataset.from_list([own]).cast_column("image", datasets.Image())
            table.to_parquet(Path(part.path, "train-00000-of-00001.parquet"))
    return [f"data_root={root}", "llm=tiny-qwen2", "vision=tiny-siglip", "stage1.batch_size=4", "stage2.batch_size=16"]


def test_the_recipes_are_the_papers():
    base, paper = load_recipe("paper-0.5b"), variants_of(load_recipe("paper"))
    assert base.stage1.rates == {"connector": 1e-3} and base.stage2.rates == {
        "connector": 1e-5,
        "llm": 1e-5,
        "encoder": 2e-6,
    }
    for stage in base.stages.values():
        assert (stage.batch_size, stage.steps, stage.warmup, stage.weight_decay) == (256, None, 0.03, 0)
    names = {"": "paper-0.5b", "3b": "paper-3b", "500k": "paper-0.5b-500k", "onevision": "paper-0.5b-onevision"}
    assert paper == {variant: load_recipe(name) for variant, name in names.items()}


@pytest.mark.parametrize(
    ("name", "samples"),
    [("paper-0.5b", 19), ("paper-3b", 19), ("paper-0.5b-500k", 7), ("paper-0.5b-onevision", 10 + 3 + 66)],
)
def test_each_runs_scaled_down_and_its_dry_run_foretells_it(tiny, tmp_path, name, samples):
    recipe = load_recipe(name, tiny, paradigms=["hybrid"])
    train(recipe, "hybrid", tmp_path, device="cpu")
    assert log_of(tmp_path).groupby("stage")["samples"].sum().tolist() == [6, samples]
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for foretold in estimate(recipe).to_dict("records"):
        entry = manifest[f"stage{foretold['stage']}"]
        assert (foretold["steps"], foretold["samples"], foretold["trained"]) == (
            entry["steps"],
            entry["samples"],
            entry["trained_parameters"],
        )
        assert foretold["FLOPs"] == pytest.approx(sum(entry["flops"].values()), rel=0.1)


def test_a_dry_run_at_the_papers_size_needs_no_weights(tiny, tmp_path, capsys):
    qwen = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
    qwen |= {"num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
    so400m = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    AutoConfig.for_model("qwen2", **qwen).save_pretrained(tmp_path / "llm")
    AutoConfig.for_model("siglip_vision_model", image_size=384, patch_size=14, **so400m).save_pretrained(
        tmp_path / "vision"
    )
    byte_tokenizer().save_pretrained(tmp_path / "llm")
    changes = [tiny[0], f"llm={tmp_path / 'llm'}", f"vision={tmp_path / 'vision'}"]
    assert (
        main(
            [
                "study",
                "paper-0.5b",
                "--dry-run",
                "--paradigms",
                "in-ct",
                "--processes",
                "8",
                "--out",
                str(tmp_path / "out"),
                "--set",
                *changes,
            ]
        )
        == 0
    )
    first_stage = capsys.readouterr().out.splitlines()[1].split()
    assert first_stage[:4] == ["in-ct", "1", "1", "6"] and first_stage[6] == f"{1152 * 896 + 896 * 896 + 2 * 896:,}"
    assert int(first_stage[4].replace(",", "")) > 6 * 729 and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_whole_paper_runs_as_one_study(tiny, tmp_path):
    changes = [*tiny, "variants.3b.llm=tiny-llama", "probe_new_tokens=2"]
    assert main(["check", "--recipe", "paper-0.5b-500k", "--set", *tiny]) == 0
    assert main(["study", "paper", "--paradigms", "lw-at", "--out", str(tmp_path), "--set", *changes]) == 0
    assert [path.name for path in tmp_path.glob("stage1*/*")] == ["lw-at-seed-0"]
    variants = {line.split(",")[0] for line in (tmp_path / "scores.csv").read_text().splitlines()[1:]}
    assert variants == {"lw-at", "lw-at+3b", "lw-at+500k", "lw-at+onevision"}
