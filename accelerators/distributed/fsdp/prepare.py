"""The part of `Device.shard` that is the same for every engine."""

from __future__ import annotations

import warnings
import weakref

import torch

from accelerators._interfaces.driver import Driver, require_capability
from accelerators._utils.tensors import dtype_name, dtype_named
from accelerators.distributed.every_rank import on_every_rank
from accelerators.distributed.fsdp import checks
from accelerators.distributed.fsdp.gradient_hooks import put_hooks, take_hooks
from accelerators.distributed.fsdp.plan import Engine, Options, Plan, Unit
from accelerators.distributed.fsdp.single_rank import single_rank
from accelerators.distributed.fsdp.stale_optimizers import mark_replaced, own_attributes
from accelerators.distributed.fsdp.units import find_blocks, make_units, outermost, replace_tensors
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.distributed.weights.source import Part, StartingValues
from accelerators.distributed.weights.ties import restore_ties
from accelerators.protocol import Group
from accelerators.protocol._parallel import ParallelModule


def shard(
    device: Driver, group: Group | None, module: torch.nn.Module, options: Options, engine: Engine
) -> ParallelModule:
    """Check the module, find its blocks and the source of its values, and hand it to the engine."""
    group = group if group and group.world_size > 1 else None
    # The call may stand inside the block in which the module was built on meta.
    with torch.device("cpu"):
        with on_every_rank(group):
            if group:
                require_capability(device, "shard")
                if options.mesh is not None:
                    require_capability(device, "mesh")
            checks.check_options(device, group.world_size if group else 1, options)
            checks.check_module(module, options)
            restore_ties(module)
            hooks = take_hooks(module)
            blocks = find_blocks(module, options.blocks)
        checks.check_same(group, checks.describe_options(options))
        peers = _ranks_of_one_model(group, module, options) if group else None
        with on_every_rank(group):
            checks.check_same(peers, checks.describe_module(module, blocks))
            if peers:
                checks.check_gradients(module)
                checks.check_ties(module)
                engine.check(device, peers, make_units(module, blocks), options)
            source = StartingValues(peers, module, options.weights)
            buffers = device.to({name: buffer.clone() for name, buffer in source.buffers().items()})
        dtypes = {name: _used_in(device, each, _dtype_for(name, options)) for name, each in module.named_parameters()}
        replaced = weakref.WeakValueDictionary(module.named_parameters())  # Weak, to free each once it is read.
        _empty(device, module, buffers, options.dtype)
        if options.prepare:
            options.prepare(module)
        units = make_units(module, blocks)
        recomputed = outermost(blocks) if options.recompute else []
        if options.recompute and not blocks:
            warnings.warn("recompute=True does nothing, as no blocks were found. Pass blocks=.", stacklevel=3)

        def read(unit: Unit, part: Part) -> dict[str, torch.Tensor]:
            return source.read(unit.parameters, part)

        plan = Plan(device, peers, module, options, units, dtypes, list(blocks.values()), recomputed, read)
        model = engine.shard(plan) if peers else single_rank(plan)
    put_hooks(module, hooks)
    mark_replaced(dict(replaced))
    vars(module)["_accelerators_sharded"] = True
    device.mark_step()
    return model


def _ranks_of_one_model(group: Group, module: torch.nn.Module, options: Options) -> Group:
    """The ranks along the mesh and along the parameters' own axes. Others may hold other models, as in a pipeline."""
    if options.mesh is None or options.prepare:
        return group
    firsts = group.all_gather_object(int(options.mesh.mesh.min()))
    meshes = {parameter.device_mesh for parameter in module.parameters() if is_dtensor(parameter)}
    color = min(firsts[rank] for rank in (group.rank, *(r for mesh in meshes for r in mesh.mesh.flatten().tolist())))
    return group if len(set(group.all_gather_object(color))) == 1 else group.split(color)


def _empty(
    device: Driver, module: torch.nn.Module, buffers: dict[str, torch.Tensor], dtype: torch.dtype | None
) -> None:
    """Give the module its buffers, and parameters on `meta` for the engine to fill."""
    parameters = dict(module.named_parameters())
    replacements = {id(buffer): buffers[name] for name, buffer in module.named_buffers()}
    replacements |= {id(parameter): _on_meta(device, parameter, dtype) for parameter in parameters.values()}
    replace_tensors(module, replacements)


def _dtype_for(name: str, options: Options) -> torch.dtype | None:
    """A parametrization computes beside float32 buffers, as spectral norm does. Autocast then narrows its result."""
    is_original = "parametrizations" in name.split(".") or name.endswith("_orig")
    return torch.float32 if options.dtype and is_original else options.dtype


def _used_in(device: Driver, parameter: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    name = dtype_name(dtype if dtype and parameter.is_floating_point() else parameter.dtype)
    return dtype_named(device.dtypes.replaced.get(name, name))


def _on_meta(device: Driver, parameter: torch.nn.Parameter, dtype: torch.dtype | None) -> torch.nn.Parameter:
    # An update is too small to change a weight in half precision, so a trainable one is kept in float32.
    needs_master = dtype is not None or (parameter.requires_grad and parameter.itemsize < 4)
    stored = _used_in(device, parameter, torch.float32 if needs_master else None)
    empty = torch.empty_like(parameter.detach(), dtype=stored, device="meta", memory_format=torch.contiguous_format)
    new = torch.nn.Parameter(empty, parameter.requires_grad)
    if not is_dtensor(parameter):
        vars(new).update(own_attributes(parameter))
    return new
