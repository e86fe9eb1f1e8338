"""Reward and value models go from transformers and PEFT to jaxgen and back."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx
from support import oracle, toys
from support.checkpoints import assert_same_weights, edit_tensors, tuned
from support.text import chats, families

import jaxgen
from benchmarks.tiny import TINY
from jaxgen import decode, models

pytestmark = pytest.mark.filterwarnings("error:loading the checkpoint without")

ROWS = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [14], [15, 16, 17, 4]]
AUTO = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}
LABELS = {0: "bad", 1: "fair", 2: "good"}


def config_of(name, **changes):
    return transformers.AutoConfig.for_model(**oracle.config_json(*TINY[name]) | changes)


def decoders(*quick, kind=None):
    """Those that transformers has such a class for."""
    names = [name for name in TINY if not config_of(name).is_encoder_decoder]
    among = [name for name in names if kind is None or type(config_of(name)) in AUTO[kind]._model_mapping]
    return [pytest.param(name, kind, marks=[] if name in quick else [pytest.mark.slow]) for name in among]


def classifier(config, kind="sequence"):
    return oracle.randomized(AUTO[kind].from_config(config, dtype=torch.float32, attn_implementation="eager").eval())


@torch.no_grad()
def assert_same_outputs(ours, theirs):
    expected = [theirs.eval()(torch.tensor([row])).logits[0].numpy() for row in ROWS]
    outputs = np.asarray(decode.classify(ours, **toys.padded(ROWS), per_token=expected[0].ndim == 2))
    for got, row, wanted in zip(outputs, ROWS, expected, strict=True):
        np.testing.assert_allclose(got[-len(row) :] if got.ndim == 2 else got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "kind"), decoders("llama", kind="sequence") + decoders("gpt2", kind="token"))
def test_a_classifier_loads_and_saves(name, kind, tmp_path):
    (theirs := classifier(config_of(name, id2label=LABELS), kind)).save_pretrained(tmp_path)
    ours = jaxgen.load_model(tmp_path)
    assert ours.label_names == ("bad", "fair", "good")
    assert_same_outputs(ours, theirs)

    for source in (ours, models.add_head(oracle.tiny(name).ours, ours.label_names, kind=kind)):
        jaxgen.save_model(newer := tuned(source), tmp_path / "newer")
        assert_same_weights(jaxgen.load_model(tmp_path / "newer"), newer)
        again = AUTO[kind].from_pretrained(tmp_path / "newer", attn_implementation="eager")
        assert again.config.id2label == LABELS
        assert_same_outputs(newer, again)


@pytest.mark.parametrize(("name", "_"), decoders("llama"))
def test_trls_value_head_is_a_linear_layer_on_the_last_hidden_state(name, _, tmp_path):
    theirs = oracle.tiny(name).theirs
    with torch.no_grad():
        hidden = theirs(torch.tensor(ROWS[:1]), output_hidden_states=True).hidden_states[-1].numpy()
    weight, bias = np.random.default_rng(0).standard_normal((1, hidden.shape[-1]), np.float32), np.float32([0.5])
    theirs.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {"v_head.summary.weight": weight, "v_head.summary.bias": bias})
    ours = jaxgen.load_model(tmp_path)
    values = decode.classify(ours, ROWS[0][5:], prefix=decode.prefill(ours, ROWS[0][:5]), per_token=True)
    np.testing.assert_allclose(values, hidden[:, 5:] @ weight.T + bias, rtol=1e-4, atol=1e-4)
    oracle.assert_same_logits(ours, theirs, [[5, 6]], [[7, 8]])
    jaxgen.save_model(ours, tmp_path / "again")
    assert_same_weights(jaxgen.load_model(tmp_path / "again"), ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_multimodal_classifier(name, tmp_path):
    config = oracle.random_multimodal(name).config
    config.id2label = LABELS
    (theirs := classifier(config)).save_pretrained(tmp_path)
    ours = jaxgen.load_model(tmp_path)
    assert ours.label_names == ("bad", "fair", "good")
    assert_same_outputs(ours, theirs)


def test_the_gradient_of_a_preference_and_no_generation_without_a_language_head(tmp_path):
    (theirs := classifier(config_of("llama", num_labels=1, tie_word_embeddings=False))).save_pretrained(tmp_path)
    ours = jaxgen.load_model(tmp_path)
    chosen, rejected = (theirs(torch.tensor([row])).logits.sum() for row in ROWS[::2])
    torch.nn.functional.softplus(rejected - chosen).backward()

    def loss(model):
        chosen, rejected = decode.classify(model, ROWS[::2])[:, 0]
        return jax.nn.softplus(rejected - chosen)

    gradient = jax.jit(jax.grad(loss))(ours)
    for got, wanted in [(gradient.classifier, theirs.score), (gradient.embedding, theirs.model.embed_tokens)]:
        np.testing.assert_allclose(got.weight[...], wanted.weight.grad, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="classification head in place of"):
        decode.generate(ours, ROWS, max_new_tokens=2)
    jaxgen.save_model(ours, tmp_path / "again")
    assert not jaxgen.load_model(tmp_path / "again").predicts_tokens


@pytest.mark.parametrize(("name", "kind", "task"), [("llama", "sequence", "SEQ_CLS"), ("gpt2", "token", "TOKEN_CLS")])
def test_an_adapter_carries_its_head(name, kind, task, tmp_path):
    def base():
        return AUTO[kind].from_pretrained(oracle.tiny(name).folder, num_labels=3, attn_implementation="eager")

    theirs = oracle.randomized(peft.get_peft_model(base(), peft.LoraConfig(task_type=task, r=2)))
    theirs.save_pretrained(tmp_path)
    assert_same_outputs(ours := jaxgen.load_model(tmp_path), theirs)

    graph, trained, frozen = nnx.split(ours, nnx.Any(nnx.LoRAParam, nnx.PathContains("classifier")), ...)
    models.save_adapter(newer := nnx.merge(graph, tuned(trained), frozen), tmp_path / "newer")
    assert_same_weights(jaxgen.load_model(tmp_path / "newer"), newer)
    assert_same_outputs(newer, peft.PeftModel.from_pretrained(base(), tmp_path / "newer"))


def test_a_pipeline_classifies_whole_texts_and_chats(tmp_path):
    tok = chats.tokenizer("qwen2_5")
    (theirs := classifier(config_of("llama", vocab_size=len(tok), pad_token_id=None))).save_pretrained(tmp_path)
    pipe, long = jaxgen.Pipeline(jaxgen.load_model(tmp_path), tok), "All of these begin alike. " * 8
    talks = [[{"role": "user", "content": long}, {"role": "assistant", "content": text}] for text in ("Yes.", "No!")]
    prompts, episode = [*talks, "A text.", talks[0][:1], [5, 6]], chats.pipeline("qwen2_5").episode(chats.QUESTION)
    rows = [
        tok.encode(prompt) if isinstance(prompt, str) else tok.apply_chat_template(prompt, return_dict=False)
        for prompt in prompts[:-1]
    ]
    expected = [theirs(torch.tensor([row])).logits[0].detach() for row in [*rows, [5, 6], episode.tokens]]
    np.testing.assert_allclose(pipe.classify([*prompts, episode], batch_size=2), expected, atol=2e-4)
    assert pipe.classify([]).shape == (0, 2)
    with pytest.raises(jaxgen.text.PromptError, match="prompt 1: it holds the id 9999"):
        pipe.classify(["A", [9999]])
    with pytest.raises(ValueError, match="no classification head"):
        families.pipeline("bytes").classify("A")


@torch.no_grad()
def test_a_reward_is_read_before_the_pad_ids_at_the_end(tmp_path):
    (theirs := classifier(config_of("llama", pad_token_id=4, eos_token_id=4))).save_pretrained(tmp_path)
    ours, rows = jaxgen.load_model(tmp_path), [[5, 6, 4], [5, 4, 7, 4, 4], [4, 4], [4, 8]]
    expected = np.concatenate([theirs(torch.tensor([row])).logits for row in rows])
    for call in (decode.classify, jax.jit(decode.classify)):
        np.testing.assert_allclose(call(ours, **toys.padded(rows)), expected, atol=1e-4)
    np.testing.assert_allclose(
        decode.classify(ours, [[4]], prefix=decode.prefill(ours, [[5, 6]])), expected[:1], atol=1e-4
    )
    with pytest.raises(ValueError, match="only the pad id 4 after its prefix"):
        decode.classify(ours, prefix=decode.prefill(ours, rows[:1]))
