"""Rows with images, beside the model's own processor."""

import base64
import io
import json
from itertools import compress

import pyarrow
import pytest
from PIL import ExifTags, Image
from pyarrow import parquet

from nrl_api.errors import UserError
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.data.conversations import image_files
from nrl_trainer.models import pretrained, vision
from tests.support.common import spec, write_rows
from tests.support.trainer import vision_models
from tests.support.trainer.rows import DPO, SFT, assistant, data_sets, user
from tests.support.trainer.vision_models import Stock, picture

PNG = picture(0)
TALL = picture(1, (16, 40), "JPEG")
URI = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
WHAT = {"type": "text", "text": "what?"}


@pytest.fixture(scope="module", params=["qwen3_vl", "gemma3", pytest.param("idefics3", marks=pytest.mark.slow)])
def path(request, tmp_path_factory):
    return vision_models.build(tmp_path_factory.mktemp("vision"), request.param)


@pytest.fixture(scope="module")
def stock(path):
    return Stock(path)


@pytest.fixture(scope="module")
def tokenizer(path):
    return pretrained.read_tokenizer(spec().model, str(path))


@pytest.fixture
def read(tokenizer, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "tall").write_bytes(TALL)
    return lambda rows, kind=None, **extra: data_sets(
        write_rows(tmp_path / "rows.jsonl", rows), kind, tokenizer, **extra
    )


def test_a_template_of_your_own_is_exported_with_the_processor(path, tokenizer, tmp_path):
    from transformers import AutoProcessor

    shipped = tokenizer.chat_template
    file = tmp_path / "own.jinja"
    file.write_text(f"a{shipped}")
    model = spec(model={"chatTemplate": str(file)}).model
    customized = custom_template.with_custom_template(tokenizer, model, CodeSnapshot())
    pretrained.Pretrained(str(path), customized, [], 128, model).save_all_but_weights(tmp_path / "export", "float32")
    assert AutoProcessor.from_pretrained(tmp_path / "export").chat_template == f"a{shipped}"
    assert pretrained.read_tokenizer(spec().model, str(path)).chat_template == shipped


@pytest.mark.parametrize(
    ("row", "images"),
    [
        ({"prompt": "what?", "image": "a.png"}, (PNG,)),
        ({"prompt": "what?", "Images": [URI, {"path": "tall"}]}, (PNG, TALL)),
        ({"prompt": "<image><image>what?", "images": '["tall", "a.png"]'}, (TALL, PNG)),
        ({"prompt": "what?", "images": []}, ()),
        ({"messages": [user([{"type": "image", "image": "a.png"}, WHAT])]}, (PNG,)),
        (
            {"messages": [user([{"type": "image"}, {"type": "image_url", "image_url": {"url": URI}}, WHAT])]}
            | {"image": "tall"},
            (TALL, PNG),
        ),
    ],
)
def test_every_form_gives_the_processors_tokens(read, stock, row, images):
    (prompt,) = read([row]).prompts.take(0, 1)
    assert (prompt.tokens, prompt.images) == (stock.prompt(images), images)
    assert isinstance(prompt.content, str) or prompt.content == [user("<image>" * len(images) + "what?")]


def test_a_hubs_image_feature_under_any_name(tokenizer, stock, tmp_path):
    rows = [{"prompt": "what?", "photo": {"bytes": PNG, "path": "gone.png"}}]
    file = tmp_path / "rows.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    (prompt,) = data_sets(file, None, tokenizer, columns={"images": "photo"}).prompts.take(0, 1)
    assert (prompt.tokens, prompt.images) == (stock.prompt((PNG,)), (PNG,))


def test_only_the_assistants_text_is_learned_and_no_image_is_truncated(read, stock, tokenizer):
    turns = [user("<image>what?"), assistant("red"), user("and <image>?"), assistant("blue")]
    rows = [{"messages": turns, "images": ["a.png", "tall"]}]
    (sample,) = read(rows, SFT).examples.take(0, 1)[0].samples
    parts = [[{"type": "image"}, WHAT], "red", ["and ", {"type": "image"}, "?"], "blue"]
    for turn, content in zip(turns, parts, strict=True):
        listed = [content] if isinstance(content, str) else content
        parts[parts.index(content)] = turn | {"content": list(map(_part, listed))}
    expected = stock.processed(stock.processor.apply_chat_template(parts), (PNG, TALL))["input_ids"][0].tolist()
    assert ([*sample.prompt, *sample.completion.tokens], sample.images) == (expected, (PNG, TALL))
    learned = list(compress(sample.completion.tokens, sample.completion.loss_mask))
    assert tokenizer.decode(learned) == "red</s>blue</s>"

    (truncated,) = read(rows, SFT, overlong="truncate", maxTokens=len(sample) - 2).examples.take(0, 1)[0].samples
    assert (len(truncated), truncated.images) == (len(sample) - 2, (PNG, TALL))
    with pytest.raises(UserError, match="every conversation has more than"):
        read(rows, SFT, overlong="truncate", maxTokens=len(sample) - 12)


