"""Data as people keep it: spellings of a row, containers, mixtures, and `vlm-evo check`."""

import base64
import json
import os
import unicodedata
from collections import Counter

import datasets
import pandas as pd
import pytest
from helpers import noise, row, write_data, write_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vlm_hidden_evo.cli import main
from vlm_hidden_evo.data import files, media
from vlm_hidden_evo.data.media import read_pictures
from vlm_hidden_evo.data.mixtures import open_mixture
from vlm_hidden_evo.data.records import fields_of, parse_row, write_llava
from vlm_hidden_evo.data.samples import Media
from vlm_hidden_evo.data.sources import fingerprint_samples, load_samples
from vlm_hidden_evo.data.survey import Rules, survey
from vlm_hidden_evo.errors import InputError


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        noise(index).save(f"{index}.png")


def save(rows, name="rows.jsonl"):
    with open(name, "w") as file:
        file.writelines(json.dumps(each) + "\n" for each in rows)
    return name


def seen(data):
    """What a model would be shown."""

    def shown(part):
        return part if isinstance(part, str) else [picture.tobytes() for picture in read_pictures(part, 4)]

    return [[(turn.role, *map(shown, turn.parts)) for turn in sample.turns] for sample in load_samples(data)]


def messages(question, answer="A cat", **fields):
    return {**fields, "messages": [{"role": "User", "content": question}, {"role": "ASSISTANT", "content": answer}]}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "other",
    [
        messages("<image>\nIs <image> alike?", images=["0.png", "1.png"]),
        messages([{"type": "image"}, text("Is "), {"type": "image"}, text(" alike?")], images=["0.png", "1.png"]),
        messages(
            [{"type": "image", "index": 1, "text": None}, text("\nIs "), {"type": "image", "index": 0}, " alike?"],
            [text("A cat")],
            image=["1.png", "0.png"],
        ),
        messages(
            [
                {"type": "image", "image": "0.png"},
                text("Is "),
                {"type": "image_url", "image_url": {"url": "1.png"}},
                " alike?",
            ],
            conversations=None,
        ),
        {
            "image": [{"path": "0.png"}, {"path": "1.png"}],
            "conversations": json.dumps(row("<image>\nIs <image> alike?")["conversations"]),
        },
    ],
)
def test_messages_read_like_conversations_in_the_same_file(other):
    clean, respelled = seen(save([row("<image>\nIs <image> alike?", image=["0.png", "1.png"]), other]))
    assert respelled == clean and len(clean[0]) == 5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (messages([{"type": "image"}, text("Hi")]), "stands for image 0"),
        (messages([{"type": "image"}], images=["0.png", "1.png"]), "1 image part.* for 2"),
        (messages([{"type": "audio"}]), "Unknown type of part 'audio'"),
        (messages("Hi", [{"type": "image", "image": "0.png"}]), "only the user's turns"),
        (messages("Hi", None), "answer is empty"),
        (messages("Hi", image="data:image/png;base64,"), "embedded image is empty"),
    ],
)
def test_bad_messages_name_their_cause(bad, message):
    with pytest.raises(InputError, match=message):
        load_samples(save([bad]))


def test_paths_with_accents_and_backslashes(tmp_path):
    (tmp_path / "猫").mkdir()
    noise(0).save(unicodedata.normalize("NFD", "猫/café.png"))
    assert seen(save([row(image="猫\\café.png")])) == seen(save([row(image="0.png")]))


ROWS = [row(id="a", image="0.png"), row("One plus one?", "2", id="b", image=None), row(id="c", image="1.png")]


