"""A stock Llama, sharded under the Trainer and under Fabric, against one plain CPU process."""

import gc
import weakref

import pytest
import torch

from support.lightning_runs import lightning_jobs
from support.ranks import Job
from support.sharding import MAX_NORM, STEPS, TOKENS, assert_same_state, llama, train

pytestmark = pytest.mark.frameworks

OTHERS = ("trn2-native", "tpu-v6e-native", "tpu-v4-xla")
ALONE = Job("cpu", 1, preload="lightning")
both = pytest.mark.parametrize("kind", ["trainer", "fabric"])


def run_trainer(folder, shard):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from accelerators import get_device
    from support import lightning_llama as runs

    saver = ModelCheckpoint(folder, "{epoch}", monitor="step", mode="max", save_top_k=2)
    strategy = "accelerators_sharded" if shard else "accelerators"
    trainer = runs.make_trainer(strategy=strategy, callbacks=saver, limit_val_batches=1.0)
    model = runs.Tuned(late=True)  # Each rank builds other weights, so the result shows that rank 0's were taken.
    trainer.fit(model)
    return {
        "rank": trainer.global_rank,
        "weights": runs.whole_weights(model),
        "devices": {each.device.type for each in model.parameters()},
        "shares": runs.shares(model, trainer.optimizers[0]),
        "losses": [trainer.callback_metrics["loss"].item(), trainer.test(ckpt_path="best", verbose=False)[0]["loss"]],
        "generated": [
            *trainer.predict(model, [0]),
            runs.generated(model.net.generate, get_device() if shard else None),
        ],
        "checkpoint": folder / f"epoch={STEPS - 2}.ckpt",
        "best": saver.best_model_path,
    }


def run_fabric(folder, shard):
    from accelerators import get_device
    from support import lightning_llama as runs

    fabric = runs.make_fabric(strategy="accelerators_sharded" if shard else "accelerators")
    net = llama(fabric.global_rank)
    whole = weakref.ref(net.lm_head.weight)
    model, optimizer = fabric.setup(net, runs.optimizer_for(net))
    gc.collect()
    assert not shard or whole() is None, "The host must not keep the whole model."
    norms = runs.fabric_steps(fabric, model, optimizer, range(STEPS - 1))
    fabric.save(folder / "fabric.ckpt", {"model": model, "optimizer": optimizer, "step": STEPS - 1})
    norms += runs.fabric_steps(fabric, model, optimizer, [STEPS - 1])
    with torch.no_grad():
        batches = fabric.setup_dataloaders(runs.loader(0, fabric.global_rank, fabric.world_size))
        loss = torch.stack([model(input_ids=batch, labels=batch).loss for batch in batches]).mean()
    model.mark_forward_method("generate")
    return {
        "rank": fabric.global_rank,
        "weights": runs.whole_weights(model),
        "devices": {each.device.type for each in model.parameters()},
        "shares": runs.shares(model, optimizer),
        "losses": [fabric.all_reduce(loss).item()],
        "generated": [runs.generated(each.generate, get_device()) for each in (model, net)],
        "checkpoint": folder / "fabric.ckpt",
        "norms": norms,
    }


def run_both(folder, shard=True):
    return {"trainer": run_trainer(folder, shard), "fabric": run_fabric(folder, shard)}


def resume(kind, checkpoint, shard):
    from support import lightning_llama as runs

    if kind == "trainer":
        model = runs.Tuned(seed=5, late=True)
        runs.make_trainer(shard).fit(model, ckpt_path=checkpoint)
        return runs.whole_weights(model)
    fabric, net = runs.make_fabric(shard), llama(5)
    early = runs.optimizer_for(net)
    state = {"model": fabric.setup_module(net), "optimizer": fabric.setup_optimizers(early), "step": 0}
    fabric.load(checkpoint, state)
    runs.fabric_steps(fabric, state["model"], state["optimizer"], range(state["step"], STEPS))
    return runs.whole_weights(state["model"])


def load_from_checkpoint(path):
    from support.lightning_llama import Tuned

    return Tuned.load_from_checkpoint(path).net.state_dict()


