"""Running a generated program: wrapped on a rank's rows, or plain on the CPU with all of them."""

import gc
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accelerators import AcceleratorError, Checkpoints, unwrap
from support.generated.modules import FEATURES, Net, losses_of

ROWS = 12
"""Of a batch on all ranks together, so that a run can go on with 1, 2, 3 or 4 of them."""
MAX_NORM = 0.5


class Plain:
    """The reference. `reverse` turns the rows around, which shows how far rounding alone moves the results."""

    def __init__(self, program, reverse=False):
        self.program, self.reverse = program, reverse
        self.generator, self.seen, self.thawed = torch.Generator().manual_seed(1), {}, False
        net = self.build()
        self.seen["start"] = {key: value.clone() for key, value in net.state_dict().items()}
        self.model, self.moving_average = self.masked(net), None
        self.optimizers = self.make_optimizers()

    # What differs between the reference and a rank.

    def wrap(self, net):
        return net.float() if self.program.precision == "bfloat16_module" else net

    def own(self, batch):
        return [each.flip(0) if self.reverse else each for each in batch]

    def mean(self, tensor):
        return tensor

    def autocast(self):
        return nullcontext()

    def no_sync(self):
        return nullcontext()

    def step(self, optimizer, closure=None):
        optimizer.step(closure)

    def clip_on_device(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return self.clip_by_hand() if any(each.is_sparse for each in gradients) else self.clip_with_torch()

    def whole(self, model):
        return {key: value.clone() for key, value in model.state_dict().items()}

    def restart(self, **more):
        pass

    def reload(self):
        pass

    # The program.

    def run(self):
        """Everything that the program has seen, by name."""
        for index, step in enumerate(self.program.steps):
            self.index = index
            self.train(step)
            for habit in step.afterwards:
                getattr(self, habit)()
        self.seen["weights"] = self.whole(self.model)
        if self.moving_average:
            self.seen["moving average"] = self.whole(self.moving_average)
        return self.seen

    def build(self, seed=0):
        torch.manual_seed(seed)
        dtype = {"float64": torch.float64, "bfloat16_module": torch.bfloat16}.get(self.program.precision)
        return Net(self.program).to(dtype or torch.float32)

    def masked(self, net):
        def mask(gradient):
            return gradient * torch.tensor([[1.0], [0.0]]).to(gradient.device, gradient.dtype)

        # That wrapper builds the module again.
        when = self.program.masks and ("after" if self.program.wrapper == "shard_from_meta" else self.program.masks)
        if when == "before":
            net.head.weight.register_hook(mask)
        model = self.wrap(net)
        if when == "after":
            unwrap(model).head.weight.register_hook(mask)
        return model

    def make_optimizers(self):
        name, named = self.program.optimizer, dict(self.model.named_parameters())
        suits = {"Muon": lambda key: named[key].dim() == 2, "SparseAdam": lambda key: "embedding" in key}
        chosen = [key for key in named if suits.get(name, bool)(key)]
        # A large eps keeps a gradient that is zero but for rounding from deciding an update's sign.
        options = {"lr": 0.05} | ({"eps": 0.01} if "Ada" in name or name == "RMSprop" else {})
        options |= {"SGD": {"momentum": 0.5, "weight_decay": 0.1}, "LBFGS": {"max_iter": 2}}.get(name, {})
        options |= {"eps": (0.01, 0.01)} if name == "Adafactor" else {}
        optimizers = [getattr(torch.optim, name)([named[key] for key in chosen], **options)]
        others = [each for key, each in named.items() if key not in chosen]
        return optimizers + ([torch.optim.SGD(others, lr=0.05)] if others else [])

    def draw(self):
        dtype = torch.float64 if self.program.precision == "float64" else torch.float32
        inputs = torch.randn(ROWS, FEATURES, generator=self.generator, dtype=dtype)
        if self.program.precision == "bfloat16_module":
            inputs = inputs.bfloat16().to(dtype if type(self) is Plain else torch.bfloat16)
        return inputs, torch.randint(5, (ROWS,), generator=self.generator), torch.full((ROWS,), 997.0)

    def losses(self, batch):
        with self.autocast():
            return losses_of(unwrap(self.model), self.model(*batch))

    def loss(self, batch):
        return sum(self.losses(batch)).mean()

    def train(self, step):
        self.drawn = self.draw(), self.draw()
        batches = [self.own(each) for each in self.drawn]
        in_closure = step.passes == "closure" or self.program.optimizer == "LBFGS"

        def gradients():
            self.model.zero_grad()
            pause = self.restart if step.restarts_inside and not in_closure else lambda **more: None
            loss = getattr(self, step.passes)(*batches, pause)
            if step.passes not in ("accumulated", "loader_accumulates"):
                pause()
            # Only the library's own clipping takes sparse gradients.
            if clip := step.clip and ("device" if self.program.optimizer == "SparseAdam" else step.clip):
                methods = {"device": self.clip_on_device, "torch": self.clip_with_torch, "by_hand": self.clip_by_hand}
                self.seen[f"norm {self.index}"] = methods[clip]()
            self.seen[f"loss {self.index}"] = loss = self.mean(loss.detach())
            return loss

        if not in_closure:
            gradients()
        for index, optimizer in enumerate(self.optimizers):
            self.step(optimizer, gradients if in_closure and index == 0 else None)

    # Forward and backward passes.

    def plain(self, batch, other, pause):
        (loss := self.loss(batch)).backward()
        return loss

    closure = plain

    def accumulated(self, batch, other, pause):
        with self.no_sync():
            self.loss(batch).backward()
        pause()
        return self.plain(other, None, None)

    def loader_accumulates(self, batch, other, pause):
        """Each row weighs as much as its id."""
        total = batch[1].sum() + other[1].sum()
        losses = []
        for each in (batch, other):
            losses.append((sum(self.losses(each)) * each[1]).sum() / total)
            losses[-1].backward()
        return sum(losses)

    def two_losses(self, batch, other, pause):
        first, second = (each.mean() for each in self.losses(batch))
        first.backward(retain_graph=True)
        second.backward()
        return first + second

    def two_forward_passes(self, batch, other, pause):
        (loss := self.loss(batch) + self.loss(other)).backward()
        return loss

    def submodules(self, batch, other, pause):
        return self._through_head(lambda net: net.encode(*batch))

    def head_outside(self, batch, other, pause):
        return self._through_head(lambda net: self.model(*batch, head=False))

    def _through_head(self, encode):
        net = unwrap(self.model)
        with self.autocast():
            loss = sum(losses_of(net, net.head(encode(net)))).mean()
        loss.backward()
        return loss

    def gradient_penalty(self, batch, other, pause):
        inputs = batch[0].detach().requires_grad_()
        losses = sum(self.losses([inputs, *batch[1:]]))
        [slopes] = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
        (loss := (losses + slopes.square().sum(1)).mean()).backward()
        return loss

    # Clipping.

    def clip_with_torch(self):
        return nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)

    def clip_by_hand(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        norm = sum((each.to_dense() if each.is_sparse else each).data.norm(2) ** 2 for each in gradients).sqrt()
        for gradient in gradients:
            gradient.mul_((MAX_NORM / (norm + 1e-6)).clamp(max=1))
        return norm

    # Between steps.

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            self.seen[f"evaluation {self.index}"] = self.mean(self.loss(self.own(self.draw())))
        self.model.train()

    def thaw(self):
        self.thawed = True
        self.model.requires_grad_()

    def _pairs(self):
        self.moving_average = self.moving_average or self.wrap(self.build())
        return zip(self.moving_average.parameters(), self.model.parameters(), strict=True)

    def average(self):
        pairs = self._pairs()
        with torch.no_grad():
            for average, parameter in pairs:
                average.lerp_(parameter, 0.5)

    def average_data(self):
        for average, parameter in self._pairs():
            average.data.mul_(0.5).add_(parameter.data, alpha=0.5)


class Wrapped(Plain):
    """With `saves` false, each restart restores what another job saved in the folder at that point."""

    def __init__(self, program, device, group, folder, saves):
        self.device, self.group, self.world_size = device, group, group.world_size
        self.folder, self.saves, self.restarts = folder, saves, 0
        super().__init__(program)

    def wrap(self, net):
        wrapper, device = self.program.wrapper, self.device
        if not self.program.is_sharded:
            options = {"find_unused_parameters": wrapper == "find_unused"}
            return device.data_parallel(device.sync_batchnorm(device.to(net)), **options)
        options = {"blocks": type(net.parts[0]), "recompute": wrapper == "shard_recompute"}
        if wrapper == "shard_replicas":
            options["replicas"] = 2 if self.world_size % 2 == 0 else self.world_size
        if wrapper == "shard_tensor":
            plan = {"stem": "colwise_gather_output", "parts.*.linear": "rowwise_split_input"}
            options |= {"tensor": 2 if self.world_size % 2 == 0 else self.world_size, "plan": plan}
        if self.program.precision == "dtype":
            options["dtype"] = torch.bfloat16
        if wrapper == "shard_from_meta":
            options["weights"] = self.folder / f"start-{self.group.rank}.pt"
            torch.save(net.state_dict(), options["weights"])
            with torch.device("meta"):
                net = self.build()
        return device.shard(device.sync_batchnorm(net), **options)

    def own(self, batch):
        group = self.model.data_group
        return self.device.to([each.chunk(group.world_size)[group.rank] for each in batch])

    def mean(self, tensor):
        return self.group.all_reduce(tensor, "mean")

    def autocast(self):
        return self.device.autocast(torch.bfloat16) if self.program.precision == "autocast" else nullcontext()

    def no_sync(self):
        return self.model.no_sync()

    def step(self, optimizer, closure=None):
        if self.program.steps_directly:
            optimizer.step(closure)
            self.device.mark_step()
        else:
            self.device.step(optimizer, closure)

    def clip_on_device(self):
        return self.device.clip_grad_norm(self.model, MAX_NORM)

    def whole(self, model):
        return self.group.broadcast_object(self.device.full_state_dict(model))

    def loader_accumulates(self, batch, other, pause):
        rows, group = TensorDataset(*map(torch.cat, zip(*self.drawn, strict=True))), self.model.data_group
        loader, before = self.device.loader(DataLoader(rows, ROWS // group.world_size), group=group), self.restarts
        while True:
            self.updates = iter(loader.accumulate(self.model, 2))
            update, restarts = next(self.updates), self.restarts
            for each in update:
                update.backward(sum(self.losses(each)), weight=each[1])
                if restarts == before:
                    pause(loader=loader)
                if self.restarts > restarts:
                    break
            else:
                return update.loss

    def restart(self, **more):
        """Save, and go on with a model and optimizers that were built from other values."""
        self.restarts += 1
        checkpoints = Checkpoints(self.folder / f"run-{self.restarts}")
        if self.saves:
            checkpoints.save({"model": self.model, "optimizers": self.optimizers, **more}, 1)
            checkpoints.wait()
        self.model = self.masked(self.build(seed=1))
        if self.thawed:
            self.thaw()
        self.optimizers = self.make_optimizers()
        assert checkpoints.restore({"model": self.model, "optimizers": self.optimizers, **more}) == 1

    def reload(self):
        state = self.whole(self.model)
        self.model.module.load_state_dict({key: torch.ones_like(value) for key, value in state.items()})
        self.model.module.load_state_dict(state)


def outcome(device, group, program, folder, saves=True):
    """On rank 0, how the ranks' results differ from the reference. None if the program was rightly refused."""
    try:
        found = _flat(Wrapped(program, device, group, folder, saves).run())
    except AcceleratorError:
        if program.may_be_refused():
            return None
        raise
    if program.wrapper == "shard_tensor":
        gc.collect()  # The next program's loader would follow this model's data group for as long as it lives.
    everyone = group.all_gather_object(found)
    if group.rank:
        return []
    expected = _flat(Plain(program).run())
    if not any(_differences(program, each, expected, 0) for each in everyone):
        return []
    noise = max((value - expected[key]).abs().max() for key, value in _flat(Plain(program, reverse=True).run()).items())
    return [difference for each in everyone for difference in _differences(program, each, expected, noise)]


def _differences(program, found, expected, noise):
    """A weight is judged against the largest change that training made, and anything else against its own size."""
    assert list(found) == list(expected)
    trained = [key for key in expected if key.startswith("weights") and not key.endswith(("calls", "tracked"))]
    moved = max((expected[key] - expected[key.replace("weights", "start", 1)]).abs().max() for key in trained)
    # Muon orthogonalises in bfloat16.
    share = 0.2 if program.is_low_precision else 0.05 if program.optimizer == "Muon" else 1e-3
    differences = []
    for key, value in expected.items():
        # spectral_norm's vectors are buffers, which a bfloat16 module keeps in bfloat16.
        is_weight = key.startswith(("weights", "moving")) and not key.endswith(("._u", "._v"))
        scale = moved if is_weight else value.abs() + 0.1
        if not ((found[key] - value).abs() <= share * scale + 10 * noise + 1e-6).all():
            differences.append(f"{key}: {found[key].flatten()[:4].tolist()}, not {value.flatten()[:4].tolist()}")
    return differences


def _flat(seen):
    pairs = (each.items() if isinstance(each, dict) else [("", each)] for each in seen.values())
    return {
        f"{name} {key}": torch.tensor(value.tolist(), dtype=torch.float64)
        for name, items in zip(seen, pairs, strict=True)
        for key, value in items
    }
