"""Pictures as people save them, and rows as they lay them out."""

import base64
import copy
import io
import json
import os
import pickle
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pandas
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

import reroll
from reroll.data.layouts.config import DataConfig
from reroll.data.readers import parquet_rows
from reroll.data.splits import count_problems
from reroll.errors import BadRow, InputError
from reroll.images.image import Image
from reroll.images.values import as_image
from reroll.rewards.verifiers.builtin import load_data
from tests.images.seeing import picture

SEEING = DataConfig(sees_images=lambda: True)
ONE, TWO = picture(1), picture(2)


def encoded(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def user(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def read(source, need="prompt", config=SEEING):
    return load_data(source, config, need)


def pixels(images):
    return [np.asarray(image.open() if isinstance(image, Image) else image).tolist() for image in images]


def black_bar():
    """White, with a black left half. Every mode and format can hold it."""
    image = PIL.Image.new("RGB", (32, 16), "white")
    image.paste("black", (0, 0, 16, 16))
    return image


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # The viewer is to turn it a quarter clockwise.
    return encoded(black_bar().rotate(90, expand=True), "JPEG", exif=exif)


def transparent():
    image = PIL.Image.new("RGBA", (32, 16), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 16, 16))
    return image


SAVED = {
    "png": lambda: encoded(black_bar()),
    "jpeg": lambda: encoded(black_bar(), "JPEG"),
    "webp": lambda: encoded(black_bar(), "WEBP", lossless=True),
    "grey": lambda: encoded(black_bar().convert("L")),
    "one bit": lambda: encoded(black_bar().convert("1")),
    "palette": lambda: encoded(black_bar().convert("P")),
    "cmyk": lambda: encoded(black_bar().convert("CMYK"), "JPEG"),
    "transparent": lambda: encoded(transparent()),
    "transparent grey": lambda: encoded(transparent().convert("LA")),
    "transparent palette": lambda: encoded(transparent().quantize()),
    "sixteen bits": lambda: encoded(PIL.Image.fromarray(np.uint16(black_bar().convert("L")) * 253 + 1000)),
    "turned": turned,
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_picture_looks_as_it_does_to_a_person(kind):
    for given in (SAVED[kind](), PIL.Image.open(io.BytesIO(SAVED[kind]()))):
        seen = as_image(given).open()
        assert (seen.mode, seen.size) == ("RGB", (32, 16))
        assert np.abs(np.int16(seen) - np.int16(black_bar())).max() < 8


def test_one_picture_is_the_same_image_however_it_comes():
    ONE.save("one.webp", lossless=True)
    Path("no suffix").write_bytes(encoded(ONE))
    ways = [ONE, "one.webp", Path("one.webp"), "no suffix", encoded(ONE), url(ONE), url(ONE).split(",")[1]]
    ways += [
        np.asarray(ONE),
        {"bytes": encoded(ONE), "path": "gone.png"},
        {"bytes": None, "path": "one.webp"},
    ]
    data = read([{"prompt": "What?", "image": way} for way in ways] + [{"prompt": "What?", "image": TWO}])
    assert count_problems(data) == 2
    assert pixels(example.images[0] for example in data.examples) == pixels([ONE] * len(ways) + [TWO])


LAYOUTS = {
    "marks": {"prompt": [{"role": "user", "content": "A<image>B<image>"}], "images": [ONE, TWO]},
    "trl": {"prompt": user("A", {"type": "image"}, "B", {"type": "image", "text": None}), "Images": [ONE, TWO]},
    "verl": {"prompt": user("A<image>B<image>"), "images": [{"bytes": encoded(ONE)}, {"image": url(TWO)}]},
    "parts": {"messages": user("A", {"type": "image", "image": ONE}, "B", {"type": "image", "url": url(TWO)})},
    "openai": {
        "messages": user(
            "A", {"type": "image_url", "image_url": {"url": url(ONE)}},
            "B", {"type": "input_image", "image_url": url(TWO)},
        )
    },
    "twice": {
        "prompt": user("A", {"type": "image", "image": ONE}, "B", {"type": "image", "image": TWO}), "images": [ONE, TWO]
    },
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_put_images_in_the_same_places(layout):
    (message,) = read([LAYOUTS[layout]]).examples[0].prompt
    assert message["content"] == "A<image>B<image>"
    assert pixels(message["images"]) == pixels([ONE, TWO])


def test_an_unmarked_image_goes_before_the_first_user_messages_text():
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    prompt = read([{"prompt": chat, "image": ONE}]).examples[0].prompt
    assert [message["content"] for message in prompt] == ["system", "<image>user", "assistant", "user"]
    assert chat[1] == {"role": "user", "content": "user"}


def saved_in(kind):
    """The same three rows, of which the last has no image, in a folder of its own."""
    Path("set/pictures").mkdir(parents=True)
    ONE.save("set/pictures/one.png")
    TWO.save("set/pictures/Two 2.PNG")
    paths = [["pictures/one.png"], ["pictures/Two 2.PNG", "pictures/one.png"], []]
    rows = [{"question": "What?", "images": listed} for listed in paths]
    embedded = datasets.Dataset.from_dict({"question": ["What?"] * 3, "images": [[ONE], [TWO, ONE], []]})
    if kind == "jsonl":
        Path("set/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif kind == "csv":
        pandas.DataFrame(rows).to_csv("set/rows.csv", sep=";", index=False)
    elif kind == "parquet":
        embedded.to_parquet("set/rows.parquet")
    elif kind == "saved":
        embedded.save_to_disk("set/rows.saved")
    return embedded if kind == "dataset" else f"set/rows.{kind}"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "saved", "dataset"])
def test_every_source_gives_the_same_rows_and_keeps_no_pixels(kind):
    data = read(saved_in(kind))
    assert [example.prompt for example in data.examples] == ["<image>What?", "<image><image>What?", "What?"]
    assert [pixels(example.images) for example in data.examples] == [pixels([ONE]), pixels([TWO, ONE]), []]
    assert all(isinstance(image, Image) for example in data.examples for image in example.columns["images"])
    same = [{"question": "What?", "images": images} for images in ([ONE], [TWO, ONE], [])]
    other = [{"question": "What?", "images": images} for images in ([TWO], [TWO, ONE], [])]
    assert read(same).fingerprint() == data.fingerprint() != read(other).fingerprint()


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dataset"])
def test_split_tells_pictures_apart_and_its_parts_open(kind):
    parts = reroll.split(saved_in(kind), parts="a=1,b=1,c=1", out="elsewhere/parts")["parts"]
    examples = [example for part in parts.values() for example in read(part["file"]).examples]
    assert sorted(pixels(example.images) for example in examples) == sorted(
        [pixels([ONE]), pixels([TWO, ONE]), []]
    )


def huge_png(side):
    """A header that promises this many pixels a side, and no pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, b"IDAT")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "the image gone.png is missing"),
        ({"image": encoded(ONE)[:-40]}, "cannot be read"),
        ({"image": b"%!PS-Adobe"}, "is not a PNG"),
        ({"image": huge_png(9000)}, "more than 64,000,000 pixels"),
        ({"image": huge_png(100_000)}, "more than 64,000,000 pixels"),
        ({"image": "https://example.com/a.png"}, "never fetched"),
        ({"image": "data:image/png;base64,A"}, "not in base64"),
        ({"prompt": "<image><image>", "image": ONE}, "2 places for images, and the row has 1"),
        ({"prompt": "<image>", "image": None}, "1 places for images, and the row has 0"),
        ({"prompt": user({"type": "image"})}, "has a place for an image, and the row has none"),
    ],
)
def test_a_bad_image_is_named_with_its_row(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read([{"prompt": "a", "image": ONE}, {"prompt": "b"} | row])


def test_a_column_that_names_containers_is_left_alone():
    (example,) = read([{"prompt": "Draw an <image> in SVG.", "image": "python:3.11"}]).examples
    assert (example.images, example.columns["image"]) == ((), "python:3.11")


def test_a_run_from_before_images_keeps_its_problems_and_its_fingerprint():
    rows = [{"prompt": "What?", "image": image} for image in (ONE, TWO, "gone.png")]
    older = read(rows, config=DataConfig(sees_images=lambda: True, reading_version=2))
    assert (count_problems(older), older.has_images) == (1, False)
    assert older.fingerprint() == read(rows, config=DataConfig()).fingerprint()


def test_a_handle_survives_a_pickle_and_takes_its_file_with_it():
    image = as_image(ONE)
    restored, path = pickle.loads(pickle.dumps(image.within(240))), image.path  # noqa: S301
    del image
    assert not path.exists()
    assert restored.open().size == (20, 12)


def test_a_users_code_gets_pixels_only_when_it_looks():
    ONE.save("one.png")
    image = as_image("one.png")
    unread, looked_at = image.lazily(), image.lazily()
    assert pixels([looked_at.copy(), looked_at.resize(ONE.size), copy.deepcopy(image.lazily())]) == pixels(
        [ONE] * 3
    )
    Path("one.png").unlink()
    assert (unread.size, unread.mode) == (ONE.size, "RGB")
    with pytest.raises(reroll.RerollError, match="changed since it was checked"):
        unread.getpixel((0, 0))
    with pytest.raises(BadRow, match="missing"):
        as_image("one.png")


def test_a_large_column_of_images_is_never_in_memory_at_once():
    cells = [{"bytes": os.urandom(2**18), "path": None} for _ in range(256)]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells}), "large.parquet", write_batch_size=4)
    size = os.path.getsize("large.parquet")
    del cells

    before = pyarrow.total_allocated_bytes()
    with open("large.parquet", "rb") as file:
        metadata = pyarrow.parquet.read_metadata(file)
        batches = parquet_rows._unexpanded_batches(file, metadata, group_index=0, max_rows=256)
        held = [pyarrow.total_allocated_bytes() - before for _ in batches]
    assert 0 < max(held) < size / 4