def start_from_a_file(kind, folder):
    from support import lightning_llama as runs

    if kind == "trainer":
        model = runs.Tuned(seed=5, late=True)
        runs.make_trainer({"weights": folder, "recompute": True, "blocks": "LlamaDecoderLayer"}).fit(model)
        assert model.built_on == "meta"
        return runs.whole_weights(model)
    fabric = runs.make_fabric({"weights": folder})
    with fabric.init_module():
        net = llama(5)
    assert net.device.type == "meta"
    model, optimizer = fabric.setup(net, runs.optimizer_for(net))
    runs.fabric_steps(fabric, model, optimizer, range(STEPS))
    return runs.whole_weights(model)


def of_rank_zero(results):
    (weights,) = filter(None, results)
    return weights


@pytest.fixture(scope="module")
def reference():
    model = llama()
    model.norms = train(model)
    assert min(model.norms) > MAX_NORM, "Clipping must take effect."
    return model.eval()


@pytest.fixture(
    scope="module", params=lightning_jobs("cpu", "gaudi3-eager", "trn1-xla", full=OTHERS, newest_only=["trn1-xla"])
)
def job(request):
    return request.param


@pytest.fixture(scope="module")
def reports(job, tmp_path_factory):
    return job.run(run_both, folder=tmp_path_factory.mktemp("sharded"), timeout=400)


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    return ALONE.run(run_both, folder=tmp_path_factory.mktemp("alone"), shard=False)[0]


@both
def test_accumulated_and_clipped_steps_match_one_process(reports, reference, kind):
    assert_same_state(of_rank_zero(report[kind]["weights"] for report in reports), reference, 1e-4)


def test_fabric_returns_the_whole_norm(reports, reference):
    for report in reports:
        assert report["fabric"]["norms"] == pytest.approx(reference.norms, rel=1e-4)


@both
def test_a_rank_holds_only_its_share_on_the_device(job, reports, kind):
    types = {"cpu": "cpu", "gaudi3-eager": "hpu", "trn2-native": "neuron", "tpu-v6e-native": "tpu"}
    for report in reports:
        assert report[kind]["devices"] == {types.get(job.preset, "xla")}
        assert 0 < min(report[kind]["shares"]) <= max(report[kind]["shares"]) < 1 / job.world_size + 0.08


@both
def test_evaluation_and_generate_see_the_whole_model(reports, reference, kind):
    tokens, prompt = TOKENS[0].flatten(0, 1), TOKENS[0, 0, :2, :3]
    loss = reference(input_ids=tokens, labels=tokens).loss.item()
    expected = reference.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False)
    for report in reports:
        assert report[kind]["losses"] == pytest.approx([loss] * len(report[kind]["losses"]), abs=1e-4)
        assert report[kind]["generated"] == [expected.tolist()] * 2


def test_model_checkpoint_keeps_ordinary_files_that_load_from_checkpoint_opens(reports, reference):
    report = reports[0]["trainer"]
    assert sorted(path.name for path in report["checkpoint"].parent.glob("epoch*")) == ["epoch=1.ckpt", "epoch=2.ckpt"]
    assert_same_state(ALONE.run(load_from_checkpoint, path=report["best"])[0], reference, 1e-4)


@both
def test_one_unsharded_process_resumes_a_sharded_run(reports, reference, kind):
    (weights,) = ALONE.run(resume, kind=kind, checkpoint=reports[0][kind]["checkpoint"], shard=False)
    assert_same_state(weights, reference, 1e-4)


@both
def test_sharded_ranks_resume_the_run_of_one_process(job, unsharded, reference, kind):
    results = job.run(resume, kind=kind, checkpoint=unsharded[kind]["checkpoint"], shard=True)
    assert_same_state(of_rank_zero(results), reference, 1e-4)


@pytest.mark.full
@both
@pytest.mark.parametrize(("world_size", "shard"), [(1, True), (3, True), (2, False)])
def test_another_world_size_resumes_a_sharded_run(reports, reference, kind, world_size, shard):
    other = Job("cpu", world_size, preload="lightning")
    results = other.run(resume, kind=kind, checkpoint=reports[0][kind]["checkpoint"], shard=shard)
    assert_same_state(of_rank_zero(results), reference, 1e-4)


@both
def test_a_model_is_built_on_meta_and_filled_from_its_file(job, reference, kind, tmp_path):
    llama().save_pretrained(tmp_path)
    assert_same_state(of_rank_zero(job.run(start_from_a_file, kind=kind, folder=tmp_path)), reference, 1e-4)
