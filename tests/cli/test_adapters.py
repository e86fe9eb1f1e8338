import jax
from flax import nnx
from support.checkpoints import tuned
from support.text import families

import jaxgen


def test_an_adapter_beside_its_base_and_by_itself(run, tmp_path):
    pipe = families.pipeline("bytes")
    jaxgen.save_model(pipe.model, tmp_path / "base")
    pipe.tokenizer.save_pretrained(tmp_path / "base")
    fresh = jaxgen.models.add_lora(jaxgen.load_model(tmp_path / "base"), 2, key=jax.random.key(0), alpha=16)
    graph, factors, frozen = nnx.split(fresh, nnx.LoRAParam, ...)
    jaxgen.models.save_adapter(model := nnx.merge(graph, tuned(factors), frozen), tmp_path / "adapter")
    expected, plain = (
        each("the river", max_new_tokens=8).generations[0][0].text
        for each in (jaxgen.Pipeline(model, pipe.tokenizer), pipe)
    )
    assert expected != plain

    for name, *flags in (["adapter"], ["base", "--adapter", "adapter"]):
        ran = run("generate", name, "the river", *flags, "--max-new-tokens", 8, "--json")
        assert [record["text"] for record in ran.records] == [expected], ran.err
