import io

import torch

from otx_opt.network.compact import compact_weights, expanded


def test_shared_tensors_are_stored_once_in_16_bits_and_fragile_ones_whole():
    body, tiny_filters = torch.randn(256, 1024), torch.randn(4, 8) * torch.tensor([1, 1e-9, 1, 1])[:, None]
    tensors = {"body": body, "fragile": tiny_filters, "variance": torch.full([4], 1e-9)}
    states = [(name, {"state_dict": {key: each.clone() for key, each in tensors.items()}}) for name in "abc"]
    stored = compact_weights([*states, ("exported", {})])
    assert len(stored) < 0.55 * body.nbytes
    read = torch.load(io.BytesIO(stored))
    for key, tensor in expanded(read["c"])["state_dict"].items():
        torch.testing.assert_close(tensor, tensors[key], rtol=1e-3, atol=1e-7 * (key == "body"))
    assert expanded(read["exported"]) == {}
