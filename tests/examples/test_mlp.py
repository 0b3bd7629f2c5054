import pytest
import torch

from support.processes import REPOSITORY, run_python, run_ranks

# Four runs in one job, to pay for its imports once.
RUNS = f"""
    import runpy
    main = runpy.run_path({str(REPOSITORY / "examples" / "mlp.py")!r})["main"]
    main("--steps 6 --checkpoint plain.pt".split())
    main("--dropout 0.3 --steps 6 --checkpoint unbroken.pt".split())
    main("--dropout 0.3 --steps 3 --checkpoint resumed.pt".split())
    main("--dropout 0.3 --steps 6 --checkpoint resumed.pt --resume resumed.pt".split())
"""


def weights(path):
    return torch.load(path, weights_only=True)["model"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    run_python(REPOSITORY / "examples" / "mlp.py", "--steps", 6, "--checkpoint", "cpu.pt", cwd=folder).check()
    return weights(folder / "cpu.pt")


@pytest.mark.parametrize(
    ("preset", "world_size"),
    [
        ("", 3),
        ("gaudi2-lazy", 2),
        ("gaudi3-eager", 2),
        ("trn2-native", 2),
        ("tpu-v6e-native", 4),
        pytest.param("trn1-xla", 2, marks=pytest.mark.xla),
        pytest.param("tpu-v4-xla", 2, marks=pytest.mark.xla),
    ],
)
def test_the_weights_of_one_cpu_process_and_an_exact_resume(preset, world_size, reference, tmp_path):
    for rank in run_ranks(RUNS, world_size, env={"ACCELERATORS_SIMULATE": preset}, cwd=tmp_path):
        rank.check()
    torch.testing.assert_close(weights(tmp_path / "plain.pt"), reference)
    unbroken = weights(tmp_path / "unbroken.pt")
    # DDP lays out its first step's buckets differently, which from three ranks on changes the order of gloo's sums.
    rounding = 1e-7 if world_size == 3 else 0
    torch.testing.assert_close(weights(tmp_path / "resumed.pt"), unbroken, rtol=0, atol=rounding)
    assert not torch.allclose(unbroken["0.weight"], reference["0.weight"], atol=1e-4), "dropout must matter"
