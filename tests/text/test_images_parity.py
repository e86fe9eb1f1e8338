"""Pictures in chats, on SmolVLM's real weights and processor against transformers, and through the other processors."""

import base64
import functools
import io
import json
import runpy
from pathlib import Path

import matplotlib.image
import numpy as np
import openai
import pytest
import transformers
from PIL import Image, ImageDraw
from support import toys
from support.text import families
from support.text.serving import NAME, serving

import jaxgen
from jaxgen import decode
from jaxgen.cli import main
from jaxgen.text import PromptError
from jaxgen.text._prompts.chats import Chat
from jaxgen.text._tokens.tokenizer import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEW = {"max_new_tokens": 4, "do_sample": False}


def shape(colour, size=(90, 60)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((20, 5, 70, 55), colour)
    return image


def chat(*images, text="What colour is it?"):
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def data_url(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def sent(*urls):
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), *chat()[0]["content"]]
    return [{"role": "user", "content": parts}]


def processed(processor, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **options)


@pytest.fixture(scope="module")
def pipe():
    pipe = jaxgen.Pipeline.from_pretrained(SMOLVLM, vision=True)
    pipe.processor.image_processor.do_image_splitting = False  # One tile, where there would be 13.
    return pipe


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32").eval()


@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_padded_batch_with_no_image_one_and_two_gives_transformers_tokens(pipe, theirs, beams):
    chats, settings = [chat(), chat(shape("red")), chat(shape("blue"), shape("red"))], {**FEW, "num_beams": beams}
    each = [processed(pipe.processor, own) for own in chats]
    expected = [theirs.generate(**own, **settings)[0, own.input_ids.shape[1] :].tolist() for own in each]
    results = pipe(chats, **settings).generations
    assert [own[0].tokens for own in results] == expected
    assert "red" in results[1][0].text.lower()

    texts = [pipe.processor.apply_chat_template(own, add_generation_prompt=True) for own in chats]
    images = [[part["image"] for part in own[0]["content"][:-1]] for own in chats]
    batch = dict(pipe.processor(text=texts, images=images, padding=True, return_tensors="np"))
    ids, mask = batch.pop("input_ids"), batch.pop("attention_mask")
    out = decode.generate(pipe.model, ids, attention_mask=mask, images=batch, generation_config=settings)
    assert [own[0] for own in out.tolist()] == expected


def assert_prepared_alike(processor, ours, theirs):
    parsed = Chat.parse(Tokenizer(jaxgen.Pipeline(toys.transformer(), processor).tokenizer, processor), ours, {})
    expected = processed(processor, theirs)
    assert parsed.ids() == expected.input_ids[0].tolist()
    pixels = np.concatenate([own["pixel_values"].ravel() for own in parsed.images()])
    np.testing.assert_array_equal(pixels, expected.pixel_values.ravel())


def test_alpha_palettes_and_rotations_in_any_form_give_transformers_pixels(pipe, tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    (clear := shape("red").convert("RGBA")).putalpha(100)
    for image, options in (
        (clear, {}),
        (shape("blue").quantize(4), {"transparency": 0}),
        (shape("red"), {"exif": turned}),
    ):
        image.save(path := tmp_path / "image.png", **options)
        with Image.open(path) as opened:
            for ours in chat(path), chat(opened), sent(data_url(image, **options)):
                assert_prepared_alike(pipe.processor, ours, chat(str(path)))
    assert_prepared_alike(pipe.processor, chat(np.asarray(shape("red"))), chat(shape("red")))


def test_tiles_and_content_that_is_one_string():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    later = [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "Sure?"}]
    in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in later]
    assert_prepared_alike(processor, chat(shape("red")) + later, chat(shape("red")) + in_parts)


TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}MARK{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}{% endfor %}<assistant>"
)
TOKENS = {"image_token": "<|image_pad|>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
TOKENS |= {"audio_token": "<sound>", "boa_token": "<boa>", "eoa_token": "<eoa>"}


@pytest.mark.parametrize(
    ("kind", "images", "mark"),
    [
        ("Gemma3Processor", "Gemma3ImageProcessorPil", "<boi>"),
        ("Gemma4Processor", "Gemma4ImageProcessorPil", "<|image_pad|>"),
        ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil", "<boi><|image_pad|><eoi>"),
    ],
)
def test_the_processors_of_the_other_families(kind, images, mark, tmp_path):
    from jaxgen.text._loading import _load_processor

    families.new_tokenizer("bytes").save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=TOKENS, pad_token="<pad>")
    tokenizer.save_pretrained(tmp_path)
    getattr(transformers, images)().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("MARK", mark))
    model_type = {"Gemma3Processor": "gemma3", "Gemma4Processor": "gemma4", "Qwen3VLProcessor": "qwen3_vl"}[kind]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    processor = _load_processor(tmp_path)
    assert type(processor).__name__ == kind
    assert_prepared_alike(processor, *[chat(shape("red"), shape("blue", (64, 200)))] * 2)


