import json
from collections import Counter, defaultdict

import av
import numpy as np
import pytest
from helpers import chat, noise, row, write_data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import ndimage

from vlm_hidden_evo.data import drawing
from vlm_hidden_evo.data.examples import Preparer
from vlm_hidden_evo.data.media import read_image, read_pictures
from vlm_hidden_evo.data.mixtures import open_mixture
from vlm_hidden_evo.data.prompts import MEDIA, Prompter, byte_tokenizer
from vlm_hidden_evo.data.samples import Media, conversation
from vlm_hidden_evo.data.scenes import KINDS, SPLITS, Scenes
from vlm_hidden_evo.data.sources import fingerprint_samples, load_samples, select_questions
from vlm_hidden_evo.data.splits import hold_out
from vlm_hidden_evo.data.survey import Rules, survey
from vlm_hidden_evo.data.views import ImageSettings
from vlm_hidden_evo.errors import InputError

PROMPTER = Prompter(byte_tokenizer())
CLEAN = [row(id=1, image="0.png", answer="Café"), row("One plus one?", "2", id=2)]


def read(folder, content):
    noise(0).save(folder / "0.png")
    (folder / "file.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return list(load_samples(folder / "file.json"))


def respelled(old, new):
    assert old in json.dumps(CLEAN)
    return json.dumps(CLEAN).replace(old, new).encode()


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CLEAN, ensure_ascii=False, indent=2).encode("utf-8-sig"),
        "\r\n\r\n".join(["", *map(json.dumps, CLEAN), ""]).encode(),
        "\r".join(map(json.dumps, CLEAN)).encode(),
        "\n".join(json.dumps(each, indent=1).replace("{\n", "{", 1) for each in CLEAN).encode(),
        respelled('"human"', '" USER"'),
        respelled('"conversations"', '"Conversations"'),
        respelled('"2"', "2"),
        respelled('"id": 1', '"id": "1"'),
        respelled('"image": "0.png"', '"images": ["sub\\\\..\\\\0.png"], "video": null'),
        respelled("<image>\\n", ""),
        respelled('"id": 2', '"id": 2, "image": ""'),
    ],
)
def test_other_spellings_read_like_the_clean_file(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (json.dumps(CLEAN[0]).encode() + b'\n{"id": ', "row 1: it is not valid JSON"),
        (json.dumps(CLEAN, indent=1).encode()[:-30], "not valid JSON, at line 2[0-9]"),
        (json.dumps(CLEAN).encode()[:-1], "cut off"),
        (b'{"a": ' * 100_000, "nested too deeply"),
        (json.dumps(CLEAN, ensure_ascii=False).encode("cp1252"), "row 0: it is not UTF-8"),
        ([row(image="https://example.invalid/0.png")], "is an address"),
        ([row(image=".")], "is not a file"),
        ([row(image="a\0b")], "does not exist"),
        ([row("Hi", float("nan"))], "expected a text or a number"),
        ([row("Hi", image=["0.png"] * 1025)], "limit is 1024"),
        (b"[" * 100_000, "not valid JSON"),
        (json.dumps(CLEAN).encode("utf-16"), "not UTF-8"),
        ([CLEAN[0], 5], "row 1: the row is not a JSON object"),
        ([row(id="x", image="0.jpg")], r"row 0 \(id x\).*0.jpg does not exist"),
        ([row()], "1 <image> placeholder.* for 0"),
        ([row(image=["0.png", "0.png"])], "1 <image> placeholder.* for 2"),
        ([row("Hi", " ")], "answer is empty"),
        ([row("Hi", "\ud83d")], "surrogate"),
        ([row("Hi", image=[["0.png"]])], "must be a path"),
        ([{"conversations": row()["conversations"][::-1]}], "must alternate"),
        ([{"conversations": [{"from": "humen", "value": "Hi"}]}], "Did you mean 'human'"),
        ([{"text": "Hi"}], "no 'conversations'"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_media_root_and_fingerprints(tmp_path):
    first, second = write_data(tmp_path / "a"), write_data(tmp_path / "b")
    moved = first.rename(tmp_path / "moved.json")
    assert fingerprint_samples(load_samples(moved, tmp_path / "a")) == fingerprint_samples(load_samples(second))
    noise(9, (9, 9)).save(tmp_path / "b" / "3.png")
    assert fingerprint_samples(load_samples(moved, tmp_path / "a")) != fingerprint_samples(load_samples(second))


def test_held_out_rows_share_no_image(tmp_path):
    def split(rows, **options):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return hold_out(survey(open_mixture(tmp_path / "rows.json"), Rules(with_links=True)), **options)

    rows = json.loads(write_data(tmp_path, images=12).read_text())
    parts = [list(part) for part in split(rows, share=0.3).values()]
    parts.append([sample for sample in load_samples(tmp_path / "rows.json") if sample not in parts[0] + parts[1]])
    assert sum(map(len, parts)) == len(rows) and all(parts)
    assert sum(len({media for sample in part for media in sample.media}) for part in parts) == 12
    mostly_text = split(rows[2:8] + [row(f"{number}?", "Yes") for number in range(200)])
    assert [len(part) for part in mostly_text.values()] == [22, 22]
    with pytest.raises(InputError, match="--test-data"):
        split(rows[2:6])


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (1, 1), 90), "png", (90, 90, 90)),
        (Image.new("I;16", (300, 1), 90 * 257), "png", (90, 90, 90)),
        (Image.new("I", (4, 4), 90), "tiff", (90, 90, 90)),
        (Image.new("F", (4, 4), 0.4), "tiff", (102, 102, 102)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", (255, 0, 0)),
        (Image.new("LA", (4, 4), (0, 0)), "png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)).quantize(), "png", (255, 255, 255)),
    ],
)
def test_images_look_as_in_a_viewer(tmp_path, image, suffix, colour):
    image.save(tmp_path / "wrong.jpg", format=suffix)
    assert read_image(tmp_path / "wrong.jpg").getpixel((0, 0)) == colour


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_even_beside_a_mistyped_tag(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "abc"
    noise(0).save(path := tmp_path / "photo.jpg", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    assert b"\x01\x0f\x00\x02" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02"))  # text as the resolution
    assert read_image(path).tobytes() == expected.tobytes()


def test_exif_rotation_and_cut_off_files(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, (40, 30)).save(path := tmp_path / "photo.jpg", exif=exif)
    assert read_image(path).size == (30, 40)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"photo\.jpg"):
        read_image(path)
    with pytest.raises(InputError, match=r"video .*empty\.mp4"):
        (tmp_path / "empty.mp4").touch()
        read_pictures(Media.of("video", tmp_path / "empty.mp4"), 4)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.mp4", "frames"])
@pytest.mark.parametrize(("wanted", "indices"), [(4, [0, 4, 7, 11]), (32, range(12))])
def test_videos_are_sampled_evenly_in_order(tmp_path, name, wanted, indices):
    frames = [Image.new("RGB", (32, 16), (20 * index,) * 3) for index in range(12)]
    if name == "frames":
        (tmp_path / name).mkdir()
        for index, frame in enumerate(frames):
            frame.save(tmp_path / name / f"f{index}.png")
    else:
        with av.open(tmp_path / name, "w") as video:
            track = video.add_stream("mpeg4", rate=10, width=32, height=16)
            for frame in [*map(av.VideoFrame.from_image, frames), None]:
                video.mux(track.encode(frame))
    assert [round(np.mean(frame) / 20) for frame in read_pictures(Media.of("video", tmp_path / name), wanted)] == list(
        indices
    )


texts = st.lists(st.sampled_from(["a", " ", "é", "猫", "\n", "\0", "{{x}}", "<|im_end|>", "<|im_start|>"]), max_size=6)


@given(st.lists(st.tuples(texts.map("".join), texts.map(lambda parts: "A" + "".join(parts))), min_size=1, max_size=3))
def test_only_answers_and_their_ends_are_supervised(pairs):
    prompt = PROMPTER(conversation([turn for ask, say in pairs for turn in (("user", ask), ("assistant", say))]))
    learned = [token for token, learn in zip(prompt.tokens, prompt.supervised, strict=True) if learn]
    assert PROMPTER.tokenizer.decode(learned) == "".join(f"{say.strip()}<|im_end|>" for _, say in pairs)
    assert learned.count(PROMPTER.end_of_turn) == len(pairs)
    assert prompt.tokens.count(PROMPTER.end_of_turn) == 2 * len(pairs) + 1


def test_a_tokenizer_without_a_template_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="Instruct"):
        Prompter(tokenizer)


