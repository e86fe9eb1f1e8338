import torch
from support import toys

from jaxgen import decode


def test_torch_tensors():
    model, inputs = toys.trigram(toys.trigram_table(8)), toys.padded([[1, 2, 4], [5]])
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    expected = decode.generate(model, **inputs, max_new_tokens=5, eos_token_id=[3])
    toys.assert_same(decode.generate(model, **tensors, max_new_tokens=5, eos_token_id=torch.tensor([3])), expected)
    ragged = [torch.tensor([1, 2, 4]), torch.tensor([5])]
    toys.assert_same(decode.generate(model, ragged, max_new_tokens=torch.tensor(5), eos_token_id=3), expected)
    toys.assert_same(
        decode.score(model, **tensors, targets=ragged), decode.score(model, **inputs, targets=[[1, 2, 4], [5]])
    )