def _part(item):
    return {"type": "text", "text": item} if isinstance(item, str) else item


def test_both_sides_of_a_pair_have_the_image(read, stock):
    (pair,) = read([{"prompt": "what?", "chosen": "a", "rejected": "b", "image": "a.png"}], DPO).examples.take(0, 1)
    assert [(side.prompt, side.images) for side in pair.samples] == [(stock.prompt((PNG,)), (PNG,))] * 2


@pytest.mark.parametrize("path", ["qwen3_vl", pytest.param("idefics3", marks=pytest.mark.slow)], indirect=True)
def test_the_fingerprint_and_the_cache_notice_a_changed_image(read, stock, tmp_path):
    rows = [{"prompt": "what?", "image": "a.png"}, {"prompt": "what?"}]
    small = picture(3, (32, 8))
    settings = {"cache": tmp_path / "cache", "maxPromptTokens": len(stock.prompt((small,)))}
    (tmp_path / "a.png").write_bytes(small)
    first = read(rows, **settings)
    again = read(rows, **settings)
    (tmp_path / "a.png").write_bytes(picture(3, (32, 32)))
    changed = read(rows, **settings)
    assert first.fingerprint == again.fingerprint != changed.fingerprint
    assert (len(again.prompts), len(changed.prompts)) == (2, 1)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "b.png"}, "the image b.png cannot be read: No such file"),
        ({"image": "."}, r"the image \. is no file"),
        ({"image": "rows.jsonl"}, "the image rows.jsonl is not an image in one of the formats PNG"),
        ({"image": f"data:image/png;base64,{base64.b64encode(PNG[:200]).decode()}"}, "image 1 is damaged"),
        ({"images": ["a.png", "data:image/png;base64,?"]}, "image 2 is not valid base64"),
        ({"image": "https://pictures.invalid/a.png"}, "image 1 is a URL, and a run fetches none"),
        ({"image": True}, "image 1 must be a path, bytes or a data: URI, but is True"),
        ({"prompt": "<image> and <image>", "image": "a.png"}, "the row has 1 images for 2 <image> marks"),
        ({"prompt": "<image>"}, "the row has 0 images for 1 <image> marks"),
        ({"images": ["a.png"] * 65}, "the row has 65 images, and the limit is 64"),
    ],
)
def test_a_bad_image_is_named_with_its_row(read, row, words):
    with pytest.raises(UserError, match=f"rows.jsonl:2: {words}"):
        read([{"prompt": "fine", "image": "a.png"}, {"prompt": "what?"} | row])


def test_a_placeholder_in_the_text_is_refused(read, stock):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: the rendered row has 2 image tokens for 1 images"):
        read([{"prompt": "what?", "completion": stock.processor.image_token, "image": "a.png"}], SFT)


def test_a_huge_image_is_refused_before_it_is_decoded(read, tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "wide.png")
    with (tmp_path / "heavy.png").open("wb") as stream:
        stream.truncate(image_files._MAX_IMAGE_BYTES + 1)
    for name, words in (("wide.png", "50,000,000 pixels"), ("heavy.png", "32 MiB")):
        with pytest.raises(UserError, match=f"rows.jsonl:1: the image {name} has more than {words}"):
            read([{"prompt": "what?", "image": name}])


def test_a_text_model_refuses_images_but_not_a_column_of_that_name(tmp_path):
    def read(row):
        return data_sets(write_rows(tmp_path / "rows.jsonl", [row]))

    for row in ({"prompt": "a", "image": "a.png"}, {"prompt": json.dumps([user([{"type": "image"}, WHAT])])}):
        with pytest.raises(UserError, match=r"rows\.jsonl:1: .* but the model takes only text"):
            read(row)
    assert read({"prompt": "an <image> tag", "image": "ubuntu:24.04"}).prompts.take(0, 1)[0].images == ()


def test_an_image_is_decoded_as_a_viewer_shows_it():
    def seen(image, **options):
        file = io.BytesIO()
        image.save(file, "PNG", **options)
        return vision.decode_image(file.getvalue())

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    assert seen(Image.new("RGB", (3, 2)), exif=turned).size == (2, 3)
    assert seen(Image.new("RGBA", (1, 1))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(Image.new("I;16", (1, 1), 100 * 257)).getpixel((0, 0)) == (100, 100, 100)