@given(st.integers(60, 160))
def test_truncation_keeps_whole_pictures_and_ends_on_an_answer(limit):
    whole = Preparer(PROMPTER, ImageSettings(8), (4, 4))(
        chat("<image>", "Yes", "<video>", "No", images=[0], frames=[1, 2])
    )
    cut = whole.truncated(limit)
    assert cut.length <= limit and cut.supervised[-1] and cut.tokens == whole.tokens[: len(cut.tokens)]
    assert cut.pixels.equal(whole.pixels[: cut.tokens.count(MEDIA)])
    assert (sum(cut.supervised) == 7) == (limit >= whole.length - 1)


@pytest.fixture(scope="module")
def scenes():
    return {split: list(Scenes(split, 600)) for split in SPLITS}


def frames_of(scene):
    return [frame for media in scene.media for frame in media.frames]


def test_splits_are_disjoint_and_reproducible(scenes):
    pixels = {split: {hash(frames_of(scene)[0].tobytes()) for scene in part} for split, part in scenes.items()}
    assert len(set.union(*pixels.values())) == 3 * 600
    assert (
        frames_of(Scenes("test", 20)[14]) == frames_of(scenes["test"][14]) != frames_of(Scenes("test", 20, seed=1)[14])
    )


@pytest.mark.parametrize("split", SPLITS)
def test_answers_are_balanced_for_each_wording(scenes, split):
    counts = defaultdict(Counter)
    for question, answer in select_questions(scenes[split]):
        counts[question.task, question.turns[-1].text][answer] += 1
    options = {
        (kind.family, text): answers
        for kind in KINDS
        for text, answers in {**kind.questions, **(kind.extras if split == "train" else {})}.items()
    }
    assert counts.keys() == options.keys()
    for text, seen in counts.items():
        assert set(seen) == set(options[text]) and max(seen.values()) - min(seen.values()) <= 1 + (split == "train")


