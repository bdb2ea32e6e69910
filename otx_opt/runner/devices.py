"""The device that trains, and the other processes that train along."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otx_opt.entities.hyperparameters import LearningParameters
from otx_opt.errors import InputError

T = TypeVar("T")


def _uses_cuda(options: LearningParameters) -> bool:
    return options.device != "cpu" and torch.cuda.is_available()


def trains_faster_in_half(options: LearningParameters) -> bool:
    """Whether training is on a CPU that computes in bfloat16. Others emulate it, slowly."""
    return not _uses_cuda(options) and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Devices:
    def __init__(self, options: LearningParameters) -> None:
        cuda = _uses_cuda(options)
        if options.device == "cuda" and not cuda:
            raise InputError("The job asks for a GPU, and PyTorch finds no CUDA device here.")
        replicas = DistributedDataParallelKwargs(find_unused_parameters=True)
        self._accelerator = Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=[replicas])
        self.device = self._accelerator.device if cuda else torch.device("cpu")
        self.count, self.index = self._accelerator.num_processes, self._accelerator.process_index
        if self.count > 1 and self.device.type != self._accelerator.device.type:
            raise InputError("To train on several CPU processes beside a GPU, set CUDA_VISIBLE_DEVICES to nothing.")
        # accelerate fixes its precision for the whole process, and ours must end where quantization begins.
        self._half = torch.float16 if cuda and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        scaled = bool(options.mixed_precision) and self._half == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=scaled)

    def autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._half, enabled)

    def replica(self, module: nn.Module) -> nn.Module:
        """What to call in place of the module, so that gradients are averaged over the processes."""
        if self.count == 1:
            return module
        self._accelerator.free_memory()
        return self._accelerator.prepare_model(module)

    @contextmanager
    def batch(self, replica: nn.Module, *, last: bool) -> Iterator[None]:
        """For one forward and backward pass. Gradients travel only after a step's last."""
        if self.count == 1:
            yield
            return
        with nullcontext() if last else self._accelerator.no_sync(replica), _WholeBatchNorm():
            yield

    def mean(self, value: Tensor) -> float:
        return float(self._accelerator.reduce(value, "mean") if self.count > 1 else value)

    def from_main(self, compute: Callable[[], T]) -> T:
        value = compute() if self.index == 0 else None
        return broadcast_object_list([value])[0] if self.count > 1 else value  # type: ignore[return-value]


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := gradient.clone())
        return total


class _WholeBatchNorm(TorchFunctionMode):
    """Batch statistics over all processes' images. PyTorch's SyncBatchNorm runs on GPUs only."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.batch_norm and kwargs["training"]:
            return _batch_norm(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])  # type: ignore[call-arg]
        return function(*args, **(kwargs or {}))


def _batch_norm(
    inputs: Tensor, means: Any, variances: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> Tensor:
    rows = inputs.float().movedim(1, -1)
    flat = rows.flatten(0, -2)
    sums = _SumOverProcesses.apply(torch.cat([flat.sum(0), flat.new_tensor([len(flat)])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    variance = _SumOverProcesses.apply((flat - mean).square().sum(0)) / count
    if means is not None:
        means.lerp_(mean.detach(), momentum)
        variances.lerp_(variance.detach() * count / (count - 1), momentum)
    normalized = (rows - mean) * (variance + eps).rsqrt()
    return (normalized if weight is None else normalized * weight + bias).movedim(-1, 1).to(inputs.dtype)
