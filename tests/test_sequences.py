"""Random sequences of commands on one run folder. After each, the run equals a fresh run of its recorded settings, or
the command was refused and changed nothing."""

import itertools
import shutil
import tempfile
import uuid
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support import brief, contents, image_file, noise_images, weights_of

import tcm_ray
from tcm_ray import Config, TcmError
from tcm_ray.data import manifest
from tcm_ray.errors import LeaseLostError
from tcm_ray.io import fences, lease, storage
from tcm_ray.training import background, run_folder

STAGES = ("pretrain", "stage1", "stage2")
CHANGES = [{}, {"max_steps": 3}, {"max_steps": 5}, {"learning_rate": 1e-4}, {"learning_rate": 1e-3, "max_steps": 4}]
CHANGES += [{"seed": 1}, {"width": 12}, {"w_b": 2}, {"eval_samples": 6, "max_steps": 4}, {"mid_time": 2}]
CHANGES += [{"stage1": {"max_steps": 4}}, {"batch": 12}]
COMMANDS = st.tuples(st.sampled_from([None, *STAGES]), st.sampled_from(CHANGES), st.booleans(), st.booleans())
FRESH = {}


class KilledError(LeaseLostError):
    pass


def machine(place, counts):
    class Commands(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.scratch = tempfile.mkdtemp()
            self.run = f"{place or self.scratch}/{uuid.uuid4().hex[:8]}"
            self.images = iter(noise_images(100))
            for _ in range(6):
                self.add_an_image()
            counts["sequences"] += 1

        def teardown(self):
            shutil.rmtree(self.scratch)

        def call(self, stage, change, restart, alone):
            """`alone` names only the run; otherwise the first command is repeated, with the change."""
            config = brief(f"{self.scratch}/images", self.run, size=8, max_steps=2, checkpoint_every=1)
            earlier = STAGES[: STAGES.index(stage)] if stage else ()
            config = config.changed(**{name: {"max_steps": 2, "batch": 8, "warmup": 0} for name in earlier})
            if alone and storage.exists(f"{self.run}/{stage or 'stage2'}/config.yaml"):
                config = Config.from_run(self.run, ray=False)
            tcm_ray.train(config.changed(**change), stage, restart=restart)

        def work(self):
            found = {name: content for name, content in contents(self.run).items() if storage.PARTIAL not in name}
            return {name: found[name] for name in found if name.startswith((*STAGES, "generator", "run.json"))}

        @initialize(stage=st.sampled_from(STAGES))
        def begin(self, stage):
            self.call(stage, {}, False, False)

        @rule()
        def add_an_image(self):
            image = next(self.images)
            storage.write(f"{self.scratch}/images/{image[0, 0].tobytes().hex()}.png", image_file(image))

        @rule(command=COMMANDS)
        def train(self, command):
            before = self.work()
            try:
                self.call(*command)
            except LeaseLostError:
                raise
            except TcmError as error:
                assert self.work() == before, error
                counts["refused"] += 1
            else:
                record = run_folder.read_record(self.run, command[0] or "stage2").settings
                assert run_folder.finished_steps(f"{self.run}/{command[0] or 'stage2'}") == record["max_steps"]
                counts["done"] += 1

        def interrupted(self, command, write, interruption):
            """Runs a command, and interrupts it just after the check before one of its writes."""
            check, writes, ours = lease._check_held, itertools.count(), []

            def checked(folder, token):
                ours.append(token)
                check(folder, token)
                if token == ours[0]:
                    interruption(next(writes) - write)

            with mock.patch.object(lease, "_check_held", checked):
                try:
                    self.call(*command)
                except TcmError as error:
                    return error

        @rule(command=COMMANDS, write=st.integers(0, 45))
        def kill(self, command, write):
            def die(late):
                if late >= 0:
                    raise KilledError

            if isinstance(self.interrupted(command, write, die), KilledError):
                counts["killed"] += 1
                self.records_are_true()
                if run_folder.read_record(self.run, command[0] or "stage2") and not command[2]:
                    self.call(command[0], {}, False, True)  # a kill never leaves a run that cannot go on

        @rule(command=COMMANDS, write=st.integers(0, 30), other=COMMANDS)
        def suspend(self, command, write, other):
            states = []

            def sleep(late):
                if late == 0:
                    guards, states[:] = fences.current(), [self.work()]
                    self.train(other)
                    states.append(self.work())
                    fences.adopt(guards)

            error = self.interrupted(command, write, sleep)
            if states:
                counts["suspended"] += 1
                before, left, now = *states, self.work()
                # One upload or append that was under way can land, but only where the successor has changed nothing.
                may_land = {name for name in {*left, *now} if place or name.endswith(".jsonl")}
                names = [name for name in {*left, *now} if name not in may_land or before.get(name) != left.get(name)]
                assert [name for name in names if now.get(name) != left.get(name)] == [], error

        @invariant()
        def records_are_true(self):
            records = []
            for stage in STAGES:
                record = run_folder.read_record(self.run, stage)
                if not record or (run_folder.finished_steps(f"{self.run}/{stage}") or 0) < record.settings["max_steps"]:
                    return
                records.append(record.settings)
                assert torch.equal(weights_of(f"{self.run}/{stage}/generator"), self.fresh(records)), stage

        def fresh(self, records):
            data = [manifest.read(record["data"]).fingerprint for record in records]
            key = repr([record | {"run": None, "data": mark} for record, mark in zip(records, data, strict=True)])
            if key not in FRESH:
                run = tempfile.mkdtemp(dir=self.scratch)
                for stage, record in zip(STAGES, records, strict=False):
                    result = tcm_ray.train(Config().changed(**record | {"run": run, "ray": False}), stage)
                FRESH[key] = weights_of(result.generator)
            return FRESH[key]

    return Commands


@pytest.mark.parametrize(
    ("on_s3", "sequences"),
    [(False, 8), pytest.param(False, 40, marks=pytest.mark.slow), pytest.param(True, 8, marks=pytest.mark.slow)],
)
def test_any_sequence_of_commands(on_s3, sequences, request, monkeypatch, no_reports):
    # One process plays every job, so none may have threads that go on while it is meant to be dead or asleep.
    monkeypatch.setattr(background.Background, "start", lambda self, job: job())
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(lease, "_is_live", lambda *arguments: False)
    counts = dict.fromkeys(["sequences", "done", "refused", "killed", "suspended"], 0)
    limits = {"max_examples": sequences, "stateful_step_count": 8, "suppress_health_check": list(HealthCheck)}
    place = request.getfixturevalue("bucket") if on_s3 else None
    run_state_machine_as_test(machine(place, counts), settings=settings(**limits, phases=[Phase.generate]))
    print(counts)
    assert all(counts.values())