def test_answers_can_be_read_from_the_pixels(scenes):
    def ink(frame):
        return np.ptp(np.asarray(frame).astype(int), axis=2) > 60

    def colour(frame):
        mean = np.asarray(frame)[ink(frame)].mean(0)
        return min(drawing.COLOURS, key=lambda name: np.linalg.norm(mean - drawing.COLOURS[name]))

    def towards(offset, names):
        return names[2 * (abs(offset[0]) > abs(offset[1])) + (offset[np.abs(offset).argmax()] > 0)]

    def centre(frame):
        return np.argwhere(ink(frame)).mean(0) / drawing.SIDE

    readers = {
        "Colour?": lambda frames: colour(frames[0]),
        "How many?": lambda frames: str(ndimage.label(ink(frames[0]), np.ones((3, 3)))[1]),
        "Which way?": lambda frames: towards(centre(frames[-1]) - centre(frames[0]), ["left", "right", "up", "down"]),
        "Same or different?": lambda frames: "same" if colour(frames[0]) == colour(frames[1]) else "different",
    }
    checked = Counter()
    for scene in scenes["test"]:
        question, answer = (turn.text for turn in scene.turns)
        if question in readers:
            assert readers[question](frames_of(scene)) == answer
            checked[question] += 1
    assert checked.keys() == readers.keys()


@pytest.mark.parametrize(
    ("name", "rows", "media", "pictures"),
    [("charts/chartqa.json", 126, 63, 1), ("photos/llava_bench.jsonl", 90, 30, 1), ("clips/signs.json", 10, 10, 8)],
)
def test_real_sets_are_read_whole(shared_data, name, rows, media, pictures):
    samples = load_samples(shared_data / name)
    assert len(samples) == rows and len({sample.media for sample in samples}) == media
    assert ImageSettings(32).load(samples[0].media)[0].shape == (pictures, 3, 32, 32)


def test_fingerprints_and_splits_are_those_in_stored_runs(tmp_path):
    """A job's record holds them, so a change would make every finished run look like another."""
    for index in range(20):
        (tmp_path / f"{index}.png").write_bytes(b"x" * index)
    rows = [row("Café?", index, id=index, image=f"{index // 2}.png") for index in range(40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    found = survey(open_mixture(tmp_path / "rows.json"), Rules(with_links=True))
    assert found.fingerprint == "c422a97c3319f92a"
    held = [[int(sample.id) for sample in part] for part in hold_out(found).values()]
    assert held == [[2, 3, 24, 25], [16, 17, 26, 27]]