@pytest.mark.slow
def test_an_episode_keeps_its_images_and_scores_as_it_was_sampled(pipe):
    episode, session = pipe.episode(chat(shape("red"))), pipe.session()
    first = session(episode, **FEW).generations[0][0]
    episode = episode.extend(first, chat(shape("blue")))
    second = session(episode, **FEW).generations[0][0]
    assert second.cached_tokens > 64
    batch, logprobs = episode.pad([episode := episode.extend(second)])
    np.testing.assert_allclose(decode.score(pipe.model, **batch).logprobs, logprobs, atol=1e-3)
    assert json.loads(json.dumps(episode.to_dict()))["messages"][0]["content"][0]["image"].startswith("data:image/png")
    red, blue = pipe.score(chat(shape("red")), [" Red.", " Blue."])
    assert red.total_logprob > blue.total_logprob + 1


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (chat("https://127.0.0.1:9/a.png"), "fetches nothing"),
        (chat("missing.png"), "No such file"),
        (chat(np.zeros((4, 4, 3))), "a uint8 array"),
        (chat(shape("red"), text="<image>"), "1 images and 2 places"),
        (chat(text="<image>"), "and has no image"),
        (sent("data:image/png;base64,AAAA"), "no known format"),
        (sent(data_url(shape("red"))[:-120]), "cannot be read"),
    ],
)
def test_bad_images(pipe, messages, message):
    with pytest.raises(PromptError, match=message):
        pipe(messages)


def test_without_vision_an_image_is_an_error(pipe):
    with pytest.raises(PromptError, match="without vision=True"):
        jaxgen.Pipeline(pipe.model, pipe.tokenizer)(chat(shape("red")))


def test_the_server_takes_data_urls_within_its_limits(pipe, monkeypatch, tmp_path):
    shape("red").save(path := tmp_path / "red.png")
    url, huge = data_url(shape("red")), data_url(Image.new("1", (5000, 4000)))
    with serving(pipe, max_new_tokens=3, do_sample=False) as served:
        content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What colour is it?"}]
        response = served.client.responses.create(model=NAME, input=[{"role": "user", "content": content}])
        again = served.chat(sent(url))
        assert response.output_text == again.choices[0].message.content
        assert "red" in response.output_text.lower()
        assert again.usage.prompt_tokens_details.cached_tokens > 64

        monkeypatch.setattr("PIL.ImageFile.ImageFile.load", functools.partial(pytest.fail, "an image was decoded"))
        for messages, message in (
            (sent(str(path)), "a data: URL"),
            (chat(str(path)), "image_url"),
            (sent(*[url] * 17), "the limit is 16"),
            (sent(huge, huge), "40,000,000 pixels"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                served.chat(messages)


@pytest.mark.slow
def test_the_recipe_shows_that_attention_goes_to_the_shape(tmp_path, capsys):
    look = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "look.py"))["main"]
    look(["--plot", str(tmp_path / "look.png")])
    assert "red" in capsys.readouterr().out.lower()
    assert matplotlib.image.imread(tmp_path / "look.png").ndim == 3


def test_the_command_shows_its_images_before_the_prompt(pipe, tmp_path, monkeypatch, capsys):
    loaded = {}
    monkeypatch.setattr("jaxgen.cli._loading._set_up_environment", lambda: None)
    monkeypatch.setattr(jaxgen.Pipeline, "from_pretrained", lambda name, **options: loaded.update(options) or pipe)
    shape("red").save(path := tmp_path / "red.png")
    assert main(["generate", SMOLVLM, "What colour is it?", "--image", str(path), "--max-new-tokens", "4"]) == 0
    assert loaded["vision"]
    assert capsys.readouterr().out == pipe(chat(shape("red")), **FEW).generations[0][0].text + "\n"
