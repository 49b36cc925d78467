import subprocess
import sys
from itertools import pairwise

import pytest
import yaml
from support import make_model, resolved

from tcm_ray.benchmarks.fixtures import preset
from tcm_ray.cli import COMMANDS
from tcm_ray.config.config import PRESETS
from tcm_ray.config.values import to_yaml
from tcm_ray.method import objectives


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rho 0.001", "no boundary rows"),
        ("--rho 1", "rho"),
        ("--rho 0.9999999999999", "no consistency rows"),
        ("--t-prime 80", "t_prime"),
        ("--t-prime 0", "t_prime"),
        ("--t-prime nan", "t_prime"),
        ("--t-prime 2 --mid-time 1", "below t_prime"),
        ("--w-b -1", "w_b"),
        ("--max-steps 0", "max_steps"),
        ("--tprime 2", "did you mean --t-prime"),
        ("--preset cifar", "did you mean cifar10"),
        ("--distill", "stage1 only"),
        ("--no-ray --workers 2", "one process"),
        ("--preset cifar10", "run `tcm stage1 --preset cifar10"),
        ("--preset small", "no data"),
        ("--init nowhere", "not a generator folder"),
        ("--config nowhere.yaml", "no such file"),
        ("--run gs://bucket/run", "local path or an s3://"),
    ],
)
def test_refusals_leave_nothing_behind(flags, cause, tcm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in tcm.refuses("stage2", *flags.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "cause"),
    [({"size": 16}, "is for 16×16"), ({"names": ("a", "b")}, "has 2 classes")],
)
def test_a_model_that_does_not_fit(model, cause, tcm, shards, tmp_path):
    start = make_model(tmp_path / "model", "mlp", **model)
    assert cause in tcm.refuses("stage2", "--data", shards, "--run", tmp_path / "run", "--init", start)


def test_a_network_too_deep_for_the_images(tcm, shards, tmp_path):
    flags = ["--preset", "small", "--data", shards, "--run", tmp_path, "--multipliers", *"11111"]
    assert "cannot be halved 4 times" in tcm.refuses("pretrain", *flags)


CLEAN = "preset: small\nlearning_rate: 1e-4  # t′\nmax-steps: 2e3\nseed: 010\nstage1:\n  batch: 1_024\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}\n\n".encode(),
    ],
)
def test_yaml_as_people_save_it(saved, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_bytes(saved)
    monkeypatch.setenv("TCM_CONFIG", str(tmp_path / "run.yaml"))
    asked, config = resolved("--w-b", 2, "--workers", 3)
    assert (config.learning_rate, config.max_steps, config.seed, config.w_b) == (1e-4, 2000, 10, 2)
    assert config.run.endswith("runs/small") and resolved("--max-steps", 5)[1].max_steps == 5
    earlier = asked.earlier("stage1", config)
    assert (earlier.batch, earlier.seed, earlier.workers) == (1024, 10, 3)
    assert earlier.max_steps == preset("small", "stage1").max_steps


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat: 1", "did you mean learning_rate"),
        ("stage2:\n  rhoo: 1", "did you mean rho"),
        ("rho: 0.2\nrho: 0.3", "given twice"),
        ("rho: 0,25", "rho: Input should be a valid number"),
        ("max_steps: 10.000", "two ways"),
        ("stage1: {batch: '1,024'}", "two ways"),
        ("average_rates: 16,97", "16.97 or [16, 97]"),
        ("dfid_times: 0,3 1", "0.3 or"),
        ("wandb: true", "name of a project"),
        ("run: s3:/bucket/run", "s3:// URI"),
        ("run: $NO_SUCH_VARIABLE/runs", "NO_SUCH_VARIABLE is not set"),
        ("feature_weights: a.pth", "--features as well"),
        ("stage1: {workers: 2}", "same for stages"),
        ("stage1: {<<: 3}", "<< must name a mapping"),
        (
            "a: &a [1]\n" + "".join(f"{b}: &{b} [*{a}, *{a}, *{a}, *{a}]\n" for a, b in pairwise("abcdefghijklmnopq")),
            "limit",
        ),
        ("- a\n- b", "`setting: value` lines"),
        ("stage2:\n\trho: 0.2", "line 2"),
        ("rho: !!python/object/apply:os.getpid []", "rho"),
        ("rho: " + "[" * 20_000, "not valid YAML"),
        ("#" * 70_000, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_yaml_names_its_cause(text, cause, tcm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(text)
    assert cause in tcm.refuses("stage2", "--config", tmp_path / "run.yaml")


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("stage", objectives.stages())
def test_a_written_config_reads_back_the_same(name, stage, tmp_path):
    config = resolved("--preset", name, stage=stage)[1]
    (tmp_path / "run.yaml").write_bytes(to_yaml(config, name))
    assert resolved("--config", tmp_path / "run.yaml", stage=stage)[1] == config


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("wandb: false", "wandb", None),
        ("wandb: Off", "wandb", None),
        ("run: $TCM_TEST/runs", "run", "/somewhere/runs"),
        ("data: ${TCM_TEST}/{0..9}.tar", "data", "/somewhere/{0..9}.tar"),
        ("dfid_times: 0.3,1,3", "dfid_times", (0.3, 1, 3)),
        ("dfid_times: 1, 3", "dfid_times", (1, 3)),
        ("multipliers: 1,2", "multipliers", (1, 2)),
        ("stage1: &a {batch: 16, rho: 0.5}\nstage2: {rho: 0.3, <<: *a}", "rho", 0.3),
        ("a: &a {batch: 16}\nb: &b {batch: 32}\nstage2: {<<: [*a, *b]}", "batch", 16),
        ("common: &a {batch: 16}\nstage2: *a", "batch", 16),
        ("backbone_arguments: {depth: 3, act: silu}", "backbone_arguments", '{"act": "silu", "depth": 3}'),
    ],
)
def test_values_as_people_type_them(text, name, value, tmp_path, monkeypatch):
    monkeypatch.setenv("TCM_TEST", "/somewhere")
    (tmp_path / "run.yaml").write_text(text)
    assert getattr(resolved("--config", tmp_path / "run.yaml")[1], name) == value
    assert resolved("--wandb", "false")[1].wandb is None


def test_dry_run_prints_a_config_and_changes_nothing(tcm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = tcm("stage2", "--preset", "cifar10", "--workers", 8, "--dry-run")
    assert yaml.safe_load(printed)["batch"] == 1024 and not list(tmp_path.iterdir())
    assert "55,732,739" in printed and "memory on each of 8 workers" in printed and "estimated time" in printed


def test_help_and_config_errors_load_neither_torch_nor_ray():
    program = f"""
import contextlib, sys
from tcm_ray.cli import main
for command in {list(COMMANDS)!r}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["stage2", "--rho", "0.0001"]) == 1
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: tcm") == len(COMMANDS)
