"""lmms-eval's own tasks for all of the paper's benchmarks, each pointed at a few local rows.

In every row the right answer is "B", unless it has an `oracle` field.
"""

from pathlib import Path

import datasets
import lmms_eval
import yaml
from helpers import noise, write_video

STOCK = Path(lmms_eval.__file__).parent / "tasks"
OPTIONS = ["cat", "dog", "owl", "elk"]
MLVU = ["anomaly_reco", "count", "ego", "needle", "order", "plotQA", "topic_reasoning"]
INTERLEAVED = {
    "in_domain": (
        "in_domain",
        ["IEdit", "VISION", "NLVR2_Mantis", "RAVEN", "QBench", "Spot-the-Diff", "WebQA", "VIST"],
    ),
    "out_domain": ("out_of_domain", ["BLINK", "Mantis", "MathVerse", "SciVerse"]),
    "multi_view": ("multi_view_in_domain", ["ScanQA", "ALFRED", "nuscenes"]),
}


def tasks(video):
    """For each task: its stock file, and what makes its row `index`, beside a question and the answer "B"."""

    def image(index, **fields):
        return {"image": noise(index), "question_id": index, **fields}

    def clip(**fields):
        return {"video": video, "question_id": 0, **fields}

    def interleaved(groups):
        pictures = {
            "image_0": noise(0),
            "image_1": noise(1),
            "question": "<image> or <image>?",
            "conversations": "Which?",
        }
        return lambda index: (
            pictures | {"sample_id": index, "sub_task": groups[index % len(groups)], "question_type": "multi-choice"}
        )

    cv_bench = {
        "answer": "(B)",
        "choices": OPTIONS,
        "idx": 0,
        "prompt": "Which?",
        "source": "COCO",
        "task": "Count",
        "type": "2D",
    }
    mmbench = dict(zip("ABCD", OPTIONS, strict=True)) | dict.fromkeys(
        ["category", "L2-category", "hint", "source", "split"], "x"
    )
    seed = {f"choice_{letter}": text for letter, text in zip("abcd", OPTIONS, strict=True)}
    videomme = {
        "videoID": "v",
        "duration": "short",
        "domain": "Knowledge",
        "sub_category": "Law",
        "task_type": "OCR Problems",
    }
    long_video = {f"option{index}": text for index, text in enumerate([*OPTIONS, "N/A"])}
    long_video |= {"correct_choice": 1, "duration_group": 15, "question_category": "x"}
    muir = {"options": OPTIONS, "task": "x", "idx": 0, "image_relation": "x", "image_type": "x"}
    arc = {"choices": {"label": list("ABCD"), "text": OPTIONS}, "answerKey": "B"}
    ifeval = {
        "prompt": "No commas.",
        "key": 0,
        "instruction_id_list": ["punctuation:no_comma"],
        "kwargs": [{"unused": None}],
    }
    return {
        "mme": ("mme/mme", lambda index: image(index // 2, answer="Yes", oracle="Yes", category="color")),
        "mmbench_en_dev_static": (
            "mmbench/mmbench_en_dev_static",
            lambda index: image(index, **mmbench) | {"index": index},
        ),
        "seedbench": (
            "seedbench/seedbench",
            lambda index: (
                seed | {"image": [noise(index)], "question_id": index, "data_type": ["image", "video"][index % 2]}
            ),
        ),
        "gqa": ("gqa/gqa", image),
        "scienceqa_img": ("scienceqa/scienceqa_img", lambda index: image(index, choices=OPTIONS, answer=1, hint="")),
        "mmmu_val": (
            "mmmu/mmmu_val",
            lambda index: {
                "id": f"validation_Art_{index}",
                "question": "<image 1>?",
                "image_1": noise(index),
                "options": str(OPTIONS),
                "question_type": "multiple-choice",
            },
        ),
        "ai2d": ("ai2d/ai2d", lambda index: image(index, options=OPTIONS, answer="1")),
        "realworldqa": ("realworldqa/realworldqa", image),
        "cv_bench_2d": ("cv_bench/cv_bench_2d", lambda index: image(index, **cv_bench)),
        "cv_bench_3d": ("cv_bench/cv_bench_3d", lambda index: image(index, **cv_bench)),
        "chartqa": ("chartqa/chartqa", lambda index: image(index, type="human_test", question="Which? " * (index + 1))),
        "textvqa_val": ("textvqa/textvqa_val", lambda index: image(index, answers=["B"] * 10)),
        "ocrbench": ("ocrbench/ocrbench", lambda index: image(index, dataset="x", question_type="Doc-oriented VQA")),
        "docvqa_val": ("docvqa/docvqa_val", lambda index: image(index, answers=["B", "bee"])),
        "egoschema_subset": (
            "egoschema/egoschema_subset",
            lambda index: clip(
                video_idx="v",
                answer="1",
                option=[f"{letter}. {text}" for letter, text in zip("ABCDE", [*OPTIONS, "yak"], strict=True)],
            ),
        ),
        "mlvu_dev": ("mlvu/mlvu_dev", lambda index: clip(task_type=MLVU[index % 7])),
        "videomme": ("videomme/videomme", lambda index: clip(options=OPTIONS, **videomme)),
        "longvideobench_val_v": (
            "longvideobench/longvideobench_val_v",
            lambda index: clip(id=str(index), **long_video),
        ),
        "nextqa_mc_test": (
            "nextqa/nextqa_mc_test",
            lambda index: clip(answer=1, **{f"a{at}": text for at, text in enumerate([*OPTIONS, "yak"])}),
        ),
        **{
            f"llava_interleave_bench_{name}": (f"llava_interleave_bench/{file}", interleaved(groups))
            for name, (file, groups) in INTERLEAVED.items()
        },
        "muirbench": ("muirbench/muirbench", lambda index: muir | {"image_list": [noise(index), noise(9)]}),
        "hellaswag": (
            "hellaswag/hellaswag",
            lambda index: {"activity_label": "x", "ctx_a": "See", "ctx_b": "the", "endings": OPTIONS, "label": "1"},
        ),
        "ifeval": ("ifeval/ifeval", lambda index: ifeval),
        "arc_easy": ("arc/arc_easy", lambda index: arc | {"question": "Which? " * (index + 1)}),
        "arc_challenge": ("arc/arc_challenge", lambda index: arc),
        **{
            path.stem: (f"mmlu/default/{path.stem}", lambda index: {"choices": OPTIONS, "answer": 1})
            for path in STOCK.glob("mmlu/default/mmlu_*.yaml")
        },
    }


def write_stand_ins(folder, prefix="", only=None, rows=8):
    folder.mkdir(parents=True, exist_ok=True)
    video = write_video(str(folder / "clip.mp4"), range(0, 400, 40)).name
    for name, (stock, make) in tasks(video).items():
        if only is None or name in only:
            table = datasets.Dataset.from_list(
                [{"question": "Which?", "answer": "B", **make(index)} for index in range(rows)]
            )
            datasets.DatasetDict(test=table).save_to_disk(folder / f"{name}-rows")
            own = {"include": str(STOCK / f"{stock}.yaml"), "task": prefix + name, "test_split": "test"}
            own |= dict.fromkeys(
                ["dataset_name", "training_split", "validation_split", "fewshot_split", "fewshot_config"]
            )
            own |= {"dataset_path": str(folder / f"{name}-rows"), "dataset_kwargs": {"load_from_disk": True}}
            own |= {"doc_to_visual": "video"} if "video" in table.column_names else {}
            own |= {"process_docs": None} if name == "gqa" else {}  # it would download the images
            own |= {"tag": yaml.safe_load((STOCK / f"{stock}.yaml").read_text())["tag"]} if "mmlu" in name else {}
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(own))
    return folder
