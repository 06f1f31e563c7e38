"""Images as rows name them and as people save them, and what is said of bad ones."""

import base64
import io
import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import pyarrow
import pytest
from pyarrow import parquet

import rlmesh
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig, ImagesConfig
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.vision.images import open_image, to_rgb
from rlmesh.rollout import images
from rlmesh.rollout.mix import draw_prompts
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from scripts.random_models import SMALL_QWEN3_VL, save_model
from scripts.small_run import noise_image, share_of_even_ids

FIRST = noise_image(0)
SECOND = noise_image(1)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(data):
    return np.asarray(to_rgb(open_image(data)))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), SMALL_QWEN3_VL)
    chat = ChatFormat(open_model(folder)[0], ChatConfig(), folder, takes_images=True)

    def of(data, sees=True, column=None, reward=share_of_even_ids, **settings):
        split = Split.open(rlmesh.Task(data, reward, images=column), "task", False)
        reader = images.ImageLoader(folder, ImagesConfig(**settings)) if sees else None
        return PromptDataset(split, 0, chat, 4000, reader)

    return of


def test_an_image_is_turned_as_its_exif_data_says():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(pixels(saved(FIRST, exif=exif)), np.rot90(FIRST, -1))


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 51), "WEBP", {"lossless": True}, (204, 204, 204)),
        ("LA", (9, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 77, "JPEG", {}, (77, 77, 77)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("I;16", 0x4000, "PNG", {}, (64, 64, 64)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("CMYK", (255, 0, 255, 0), "TIFF", {}, (0, 255, 0)),
    ],
)
def test_every_mode_gives_the_colour_that_a_person_sees(mode, colour, kind, options, expected):
    assert (pixels(saved(PIL.Image.new(mode, (8, 8), colour), kind, **options)) == expected).all()


def test_every_way_to_name_two_images_gives_the_same_prompt(prompts, tmp_path):
    (tmp_path / "in").mkdir()
    files = [saved(FIRST), saved(SECOND)]
    paths = ["in/a.png", "in/b b.png"]
    for path, data in zip(paths, files, strict=True):
        (tmp_path / path).write_bytes(data)
    text = "<image><image>Which?"
    cell = json.dumps(paths).replace('"', '""')
    (tmp_path / "rows.csv").write_text(f'prompt,Images\nWhich?,"{cell}"\n')
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": text, "image": paths}))
    stored = [{"bytes": files[0], "path": "gone.png"}, {"bytes": None, "path": paths[1]}]
    table = pyarrow.Table.from_pylist([{"prompt": text, "images": stored}])
    parquet.write_table(table, tmp_path / "rows.parquet")
    embedded = {"url": f"data:image/png;base64,{base64.b64encode(files[1]).decode()}"}
    parts = [{"type": "image"}, {"type": "image_url", "image_url": embedded}]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}
    sources = [
        *(tmp_path / f"rows.{suffix}" for suffix in ("csv", "jsonl", "parquet")),
        [{"prompt": "Which?", "images": [FIRST, files[1]]}],
        [{"prompt": [message], "images": tmp_path / paths[0]}],
    ]
    found = [prompts(source).prompt(0, 0) for source in sources]
    for prompt in found:
        assert (prompt.tokens, prompt.messages[0]["content"]) == (found[0].tokens, text)
        for image, original in zip(prompt.images, (FIRST, SECOND), strict=True):
            assert np.array_equal(pixels(image.data), original)


@pytest.mark.parametrize(
    "nothing", [None, "", np.nan, np.array([], object), [], "[]", {"bytes": None, "path": None}]
)
def test_a_row_without_an_image_is_text(prompts, nothing):
    assert prompts([{"prompt": "Hi", "image": nothing}]).prompt(0, 0).images == ()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "cannot use the image 'gone.png': there is no file"),
        ({"image": b"<svg/>"}, "cannot use an image: it is not a PNG, JPEG"),
        ({"image": saved(FIRST)[:200]}, "cannot use an image: image file is truncated"),
        (
            {"image": saved(FIRST.resize((90, 80)))},
            "90 x 80 pixels are more than images.max_pixels",
        ),
        ({"image": FIRST.resize((90, 80))}, "90 x 80 pixels"),
        ({"image": "['a.png']"}, "write a list of images as"),
        ({"image": 7}, "it is a int, and not a path"),
        ({"image": '["a.png"'}, "write a list of images as"),
        (
            {"image": FIRST, "prompt": "<image><image>"},
            "2 <image> to fill, and the row has 1$",
        ),
        ({"prompt": "What is <image>?"}, "and the row has 0$"),
    ],
)
def test_a_bad_image_is_named_with_its_row(prompts, row, message):
    with pytest.raises(rlmesh.ConfigError, match=f"row 1 of task.data.*{message}"):
        prompts([{"prompt": "Fine"}, {"prompt": "Look", **row}], max_pixels=5000).prompt(1, 0)