@pytest.mark.parametrize("form", ["by path", "embedded", "shards", "folder", "saved", "data url"])
def test_other_containers_read_like_json(form, tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    contents = [{"bytes": (tmp_path / each["image"]).read_bytes()} if each["image"] else None for each in ROWS]
    embedded = table.remove_columns("image").add_column("image", contents).cast_column("image", datasets.Image())
    if form == "by path":
        pd.DataFrame(ROWS).to_parquet(name := "rows.parquet")
    elif form == "embedded":
        embedded.to_parquet(name := "rows.parquet")
    elif form == "saved":
        embedded.save_to_disk(name := "set")
    elif form == "data url":
        urls = [each and "data:image/png;base64," + base64.b64encode(each["bytes"]).decode() for each in contents]
        name = save([each | {"image": url} for each, url in zip(ROWS, urls, strict=True)], "urls.jsonl")
    else:
        for index in range(2):
            embedded.shard(2, index).to_parquet(f"set/data/train-0000{index}-of-00002.parquet")
        name = "set" if form == "folder" else "set/data/*.parquet"
    assert seen(name) == seen(save(ROWS))
    write_llava(load_samples(name), tmp_path / "copy.jsonl")
    assert fingerprint_samples(load_samples("copy.jsonl")) == fingerprint_samples(load_samples(name))


def test_a_hub_name_goes_through_datasets_and_no_split_is_guessed(monkeypatch):
    asked, table = [], datasets.Dataset.from_list(ROWS)

    def load_dataset(*names):
        asked.append(names)
        return datasets.DatasetDict(train=table, test=table.select([1]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert seen("owner/set-1.5#charts(v2)/test") == seen(save(ROWS[1:2]))
    with pytest.raises(InputError, match="splits train, test"):
        load_samples("owner/set")
    os.mkdir("local")
    with pytest.raises(InputError, match="No such file"):
        load_samples("local/set")
    assert asked == [("owner/set-1.5", "charts(v2)"), ("owner/set", None)]


@pytest.mark.parametrize("name", ["rows.parquet", "set"])
def test_an_edited_or_damaged_parquet_file_is_not_read_from_the_cache(name, tmp_path):
    path = tmp_path / name / "train.parquet" if name == "set" else tmp_path / name
    path.parent.mkdir(exist_ok=True)
    for count in (1, 2):
        pd.DataFrame([ROWS[1]] * count).to_parquet(path)
        assert len(load_samples(name)) == count
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="Cannot load the data set"):
        load_samples(name)


def test_a_file_that_changes_while_in_use_is_noticed():
    samples = load_samples(save(ROWS))
    save(ROWS[1:])
    with pytest.raises(InputError, match="changed while it was in use"):
        samples[0]


def mixture(*parts):
    save([row("Q", "A", id=index, data_source=["coco", "OCR_VQA"][index % 2]) for index in range(10)], "ten.jsonl")
    with open("mix.yaml", "w") as file:
        file.write("datasets:\n" + "".join(f"  - {{json_path: ten.jsonl, {part}}}\n" for part in parts))
    return "mix.yaml"


@pytest.mark.parametrize(
    ("part", "ids"),
    [
        ("sampling_strategy: all", range(10)),
        ("sampling_strategy: 'first:3'", range(3)),
        ("sampling_strategy: 'First: 11%'", range(2)),  # LLaVA-NeXT rounds up
        ("sampling_strategy: 'end:30%'", range(7, 10)),
        ("sampling_strategy: 'end:99'", range(10)),
        ("sampling_strategy: 'first:2', weight: 2", [0, 1, 0, 1]),
    ],
)
def test_sampling_strategies(part, ids):
    assert [int(sample.id) for sample in load_samples(mixture(part))] == list(ids)


def test_random_rows_and_weights_are_the_same_every_time():
    drawn = [sample.id for sample in load_samples(mixture("sampling_strategy: 'random:40%'"))]
    assert (
        len(set(drawn)) == 4 and drawn != list("0123") and drawn == [sample.id for sample in load_samples("mix.yaml")]
    )
    counts = Counter(sample.id for sample in load_samples(mixture("weight: 1.5")))
    assert sorted(counts.values()) == [1] * 5 + [2] * 5


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("sampling_strategy: 'last:3'", "sampling_strategy"),
        ("wieght: 2", "Did you mean 'weight'"),
        ("weight: 0.01", "no rows left"),
    ],
)
def test_bad_mixtures_name_their_cause(part, message):
    with pytest.raises(InputError, match=message):
        load_samples(mixture(part))


def test_filters_by_source_need_no_images_and_never_match_nothing():
    rows = [*ROWS, row(id="d", image="images\\synthdog-en\\none.png"), row("Q", "A", id="e", data_source="OCR_VQA")]
    opened = open_mixture(save(rows))
    assert [sample.id for sample in survey(opened, Rules(exclude_sources=("SynthDoG*", "ocr-vqa"))).samples] == list(
        "abc"
    )
    assert [sample.id for sample in survey(opened, Rules(sources=("ocr-vqa",))).samples] == ["e"]
    with pytest.raises(InputError, match=r"Unknown source 'ocr-vq'\. Did you mean 'OCR_VQA'"):
        survey(opened, Rules(exclude_sources=("synthdog*", "ocr-vq")))


def test_a_survey_by_several_processes_equals_a_plain_pass():
    rows = [row(f"{index}?", "Yes", image="0.png" if index % 9000 else "none.png") for index in range(40_000)]
    found = survey(open_mixture(save(rows)), Rules(bad_share=0.01))
    assert [problem.row for problem in found.problems] == list(range(0, 40_000, 9000))
    assert found.fingerprint == fingerprint_samples(found.samples) and found.samples[-1].id == "39999"


