"""How a backend lays parameters and gradients out over ranks. A new backend is a subclass and a line in `detect`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainwarden.probes.internals import live_instances
from trainwarden_core.model import Setup
from trainwarden_core.records import NormScope

NOT_HERE = torch.empty(0, device="cpu")
"""In place of a gradient or a value of which this rank holds nothing."""


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter of the model, and where this rank finds it."""

    attribute: str
    parameter: Tensor
    """What the optimizer holds and `requires_grad` is read from. Under FSDP1 many slots may share one."""
    shape: tuple[int, ...]
    piece: slice | None = None
    """This slot's part of a flat parameter's local shard."""


class Sharding(NamedTuple):
    norms: NormScope = "global"
    shard: int = 0
    shards: int = 1


class Backend:
    """One process, or replicas that each hold the whole model."""

    setup = Setup()
    sharding = Sharding()
    hidden: Mapping[str, str] = {}
    """The probes that cannot see through this backend, and why."""

    def slots(self, module: nn.Module) -> Iterator[Slot]:
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
                yield Slot(attribute, parameter, shape)

    def values(self, slot: Slot) -> Tensor:
        """This rank's part of the weight, outside forward and backward."""
        return slot.parameter

    def gradients(self, slots: Sequence[Slot]) -> list[Tensor | None]:
        """This rank's part of each gradient after the reduction: `NOT_HERE`, or None where there is no gradient."""
        return [slot.parameter.grad for slot in slots]


class Replicated(Backend):
    def __init__(self, ddp: nn.parallel.DistributedDataParallel | None) -> None:
        strict = ddp is not None and not ddp.find_unused_parameters and not ddp.static_graph
        self.setup = Setup(ddp=ddp is not None, needs_every_gradient=strict, data_parallel=ddp is not None)
        self.sharding = Sharding("global" if ddp else "local")
        if ddp is not None and ddp.parameters_to_ignore:
            self.hidden = {"replicas": "DDP is told to leave some parameters apart"}


SHARDED_FILES = "the weights are sharded over ranks"


class DistributedTensors(Backend):
    """FSDP2 and tensor parallelism."""

    hidden: Mapping[str, str] = dict.fromkeys(("replicas", "restores", "origins"), SHARDED_FILES)

    def __init__(self, parameters: Sequence[Any], fully_sharded: bool) -> None:
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        plain_fsdp = fully_sharded and all("tp" not in (p.device_mesh.mesh_dim_names or ()) for p in parameters)
        self.setup = Setup(sharded=True, data_parallel=plain_fsdp)
        self.sharding = Sharding("shard", rank, ranks)
        self._rank = rank

    def values(self, slot: Slot) -> Tensor:
        return getattr(slot.parameter, "_local_tensor", slot.parameter)

    def gradients(self, slots: Sequence[Slot]) -> list[Tensor | None]:
        return [self._counted_here(slot.parameter.grad) for slot in slots]

    def _counted_here(self, gradient: Any) -> Tensor | None:
        """Of ranks that hold the same part, only the first reports it, so that squares add up over all ranks."""
        if gradient is None:
            return None
        if not _is_distributed(gradient):
            return gradient if self._rank == 0 else NOT_HERE  # type: ignore[no-any-return]
        position = zip(gradient.placements, gradient.device_mesh.get_coordinate(), strict=True)
        is_copy = any(placement.is_replicate() and coordinate for placement, coordinate in position)
        return NOT_HERE if is_copy else gradient._local_tensor


class FlatParameters(Backend):
    """FSDP1, with or without `use_orig_params`."""

    hidden: Mapping[str, str] = {
        **dict.fromkeys(("replicas", "restores", "origins", "ties"), SHARDED_FILES),
        "accumulation": "FSDP1 keeps gradients out of sight between backward passes",
    }

    def __init__(self, units: Sequence[Any]) -> None:
        self._slots: dict[nn.Module, list[Slot]] = {}
        self._flat: dict[Slot, Tensor] = {}
        handles = [unit._handle for unit in units if unit._handle is not None]
        for handle in handles:
            flat = handle.flat_param
            for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
                start, size = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
                parameter = flat if flat._params is None else flat._params[index]
                slot = Slot(info.param_name, parameter, tuple(flat._shapes[index]), slice(start, start + size))
                self._slots.setdefault(info.module, []).append(slot)
                self._flat[slot] = flat
        self._flat_ids = {id(handle.flat_param) for handle in handles}
        self._managed = {
            (id(i.module), i.param_name)
            for h in handles
            for i in (*h.flat_param._param_infos, *h.flat_param._shared_param_infos)
        }
        self.setup = Setup(sharded=True, data_parallel=True)
        if sharded := next((handle for handle in handles if handle.uses_sharded_strategy), None):
            self.sharding = Sharding("shard", sharded.rank, sharded.world_size)

    def slots(self, module: nn.Module) -> Iterator[Slot]:
        yield from self._slots.get(module, ())
        for slot in super().slots(module):
            if id(slot.parameter) not in self._flat_ids and (id(module), slot.attribute) not in self._managed:
                yield slot

    def values(self, slot: Slot) -> Tensor:
        flat: Any = self._flat.get(slot)
        return slot.parameter if flat is None else flat._local_shard[slot.piece]

    def gradients(self, slots: Sequence[Slot]) -> list[Tensor | None]:
        return [self._gradient(slot) for slot in slots]

    def _gradient(self, slot: Slot) -> Tensor | None:
        gradient = slot.parameter.grad
        if slot.piece is None:
            return NOT_HERE if gradient is not None and self.sharding.shard else gradient
        if slot.piece.start == slot.piece.stop:
            return NOT_HERE
        return gradient[slot.piece] if gradient is not None and slot.parameter is self._flat[slot] else gradient


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _instances(modules: Sequence[nn.Module], package: str, name: str) -> list[Any]:
    """Without importing the package: if nobody has, there are none."""
    wanted = getattr(sys.modules.get(package), name, ())
    return [module for module in modules if isinstance(module, wanted)]


def detect(outermost: nn.Module) -> Backend:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return Backend()
    modules = list(outermost.modules())
    if units := _instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return FlatParameters(units)
    if distributed := [parameter for parameter in outermost.parameters() if _is_distributed(parameter)]:
        return DistributedTensors(distributed, any(hasattr(module, "reshard") for module in modules))
    if torch.distributed.get_world_size() == 1:
        return Backend()
    ddp = nn.parallel.DistributedDataParallel
    wrappers = [module for module in modules if isinstance(module, ddp)] or [
        wrapper for wrapper in live_instances(ddp) if outermost in wrapper.modules()
    ]
    return Replicated(wrappers[0] if wrappers else None)
