"""Pictures as people have them, and where an engine may read them from."""

import base64
import functools
import http.server
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from kvmem import Engine, InvalidRequestError, image_block
from kvmem_core.options import Options
from kvmem_core.vision import decode
from tests.vision.pictures import data_url, noise, saved, user

CLEAN = noise(1, (40, 24)).quantize(16).convert("RGB")
GREY = CLEAN.convert("L")
PNG = saved(CLEAN)


@pytest.fixture(scope="module")
def engine(seeing):
    with Engine(seeing, disk_budget=0) as engine:
        yield engine


def tokens(engine, *parts):
    return engine._preparer.chat.prompt([user(*parts)], Options()).tokens.tolist()


def link(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


def rotated(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that was held upright writes it
    return saved(CLEAN.rotate(90, expand=True), format, exif=exif, **options)


def with_hole(mode):
    """A picture with a transparent corner, and how it looks on white."""
    hidden = CLEAN.convert("RGBA")
    hidden.paste((0, 0, 0, 0), (0, 0, 9, 9))
    shown = CLEAN.copy()
    shown.paste("white", (0, 0, 9, 9))
    return saved(hidden, mode), shown


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


JPEG = saved(CLEAN, "JPEG")
TWINS = {
    "webp": (saved(CLEAN, "WEBP", lossless=True), CLEAN),
    "jpeg": (JPEG, decode.decode(JPEG)),
    "animation": (saved(CLEAN, "GIF", save_all=True, append_images=[GREY]), CLEAN),
    "palette": (saved(CLEAN.quantize(16)), CLEAN),
    "rotated": (rotated("PNG"), CLEAN),
    "rotated webp": (rotated("WEBP", lossless=True), CLEAN),
    "alpha": with_hole("PNG"),
    "transparent gif": with_hole("GIF"),
    "grey": (saved(GREY), GREY.convert("RGB")),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "pillow's cmyk": (CLEAN.convert("CMYK"), CLEAN),
}


@pytest.mark.parametrize("kind", TWINS)
def test_a_file_gives_what_its_clean_twin_gives(engine, kind):
    file, twin = TWINS[kind]
    assert tokens(engine, file) == tokens(engine, twin) != tokens(engine, noise(1, (40, 24)))


def test_lossy_files_come_close():
    for file in (
        rotated("JPEG", quality=100, subsampling=0),
        saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    ):
        assert np.abs(np.asarray(decode.decode(file), int) - np.asarray(CLEAN)).max() <= 4


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (9000, 1), (2, 9000)])
def test_any_shape_is_shown(engine, size):
    assert engine.chat([user(noise(1, size))], max_tokens=1).usage.images == 1


def test_every_spelling_of_a_block_is_the_same_picture(engine):
    data = base64.b64encode(PNG).decode()
    wrapped = base64.encodebytes(PNG).decode().rstrip("=\n")
    for block in [
        {"type": "image_url", "image_url": data_url(PNG)},
        {"type": "input_image", "image_url": data_url(PNG), "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": data}},
        {"type": "image", "base64": data, "mime_type": "image/png"},
        {"type": "image", "source_type": "base64", "data": wrapped},
        {"type": "image", "url": data_url(PNG)},
    ]:
        assert tokens(engine, block) == tokens(engine, PNG)


BAD = {
    "is damaged": PNG[: len(PNG) // 2],
    "is empty": b"",
    "is a PDF": b"%PDF-1.7 " + PNG,
    "not a PNG, JPEG, WebP or GIF": saved(CLEAN, "BMP"),
    "too large, at 9000 x 9000": claiming(9000, 9000),
    "too large, at 70000 x 1": claiming(70000, 1),
    "too large; the limits": claiming(60000, 60000),
    "not valid base64": link("data:image/png;base64,é"),
    "not in base64": link("data:image/svg+xml,<svg/>"),
    "file ids are not": {"type": "input_image", "file_id": "file-1"},
    "'file'; only text and images": {"type": "file", "file": {"file_data": data_url(PNG)}},
    "path that the engine's image_sources": link("picture.png"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_in_the_question_and_is_a_note_later(engine, cause):
    question = user("What is this?", BAD[cause])
    with pytest.raises(InvalidRequestError, match=rf"messages\[0\].content\[1\] .*{cause}") as info:
        engine.chat([question])
    assert len(str(info.value)) < 160
    later = [question, {"role": "assistant", "content": "?"}, user("Sorry.", CLEAN)]
    assert "was left out here" in engine.render(later)
    assert engine.chat(later, max_tokens=1).usage.images == 1


def test_a_history_is_decoded_once(engine, monkeypatch):
    decoded = []
    monkeypatch.setattr(decode, "decode", lambda data: decoded.append(data) or CLEAN)
    blocks = [image_block(noise(100 + seed, (8, 8))) for seed in range(50)]
    for turn in range(1, 51):
        engine.count_tokens([user(*blocks[:turn])])
    assert len(decoded) == 50


@pytest.fixture
def site(tmp_path):
    """A folder on a web server. Yields its address, and the paths that were asked for."""
    (tmp_path / "open" / "folder").mkdir(parents=True)
    (tmp_path / "open" / "a.png").write_bytes(PNG)
    (tmp_path / "opened.png").write_bytes(PNG)
    (tmp_path / "open" / "out.png").symlink_to(tmp_path / "opened.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_only_allowed_places_are_read(seeing, engine, site, tmp_path):
    address, asked = site
    allowed = [f"{address}/open/a.png", tmp_path / "open/a.png", (tmp_path / "open/a.png").as_uri()]
    outside = ["opened.png", "open/../opened.png", "open/%2e%2e/opened.png"]
    refused = [*(f"{address}/{path}" for path in outside), tmp_path / "open/out.png"]
    refused += [tmp_path / path for path in outside[:2]]
    with Engine(seeing, disk_budget=0, image_sources=f"{address}/open, {tmp_path}/open") as opened:
        for which, urls in [(engine, allowed), (opened, refused)]:
            for url in urls:
                with pytest.raises(InvalidRequestError, match="image_sources does not allow"):
                    tokens(which, link(url))
        assert not asked
        assert all(tokens(opened, link(url)) == tokens(opened, PNG) for url in allowed)
        with pytest.raises(InvalidRequestError, match="status 301"):
            tokens(opened, link(f"{address}/open/folder"))
