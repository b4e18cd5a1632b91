"""Our metrics against lmms-eval's, on generated cases. The deliberate differences are listed in docs/scoring.md."""

from random import Random

import pytest
from lmms_eval.api.metrics import anls, exact_match_hf_evaluate
from lmms_eval.tasks._task_utils.mcq_extract import extract_mcq_answer
from lmms_eval.tasks._task_utils.vqa_eval_metric import EvalAIAnswerProcessor
from lmms_eval.tasks.chartqa.utils import relaxed_correctness
from lmms_eval.tasks.ocrbench.utils import ocrbench_process_results
from lmms_eval.tasks.textvqa.utils import textvqa_process_results

from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.evaluate.metrics import score
from vlm_hidden_evo.evaluate.vqa import vqa_normalise

WORDS = ["cat", "Cat", "DOG", "red", "é", "猫", "2", "two", "the", "a", "10", "none"]
MARKS = [
    *WORDS,
    "3.5",
    "1,000",
    "it's",
    "dont",
    "don't",
    "ＡＢ",
    "ab",
    "x-ray",
    "(b)",
    "-",
    ",",
    ".",
    "?",
    "\n",
    "\t",
    "/",
    "ß",
]
CASES = 5000


def phrase(rng, words):
    return "".join(rng.choice(words) + rng.choice([" ", " ", " ", ""]) for _ in range(rng.randint(1, 3))).strip() or "x"


def near(rng, text, words):
    return rng.choice(
        [
            text,
            text.upper(),
            text[1:],
            f"{text} {phrase(rng, words)}",
            f"{phrase(rng, words)}{text}",
            phrase(rng, words),
        ]
    ).strip()


def agree(metric, theirs, cases):
    marks = [(score(metric, *case), float(theirs(*case)), case) for case in cases]
    assert not [each for each in marks if each[0] != pytest.approx(each[1])]
    assert 0.1 < sum(ours > 0 for ours, *_ in marks) / len(marks) < 0.9  # both outcomes are well tried


def text_cases(words, references):
    rng = Random(0)
    for _ in range(CASES):
        truth = phrase(rng, words)
        yield near(rng, truth, words), [truth] + [near(rng, truth, words) or "x" for _ in range(references - 1)]


def test_exact():
    agree(
        "exact",
        lambda said, truths: exact_match_hf_evaluate([said], truths, ignore_case=True)["exact_match"],
        text_cases(WORDS, 1),
    )


def test_contains():
    def theirs(said, truths):
        return ocrbench_process_results({"answer": truths, "dataset": "x", "question_type": "x"}, [said])[
            "ocrbench_accuracy"
        ]["score"]

    agree("contains", theirs, text_cases(MARKS, 2))


def test_anls():
    agree("anls", lambda said, truths: anls(truths, [said])["anls"], text_cases(MARKS, 2))


def test_vqa():
    agree(
        "vqa",
        lambda said, truths: textvqa_process_results({"answers": list(truths), "question_id": 0}, [said])[
            "exact_match"
        ],
        text_cases(MARKS, 10),
    )
    processor, pairs = EvalAIAnswerProcessor(), EvalAIAnswerProcessor.CONTRACTIONS.items()
    assert [vqa_normalise(one) == vqa_normalise(other) for one, other in pairs] == [
        processor(one) == processor(other) for one, other in pairs
    ]


def test_relaxed():
    rng, cases = Random(0), list(text_cases(WORDS[:6], 1))
    for _ in range(CASES):
        truth = rng.choice([-1, 1]) * rng.randint(1, 2000) / rng.choice([1, 10, 1000])
        said = truth * rng.choice([1, 0.95, 1.05, rng.uniform(0.88, 1.12)])
        spell = [f"{value:g}" if rng.random() < 0.7 else f"{100 * value:g}%" for value in (said, truth)]
        cases.append((spell[0], spell[1:]))
    agree("relaxed", lambda said, truths: relaxed_correctness(said, truths[0]), cases)


def test_choice():
    forms = [
        "{}",
        "({})",
        "{}.",
        "{})",
        "**{}**",
        "[{}]",
        '"{}"',
        "{}. red",
        "({}) the cat",
        "{}: red",
        "Answer: {}",
        "Option {}",
    ]
    forms += [
        "The answer is {}.",
        "The correct answer is ({}).",
        "I choose {}",
        "My answer is **{}**",
        "It is red, so the answer is {}",
    ]
    rng = Random(0)
    cases = [
        (rng.choice(["", " ", "\n"]) + rng.choice(forms).format(rng.choice("ABCD")), [rng.choice("ABCD")])
        for _ in range(CASES)
    ]
    agree("choice", lambda said, truths: extract_mcq_answer(said, list("ABCD")) == truths[0], cases)


@pytest.mark.parametrize(
    ("metric", "said", "truth", "ours", "theirs"),
    [
        (
            "exact",
            "a  cat.",
            "a cat",
            1,
            lambda said, truth: exact_match_hf_evaluate([said], [truth], ignore_case=True)["exact_match"],
        ),
        (
            "exact",
            "15",
            "1.5",
            0,
            lambda said, truth: exact_match_hf_evaluate([said], [truth], ignore_punctuation=True)["exact_match"],
        ),
        ("relaxed", "Yes.", "yes", 1, relaxed_correctness),
        ("relaxed", "3.5.", "3.5", 1, relaxed_correctness),
        ("relaxed", "0.0", "0", 1, relaxed_correctness),
        ("relaxed", "nan", "nan", 1, relaxed_correctness),
        ("choice", "b", "B", 1, lambda said, truth: extract_mcq_answer(said) == truth),
        ("choice", "A cat is shown", "A", 0, lambda said, truth: extract_mcq_answer(said) == truth),
        ("choice", "A or B", "A", 0, lambda said, truth: extract_mcq_answer(said) == truth),
        ("choice", "Can't tell", "C", 0, lambda said, truth: extract_mcq_answer(said) == truth),
    ],
)
def test_deliberate_differences(metric, said, truth, ours, theirs):
    assert score(metric, said, truth) == ours != theirs(said, truth)


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *[
            (reply, "A")
            for reply in [
                "a",
                "A.",
                "A) cat",
                "The answer is A because it purrs.",
                "Answer:\nA",
                "answer: (a)",
                "A\nIt purrs.",
            ]
        ],
        *[
            (reply, "B")
            for reply in [
                "B is correct.",
                "Not (A). The answer is B.",
                "<answer>B</answer>",
                "Ｂ",
                "It's option B, a dog.",
            ]
        ],
        *[
            (reply, None)
            for reply in [
                "",
                "The answer is a cat.",
                "The answer is A or B.",
                "(A) or (B)",
                "I",
                "AB",
                "A and C",
                "B-52",
            ]
        ],
    ],
)
def test_a_choice_is_read_and_never_guessed(reply, letter):
    assert [each for each in "ABCD" if score("choice", reply, each)] == [letter] * bool(letter)


def test_a_reference_that_is_no_letter_is_an_error():
    with pytest.raises(InputError, match="needs a letter"):
        score("choice", "A", "the cat")
