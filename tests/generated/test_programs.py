"""Generated programs end as one plain CPU process does, or are refused for a reason that the manual gives.

CI runs a few with a fixed seed. `GENERATED_PROGRAMS=2000 GENERATED_SEED=1 pytest tests/generated` runs that many on
each job, and prints the smallest program that it finds to fail.
"""

import itertools
import os

import pytest
from hypothesis import HealthCheck, given, seed, settings

from support.generated.habits import outcome
from support.generated.programs import programs
from support.ranks import XLA_PRESETS, Job, jobs

JOBS = [
    *jobs("trn1-xla", quick="cpu", full=("gaudi3-eager", "trn2-native", "tpu-v4-xla")),
    *(each for size in (1, 3, 4) for each in jobs(full="cpu", world_size=size)),
]


def differences(device, group, program, folder, saves=True):
    return outcome(device, group, program, folder, saves)


def generated(strategy, count):
    count, chosen = (
        int(os.environ.get(name) or usual) for name, usual in {"GENERATED_PROGRAMS": count, "GENERATED_SEED": 0}.items()
    )
    options = settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return lambda check: seed(chosen)(options(given(strategy)(check)))


@pytest.mark.timeout(0)
@pytest.mark.parametrize("job", JOBS, ids=repr)
def test_a_program_ends_as_one_plain_process_does(job, tmp_path_factory):
    xla, numbers = job.preset in XLA_PRESETS, itertools.count(1)

    @generated(programs(xla=xla, cpu=job.preset == "cpu"), 8 if xla else 50)
    def check(program):
        if xla and next(numbers) % 100 == 0:
            job.close()  # XLA's CPU compiler maps about 40 regions for each graph, and Linux allows a process 65,530.
        assert not job.run(differences, program=program, folder=tmp_path_factory.mktemp("program"))[0]

    check()


@pytest.mark.timeout(0)
def test_a_save_at_any_point_goes_on_with_another_number_of_ranks(tmp_path_factory):
    @generated(programs(xla=False, cpu=True).filter(lambda program: program.restarts), 10)
    def check(program):
        folder = tmp_path_factory.mktemp("program")
        found = Job("cpu", 2).run(differences, program=program, folder=folder)[0]
        assert not found
        if found is not None:
            assert not Job("cpu", 3).run(differences, program=program, folder=folder, saves=False)[0]

    check()