def test_an_image_that_is_found_bad_only_when_drawn_is_named_and_skipped(
    prompts, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(images, "_CHECKED_PIXELS", 0)
    FIRST.save(file := tmp_path / "a.png")
    sources = (file, saved(FIRST)[:200], FIRST.resize((1, 300)))
    task = prompts([{"prompt": "Look", "image": source} for source in sources])
    drawn = draw_prompts([task], 0, [0], 2)
    assert [prompt.row for prompt in drawn.prompts] == [0, 0]
    assert drawn.skipped[0] >= 2
    said = " ".join("".join(capsys.readouterr()).split())
    assert re.search(r"row 1 of task.data: cannot use an image: image file is truncated", said)
    assert re.search(r"row 2 of task.data: cannot use an image: absolute aspect ratio", said)
    file.unlink()
    with pytest.raises(rlmesh.RunError, match=r"no row of task.data can be used"):
        draw_prompts([task], 0, [0], 1)


def test_a_column_of_another_name_gets_a_warning_and_other_images_make_another_run(prompts, capsys):
    prompts([{"prompt": "Look", "photo": FIRST}])
    assert "task.images" in "".join(capsys.readouterr())
    first, again, other = (
        prompts([{"prompt": "Look", "image": p}]).legacy_image_digest.digest()
        for p in (FIRST, FIRST.copy(), SECOND)
    )
    assert first == again != other


def test_an_images_file_is_known_by_its_contents_wherever_it_is(prompts, tmp_path):
    def known_as(image, name):
        image.save(tmp_path / name)
        return prompts([{"prompt": "Look", "image": str(tmp_path / name)}]).image_digest.digest()

    assert known_as(FIRST, "b.png") == known_as(FIRST, "a.png") != known_as(SECOND, "a.png")


def test_a_url_is_fetched_only_where_the_config_allows_it(prompts, tmp_path):
    FIRST.save(tmp_path / "a.png")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        rows = [{"prompt": "Look", "image": f"{url}?key=secret"}]
        with pytest.raises(rlmesh.ConfigError, match=r"a.png': it is a URL; set images.fetch_urls"):
            prompts(rows)
        assert not asked
        [image] = prompts(rows, fetch_urls=True).prompt(0, 0).images
        server.shutdown()
    assert (image.name, image.data) == (url, (tmp_path / "a.png").read_bytes())


def test_a_judge_is_never_sent_an_images_bytes(prompts):
    parts = [{"type": "image", "image": saved(FIRST)}, {"type": "text", "text": "What?"}]
    rows = [{"prompt": [{"role": "user", "content": parts}], "image": None}]
    split = prompts(rows, reward=rlmesh.Judge("model", "{prompt} {completion}", len)).split
    assert split.rewards[0].question(split.table[0], "Noise") == "user: <image>What? Noise"
    with pytest.raises(rlmesh.ConfigError, match=r"sees only text, so cannot be shown .image."):
        prompts(rows, reward=rlmesh.Judge("model", "{image} {completion}", len))


def test_settings_that_cannot_apply_are_refused(prompts):
    rows = [{"prompt": "<image> is a tag", "photo": FIRST}]
    assert prompts(rows, sees=False).prompt(0, 0).images == ()
    assert len(prompts(rows, column="photo").prompt(0, 0).images) == 1
    with_image = [{"prompt": [{"role": "user", "content": [{"type": "image", "image": FIRST}]}]}]
    for arguments, settings, message in [
        ((rows, False, "photo"), {}, "the model takes only text"),
        ((with_image, False), {}, "row 0 of task.data has an image, and the model takes only text"),
        ((rows, True, "foto"), {}, "did you mean 'photo'"),
        ((rows,), {"processor_args": {"sise": 1}}, "did you mean 'size'"),
    ]:
        with pytest.raises(rlmesh.ConfigError, match=message):
            prompts(*arguments, **settings)


def test_text_that_spells_the_image_token_stays_text(prompts):
    source = prompts([{"prompt": "<image> is no <|image_pad|>", "image": FIRST}])
    prompt = source.prompt(0, 0)
    [image] = prompt.images
    assert prompt.tokens.count(image.token) == image.tokens.count(image.token)
    assert " is no <|image_pad|>" in source.chat.tokenizer.decode(prompt.tokens)
