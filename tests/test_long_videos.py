"""Skipping through a video gives the frames that decoding all of it does."""

import av
import numpy as np
import pytest

from vlm_hidden_evo.data import media
from vlm_hidden_evo.data.samples import Media

OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
KINDS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx264", OPEN_GOP),
    ("mkv", "libx264", OPEN_GOP),
    ("mp4", "libx264", {"x264-params": "intra-refresh=1"}),
    ("ts", "libx264", {}),
    ("avi", "libx264", {}),
    ("avi", "mpeg4", {"bf": "2"}),
    ("mpg", "mpeg2video", {"bf": "2"}),
    ("mov", "libx265", {"x265-params": "log-level=none"}),
    ("webm", "libvpx-vp9", {"deadline": "realtime"}),
]


def write(path, codec, options):
    pattern = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(path, "w") as video:
        track = video.add_stream(codec, rate=25, width=64, height=64, options={"g": "12", **options})
        for index in range(200):
            video.mux(track.encode(av.VideoFrame.from_ndarray(np.roll(pattern, (index, index // 64), (1, 0)))))
        video.mux(track.encode(None))
    return Media.of("video", path)


@pytest.mark.parametrize(("suffix", "codec", "options"), KINDS)
def test_the_frames_are_those_of_a_whole_decode(suffix, codec, options, tmp_path):
    clip = write(path := tmp_path / f"clip.{suffix}", codec, options)
    with av.open(path) as video:
        whole = [frame.to_image() for frame in video.decode(video=0)]
    for wanted in (1, 2, 7, 18, 32, 300):
        assert media.read_pictures(clip, wanted) == [whole[index] for index in media.spread(200, wanted)]


def test_most_of_a_long_video_is_not_decoded(tmp_path, monkeypatch):
    clip, decoded, decode = write(tmp_path / "clip.mp4", "libx264", {}), [], media._decode_stretches

    def noting(video, times, stretches):
        frames = list(decode(video, times, stretches))
        decoded.extend([len(frames), sum(last + 1 - first for first, last in stretches.items())])
        return frames

    monkeypatch.setattr(media, "_decode_stretches", noting)
    assert len(media.read_pictures(clip, 4)) == decoded[0] == 4 and decoded[1] <= 4 * 12


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    with av.open(str(path := tmp_path / "clip.mp4"), "w") as video:
        video.metadata["title"] = "cafe-title"
        stream = video.add_stream("mpeg4", rate=5, width=32, height=32)
        for frame in [*(av.VideoFrame(32, 32, "yuv420p") for _ in range(3)), None]:
            video.mux(stream.encode(frame))
    content = path.read_bytes()
    assert b"cafe-title" in content
    path.write_bytes(content.replace(b"cafe-title", "café-title".encode("latin-1")))
    assert len(media.read_pictures(Media("video", str(path)), 8)) == 3
