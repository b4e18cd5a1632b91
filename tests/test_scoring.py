import numpy as np
import pytest
from helpers import chat

from vlm_hidden_evo import VLM
from vlm_hidden_evo.data.sources import load_samples, select_questions
from vlm_hidden_evo.evaluate.intervals import interval
from vlm_hidden_evo.evaluate.metrics import score
from vlm_hidden_evo.evaluate.scoring import blinded, evaluate


@pytest.mark.parametrize(
    ("metric", "prediction", "reference", "expected"),
    [
        ("exact", "  RED\tcar. ", "red car", 1),
        ("exact", "5", ".5", 0),
        ("exact", "1.5", "15", 0),
        ("exact", "", "?", 0),
        ("relaxed", "-104", "-100", 1),
        ("relaxed", "0.01", "0", 0),
        ("relaxed", "12%", "12", 0),
        ("relaxed", "NaN", "nan", 1),
        ("relaxed", "Yes.", "yes", 1),
    ],
)
def test_metrics(metric, prediction, reference, expected):
    assert score(metric, prediction, [reference]) == expected


@pytest.mark.parametrize("truth", [0.05, 0.5, 0.9])
def test_intervals_cover_the_truth_when_questions_share_images(truth):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        easiness = rng.beta(truth, 1 - truth, size=60).repeat(4)
        _, low, high = interval(rng.random(240) < easiness, np.arange(60).repeat(4))
        covered += low <= truth <= high
    assert 0.92 < covered / 400 < 0.99


def test_the_blind_control_never_shows_a_question_its_own_image():
    two_turns = [chat("A?", "a", "B?", "b", images=[seed], task=task) for task in "xy" for seed in range(3)]
    alone = [chat("Text", "t", task="x"), chat("Clip", "c", frames=[1, 2], task="x")]
    questions = [question for sample in two_turns + alone for question, _ in sample.questions()]
    *twins, text, clip = blinded(questions)
    assert text is None and clip is None
    for question, twin in zip(questions, twins, strict=False):
        assert twin.media in {other.media for other in questions if other.task == question.task} - {question.media}


def test_a_model_that_looks_scores_full_marks_and_chance_when_blind(monkeypatch):
    vlm, scenes = VLM.from_backbones("tiny-llama", "tiny-siglip", "in-ct"), load_samples("scenes")[:300]
    truth = {vlm.prepare(question).pixels.numpy().tobytes(): answer for question, answer in select_questions(scenes)}

    def oracle(prompts, max_new_tokens):
        return [vlm.tokenizer.encode(truth[prompt.pixels.numpy().tobytes()])[:max_new_tokens] for prompt in prompts]

    monkeypatch.setattr(vlm, "generate", oracle)
    scores = evaluate(vlm, scenes, progress=False).scores.set_index("task")
    assert scores["score"].eq(1).all() and scores["n"].eq(60).all() and scores["low"].between(0.9, 0.99).all()
    for task, chance in (("multi-image", 0.5), ("video", 0.25)):
        assert scores.loc[task, "blind_low"] < chance < scores.loc[task, "blind_high"]
