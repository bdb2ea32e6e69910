"""Which weights to keep. A mask is True for those."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad


def magnitude_masks(
    tensors: Mapping[str, Tensor], sparsity: float, mask_type: str = "unstructured", *, together: bool = False
) -> dict[str, Tensor]:
    """`mask_type` is `unstructured`, a block as `1x4`, or `2:4`."""
    if ":" in mask_type:
        kept, size = map(int, mask_type.split(":"))
        return {name: _n_of_m(tensor, kept, size, sparsity) for name, tensor in tensors.items()}
    if mask_type == "unstructured":
        return keep_largest({name: tensor.abs() for name, tensor in tensors.items()}, sparsity, together=together)
    outputs, inputs = map(int, mask_type.split("x"))
    scores = {name: _blocks(tensor.abs(), outputs, inputs).nanmean((1, 3), True) for name, tensor in tensors.items()}
    return {
        name: _unblocked(mask.expand(-1, outputs, -1, inputs, -1), tensors[name])
        for name, mask in keep_largest(scores, sparsity, together=together).items()
    }


def structured_masks(tensors: Mapping[str, Tensor], sparsity: float, mask_type: str) -> dict[str, Tensor]:
    """All tensors lose the same filters, or channels."""
    axes = {name: int(mask_type == "channel" and tensor.ndim > 1) for name, tensor in tensors.items()}
    if len({tensor.shape[axes[name]] for name, tensor in tensors.items()}) > 1:
        raise ValueError("The tensors differ in size.")
    squares = [tensor.movedim(axes[name], 0)[..., None].flatten(1).square().sum(1) for name, tensor in tensors.items()]
    kept = _all_but_smallest(torch.stack(squares).sum(0), sparsity)
    return {
        name: kept.view(-1, *[1] * (tensor.ndim - 1 - axes[name])).expand_as(tensor).clone()
        for name, tensor in tensors.items()
    }


def keep_largest(scores: Mapping[str, Tensor], sparsity: float, *, together: bool) -> dict[str, Tensor]:
    flat = [each.flatten() for each in scores.values()]
    if together:
        masks = list(_all_but_smallest(torch.cat(flat), sparsity).split([len(each) for each in flat]))
    else:
        masks = [_all_but_smallest(each, sparsity) for each in flat]
    return {name: mask.view(each.shape) for (name, each), mask in zip(scores.items(), masks, strict=True)}


def _all_but_smallest(scores: Tensor, sparsity: float) -> Tensor:
    """Takes exactly that share, rounded up, also among equal scores."""
    if not (count := math.ceil(sparsity * len(scores) - 1e-6)):
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = scores.kthvalue(count).values
    kept = scores > threshold
    ties = (scores == threshold).nonzero()[:, 0]
    kept[ties[count - int((scores < threshold).sum()) :]] = True
    return kept


def _n_of_m(tensor: Tensor, kept: int, size: int, sparsity: float) -> Tensor:
    """On the way to its full sparsity, it takes the smallest of the weights that the pattern will take."""
    groups = _blocks(tensor.abs(), 1, size).nan_to_num(-1)
    spare = _unblocked(groups.argsort(dim=3, descending=True, stable=True).argsort(3) >= kept, tensor)
    share = sparsity / (1 - kept / size) if kept < size else 0
    mask = ~spare
    mask[spare] = _all_but_smallest(tensor.abs()[spare], 1 if share > 0.99 else share)
    return mask


def _blocks(tensor: Tensor, outputs: int, inputs: int) -> Tensor:
    """As (output blocks, outputs, input blocks, inputs, kernel places), padded with NaN. A vector is one row."""
    table = _as_table(tensor)
    padded = pad(table, (0, 0, 0, -table.shape[1] % inputs, 0, -table.shape[0] % outputs), value=math.nan)
    return padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, outputs))


def _unblocked(blocks: Tensor, like: Tensor) -> Tensor:
    rows, columns, _ = _as_table(like).shape
    return blocks.flatten(2, 3).flatten(0, 1)[:rows, :columns].reshape(like.shape)


def _as_table(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor)[..., None].flatten(2)