@pytest.mark.parametrize("name", ["clip.mkv", "clip.mp4"])
def test_variable_frame_rates_and_cut_off_videos(name, tmp_path):
    clip = write_video(name, [*range(0, 800, 40), *range(1000, 11_000, 1000)])
    assert [round(frame.getpixel((40, 16))[0] / 8) for frame in read_pictures(clip, 3)] == [0, 14, 29]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-900])
    with pytest.raises(InputError, match=r"cut off|Invalid data"):
        read_pictures(clip, 3)


def test_a_rotated_video_is_upright():
    [frame] = read_pictures(write_video("phone.mp4", [0], rotation=90), 8)
    assert frame.size == (32, 64) and frame.getpixel((16, 2))[0] > 200 > frame.getpixel((16, 60))[0]


def test_a_playlist_is_not_followed(tmp_path):
    write_video("clip.mkv", [0, 40])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mkv\n")
    with pytest.raises(InputError, match=r"list\.mp4"):
        read_pictures(Media.of("video", "list.mp4"), 2)


def test_limits_are_refused_from_headers(monkeypatch):
    with open("huge.png", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="limit of 1 GiB"):
        load_samples(save([row(image="huge.png")]))
    Image.new("1", (14_000, 14_000)).save("wide.png")
    with pytest.raises(InputError, match=r"178,?956,?970"):
        read_pictures(Media.of("image", "wide.png"), 1)
    monkeypatch.setattr(media, "MOST_FRAMES", 5)
    with pytest.raises(InputError, match="limit of 5 frames"):
        read_pictures(write_video("long.mkv", range(0, 400, 40)), 2)
    monkeypatch.setattr(files, "MOST_ROW_BYTES", 100)
    with pytest.raises(InputError, match="limit for a row"):
        load_samples(save(ROWS))


def test_check_lists_every_unusable_row(tmp_path, capsys):
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:-200])
    rows = [
        row(id="fine", image="0.png"),
        row(id="missing", image="0.jpg"),
        row(id="cut", image="cut.png"),
        row("<image><image>", id=7, image="0.png"),
        row("Hi", "", id="empty"),
        {"conversations": row()["conversations"][::-1]},
        row("Long? " * 50, id="long"),
    ]
    with open(save(rows), "a") as file:
        file.write('\n{"id": "half", "conv')
    for extra, long in (([], []), (["--recipe", "smoke", "--set", "max_length=100"], [(6, "long")])):
        assert main(["check", "rows.jsonl", "--json", *extra]) == 2
        report = json.loads(capsys.readouterr().out)
        listed = [(problem["row"], problem["id"]) for problem in report["problems"]]
        assert listed == [(1, "missing"), (2, "cut"), (3, "7"), (4, "empty"), (5, None), *long, (7, None)]
        assert (report["rows"], report["usable"]) == (8, 2 - len(long))
    assert main(["check", str(write_data(tmp_path / "good")), "--recipe", "smoke"]) == 0
    assert capsys.readouterr().out == "15 of 15 rows are usable.\n"


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "gpt", "image", "text", "<image>", "é\ud800", "data:,A"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from("type text image index from value role content path bytes url".split()), inner, max_size=4
        )
    ),
    max_leaves=8,
)


@given(st.sampled_from(["id", "task", "image", "videos", "conversations", "question", "answer"]), json_values)
def test_any_row_gives_a_sample_or_a_reason(key, value):
    changed = messages(**{"question": "Hi", key: value})
    try:
        sample = parse_row(fields_of(json.dumps(changed).encode()), 0, "/no/such/folder")
    except InputError as error:
        assert str(error)
    else:
        assert [turn.role for turn in sample.turns] == ["user", "assistant"] and sample.turns[1].text


awkward = st.text(st.sampled_from('a[]{},:"\\\n\r é猫\u2028'), max_size=12)


@given(
    st.lists(st.dictionaries(awkward, awkward | st.lists(awkward, max_size=2), max_size=2), min_size=1, max_size=30),
    st.sampled_from([None, 0, 2, "lines"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_the_index_finds_every_row_across_windows(tmp_path_factory, rows, indent, escape, encoding, newline):
    lines = "\n\n".join(json.dumps(each, ensure_ascii=escape) for each in rows)
    path = tmp_path_factory.getbasetemp() / "indexed.json"
    path.write_text(
        lines if indent == "lines" else json.dumps(rows, indent=indent, ensure_ascii=escape), encoding, newline=newline
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "MOST_ROW_BYTES", 600)
        indexed = files.JsonRows(path)
    assert [*map(json.loads, indexed.read(range(len(indexed))))] == rows
