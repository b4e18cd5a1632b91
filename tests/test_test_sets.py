"""Users' own test sets: tables, marking for each row, and marking again."""

import json
from pathlib import Path

import pytest
from helpers import noise, row

from vlm_hidden_evo import VLM
from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data.records import write_llava
from vlm_hidden_evo.data.sources import load_samples, select_questions
from vlm_hidden_evo.errors import InputError
from vlm_hidden_evo.tables import read_table

CLEAN = 'image,question,answer\n0.png,"Cats, or dogs?",NA\n1.png,How many?,007\n'


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        noise(index).save(f"{index}.png")


def read(content, name="test.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(load_samples(name))


def questions(samples):
    return [
        (sample.turns, sample.marking.references or (sample.turns[-1].text,), sample.marking.choices)
        for sample in samples
    ]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "test.CSV"),
        ("Image Path;QUESTION; Answer \n0.png;Cats, or dogs?;NA\n;;\n\n1.png;How many?;007", "test.csv"),
        ("My questions, 2027\nsep=,\n\n" + CLEAN, "test.csv"),
        ("answer\tquestion\timage\t\nNA\tCats, or dogs?\t0.png\t\n007\tHow many?\t1.png\n", "test.tsv"),
        (',image, question, answers, notes\n0, 0.png, "Cats, or dogs?", NA, x\n1, 1.png, How many?, 007\n', "test.csv"),
        (
            json.dumps(
                [
                    {"Image_Path": "0.png", "query": "Cats, or dogs?", "answer": "NA"},
                    row("How many?", "007", image_path="1.png"),
                ]
            ),
            "test.json",
        ),
    ],
)
def test_a_table_as_people_save_it(content, name):
    assert questions(read(content, name)) == questions(read(CLEAN, "clean.csv"))
    assert [sample.turns[-1].text for sample in read(CLEAN)] == ["NA", "007"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,q,a\n0.png,Hi,Yes\n", "no header with the columns"),
        (CLEAN.replace('"Cats, or dogs?"', "Cats, or dogs?"), "row 0: it has 4 cells under 3 headings"),
        (CLEAN.replace('dogs?"', "dogs?"), "unclosed quote"),
        (CLEAN.replace("007", ""), "row 1: the question or its answer is empty"),
        (CLEAN.replace("NA", "é").encode("cp1252"), "CSV UTF-8"),
        ("question,answer,Answer\nHi,a,b", "two columns for `answer`"),
        ("question;answer\nHow many?;1,234", "decimal or a thousands comma"),
        ("question,answer,choices\nWhich?,1,cat|dog", "letter or the text of exactly one"),
        ("question,answer,option_1,option_2,option_3\nWhich?,B,x,,y", "choice 2 is blank"),
        ("question,answer,A,B,C,D\nWhich?,B,x,y,,z", "choice 3 is blank"),
        ("Photo,question,answer\n0.png,Which?,x", "names a file under 'photo'"),
        ("question,answer,choices\nWhich?,A,B|A", "exactly one"),
        ('question,answer,choices\nWhich?,cat,"cat, dog"', "part them with"),
    ],
)
def test_an_ambiguous_table_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "references"),
    [
        ("question,answers\nQ,cat | kitten", ("cat", "kitten")),
        ("question,answer\nQ,\"['cat', 'kitten']\"", ("cat", "kitten")),
        ("question,answer 1,answer 2,answer 3\nQ,cat,kitten,", ("cat", "kitten")),
        ('question,answer\nQ,"[2014, 2016]"', ("[2014, 2016]",)),
        ("question,answer\nQ,a|b", ("a|b",)),
        ("question;answer\nQ;12,5", ("12.5", "12,5")),
        ('question\tanswer\n"Q" is?\t5" disk', ('5" disk',)),
    ],
)
def test_several_references(content, references):
    assert read(content)[0].marking.references == references


def test_choices_in_any_spelling_and_through_a_held_out_file(tmp_path):
    spellings = [
        "question,answer,choices\nWhich?,dog,cat|dog",
        "question,A,B,C,answer\nWhich?,cat,dog,,b",
        "question,options,answer\nWhich?,\"['cat', 'dog']\",(B)",
    ]
    first, *others = [read(text) for text in spellings]
    assert (
        others == [first] * 2
        and first[0].turns[0].text.startswith("Which?\nA. cat\nB. dog\nAnswer with")
        and first[0].turns[1].text == "B"
    )
    write_llava(first, tmp_path / "copy.jsonl")
    assert list(load_samples("copy.jsonl")) == first


def test_each_row_is_marked_its_own_way_and_a_new_metric_needs_no_model(monkeypatch, capsys):
    rows = [
        {"image": "0.png", "question": "Say?", "answers": ["dog", "cat"], "task": "words"},
        row("Say?", ["kitten", "is a cat"], image="1.png", task="words"),
        {"image": "0.png", "question": "Which?", "answer": "B", "choices": ["dog", "It is a cat"], "task": "picks"},
        {
            "question": "Say?",
            "answers": [{"answer": "it is cat"}] * 3 + [{"answer": "no"}] * 7,
            "metric": "VQA",
            "task": "picks",
        },
    ]
    Path("test.json").write_text(json.dumps(rows))
    VLM.from_backbones("tiny-llama", "tiny-siglip", "lw-at").save_pretrained("model")
    with monkeypatch.context() as patch:
        patch.setattr(VLM, "generate", lambda vlm, prompts, _: [vlm.tokenizer.encode("It is a cat.")] * len(prompts))
        assert main("eval model test.json --out out".split()) == 0

    def scores():
        return {(each.task, each.metric): each.score for each in read_table(Path("out/scores.csv")).itertuples()}

    assert scores() == {("words", "exact"): 0, ("picks", "choice"): 1, ("picks", "vqa"): 0.9}
    predictions = Path("out/predictions.jsonl").read_bytes()
    monkeypatch.delattr(VLM, "from_pretrained")
    assert main("eval model test.json --out out --metric contains".split()) == 0
    assert scores()["words", "contains"] == 1 and Path("out/predictions.jsonl").read_bytes() == predictions
    Path("test.json").write_text(json.dumps([*rows[:3], rows[3] | {"metric": "anls"}]))
    assert main("eval model test.json --out out".split()) == 0 and scores()["picks", "anls"] == 0.75
    assert (
        main("eval model test.json --out out --metric vqa".split()) == 2
        and "needs at least four" in capsys.readouterr().err
    )
    assert scores()["picks", "anls"] == 0.75


def test_a_conversation_is_trained_as_typed_and_asked_with_its_options():
    [sample] = read(json.dumps([row("Which? <image>", "dog", image="0.png", choices=["cat", "dog"])]), "test.json")
    [(question, _)] = select_questions([sample])
    assert (
        sample.turns[0].text == "Which?"
        and "\nA. cat\nB. dog\n" in question.turns[0].text
        and question.media == sample.media
    )


def test_another_file_of_the_same_name_and_size_is_another_test(capsys):
    VLM.from_backbones("tiny-llama", "tiny-siglip", "lw-at").save_pretrained("model")
    for seed, folder in enumerate(["red", "blue"]):
        Path(folder).mkdir()
        noise(seed).save(f"{folder}/0.bmp")
    for folder, status in (("red", 0), ("blue", 2)):
        Path("test.json").write_text(json.dumps([row(image="0.png"), row(image=f"{folder}/0.bmp")]))
        assert main("eval model test.json --out out --max-new-tokens 1".split()) == status
        assert main("train smoke --paradigm in-ct --data test.json --steps 1 --out run".split()) == status
    assert "the first to differ is row 1" in capsys.readouterr().err
