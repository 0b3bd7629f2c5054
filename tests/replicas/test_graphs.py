"""What a training loop makes an XLA device compile."""

import pytest
import torch
from torch import nn

from support.ranks import jobs, on_ranks

EPOCHS, STEPS, LOG_EVERY = 3, 4, 2


def use_real_collectives(monkeypatch):
    """The simulator runs a collective at once, which cuts the step's graph. torch_xla's own only records it.

    Its CPU runtime then reduces over this process alone, so the numbers are wrong, but the graphs are the hardware's.
    """
    from torch_xla import _XLAC

    real = _XLAC._xla_step_marker.__self__._real
    for name in ("_xla_all_reduce", "_xla_all_reduce_inplace"):
        monkeypatch.setattr(_XLAC, name, real[name])


def batch_norm(width):
    net = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout())
    return net, lambda: torch.randn(4, 3), lambda model, batch: model(batch).square().mean()


def llama(width):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=width, use_cache=False, **sizes))
    return net, lambda: torch.randint(width, (2, 4)), lambda model, batch: model(batch, labels=batch).loss


class Ours:
    def __init__(self, device, group, net):
        self.device, self.group, self.model = device, group, device.data_parallel(device.to(net))
        self.to, self.mark = device.to, device.mark_step

    def step(self, optimizer):
        self.device.step(optimizer)
        optimizer.zero_grad()

    def reduce(self, values):
        return self.group.all_reduce(values)


class BuffersInTheNextForwardPass(Ours):
    """Sends buffers when torch's DDP does, to show that the count notices."""

    def __init__(self, device, group, net):
        self.device, self.group = device, group
        self.model = device.data_parallel(device.to(net), forward_sync_buffers=False)
        self.to, self.mark, self.trained = device.to, device.mark_step, False
        net.register_forward_pre_hook(self.send)

    def send(self, net, args):
        if self.trained:
            net[1].running_mean.copy_(self.group.all_reduce(net[1].running_mean))
        self.trained = torch.is_grad_enabled()


class TorchXla:
    def __init__(self, device, group, net):
        import torch_xla
        import torch_xla.core.xla_model as xm

        self.xm, self.mark, self.model = xm, torch_xla.sync, net.to("xla")
        xm.collective_broadcast(list(net.parameters()), pin_layout=False)  # xm.broadcast_master_param, unpinned.
        self.mark()

    def to(self, batch):
        return batch.to("xla")

    def step(self, optimizer):
        self.xm.optimizer_step(optimizer, pin_layout=False)
        optimizer.zero_grad()
        self.mark()

    def reduce(self, values):
        return self.xm.all_reduce(self.xm.REDUCE_SUM, [value.clone() for value in values], pin_layout=False)


def compilations_by_epoch(device, group, engine, build, width):
    """Each run has a width of its own, so that it finds none of another's graphs in the cache."""
    from torch_xla.debug import metrics

    device.synchronize()
    before = metrics.counter_value("UncachedCompile") or 0
    net, make_batch, loss_of = build(width)
    loop = engine(device, group, net)
    optimizer, totals = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9), []

    def measure(batch):
        """A loss, an int64 count, and a vector that puts the width into the graph of a log too."""
        return [loss_of(loop.model, batch), (batch > 0).sum(), batch.new_ones(width).float().cumsum(0)]

    def log(values):
        reduced = loop.reduce([value.detach() for value in values])
        loop.mark()
        return [value.tolist() for value in reduced]

    for _ in range(EPOCHS):
        loop.model.train()
        for step in range(1, STEPS + 1):
            values = measure(loop.to(make_batch()))
            values[0].backward()
            loop.step(optimizer)
            if step % LOG_EVERY == 0:
                log(values)
        loop.model.eval()
        with torch.no_grad():
            for _ in range(2):
                values = measure(loop.to(make_batch()))
                loop.mark()
        log(values)
        totals.append(metrics.counter_value("UncachedCompile") - before)
    return totals


def count(device, group, monkeypatch, build, engines):
    use_real_collectives(monkeypatch)
    widths = enumerate(engines, start=11 if build is llama else 21)
    return {engine.__name__: compilations_by_epoch(device, group, engine, build, width) for width, engine in widths}


@pytest.mark.parametrize("job", jobs("trn1-xla", full="tpu-v4-xla"))
@pytest.mark.parametrize("build", [batch_norm, pytest.param(llama, marks=pytest.mark.frameworks)])
def test_a_loop_compiles_no_more_than_one_in_torch_xlas_own_calls_and_nothing_after_its_first_epoch(job, build):
    engines = [TorchXla, Ours, *[BuffersInTheNextForwardPass] * (build is batch_norm)]
    for counts in job.run(count, build=build, engines=engines):
        ours, theirs = counts["Ours"], counts["TorchXla"]
        assert 0 < ours[0] == ours[-1] <= theirs[-1]
        if control := counts.get("BuffersInTheNextForwardPass"):
            assert control[-1] > theirs[-1]


@on_ranks("trn1-xla", full="tpu-v4-xla")
def test_every_rank_runs_the_same_graphs(device, group):
    from accelerators.simulation.xla import record_graphs

    device.synchronize()
    with record_graphs() as graphs:
        net, make_batch, loss_of = batch_norm(5)
        loop, optimizer = Ours(device, group, net), torch.optim.SGD(net.parameters(), lr=0.01)
        for _ in range(3):
            loss_of(loop.model, device.to(make_batch())).backward()
            loop.step(optimizer)
    assert group.all_gather_object(graphs.steps) == [graphs.steps] * group.world_size
    assert (len(graphs.steps), len(set(graphs.steps)), graphs.host_reads) == (4, 2, 0)


@on_ranks("trn1-xla", full="tpu-v4-xla")
def test_gradients_that_step_clears_are_no_outputs_of_the_graph(device, monkeypatch):
    import torch_xla

    net, graphs, sync = device.to(nn.Linear(7, 9, bias=False)), [], torch_xla.sync
    optimizer, batch = torch.optim.SGD(net.parameters(), lr=0.1), device.to(torch.ones(2, 7))
    device.mark_step()

    def recording_sync():
        graphs.append(torch_xla._XLAC._get_stablehlo([], "xla:0", [], False).decode())
        sync()

    monkeypatch.setattr(torch_xla, "sync", recording_sync)
    for zero_grad in (False, True):
        net(batch).square().sum().backward()
        device.step(optimizer, zero_grad=zero_grad)
        optimizer.zero_grad()
    returns = [[line for line in graph.splitlines() if "return" in line][-1] for graph in graphs]
    kept, cleared = (line.count("tensor<9x7xf32>") for line in returns)
    assert kept > cleared > 0
