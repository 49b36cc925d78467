"""The deployment files, checked offline."""

import ast
import importlib.metadata
import json
import re
import sys
import tomllib

import botocore.session
import pytest
import yaml
from botocore.validate import ParamValidator
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

from tcm_ray.cli import COMMANDS, train

INFRA = ROOT / "infra"


def load(name):
    return yaml.safe_load((INFRA / name).read_text())


def test_cluster_yaml_passes_rays_schema_and_the_ec2_model():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load("cluster.yaml"))
    validate_config(config)
    launch = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():
        request = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        assert not ParamValidator().validate(request, launch).generate_report()
        assert ParamValidator().validate(request | {"InstanceTyp": "x"}, launch).has_errors()
        assert request["InstanceType"] in launch.members["InstanceType"].enum
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    assert not re.search(r"0\.0\.0\.0|nightly|latest", json.dumps(config))  # after Ray has filled in its defaults


def test_the_clusters_config_is_what_a_bare_job_trains(monkeypatch):
    monkeypatch.setenv("TCM_CONFIG", str(INFRA / "run.yaml"))
    asked = train.resolve(train.TrainOptions, "stage2", "stage2", [])[1]
    config = asked.stage("stage2")
    assert (asked.preset, config.run, config.workers) == ("cifar10", "s3://my-bucket/runs/cifar10", 8)


def test_serve_configs_pass_rays_schema_and_ours():
    from ray.serve.schema import ServeDeploySchema

    from tcm_ray.cluster import serving

    for config in (load("serve.yaml"), yaml.safe_load(load("kubernetes/service.yaml")["spec"]["serveConfigV2"])):
        (application,) = ServeDeploySchema.model_validate(config).applications
        assert application.import_path == f"{serving.__name__}:{serving.application.__name__}"
        assert serving.Arguments(**application.args).max_replicas == 4


def test_versions_agree():
    pinned = re.search(r"^ray==(.*)", (INFRA / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert load("kubernetes/job.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == pinned
    assert load("kubernetes/service.yaml")["spec"]["rayClusterConfig"]["rayVersion"] == pinned


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_a_job_file(command):
    assert f'main(["{command}", ' in (ROOT / "jobs" / f"{command}.py").read_text()


@pytest.mark.parametrize(("name", "key"), [("job", "rayClusterSpec"), ("service", "rayClusterConfig")])
def test_kubernetes_heads_are_told_their_workers_limits(name, key, monkeypatch):
    from tcm_ray.cluster import capacity

    cluster = load(f"kubernetes/{name}.yaml")["spec"][key]
    stated = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["env"][0]
    monkeypatch.setenv(stated["name"], stated["value"])
    (group,) = cluster["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert capacity.stated_limits() == [(limits["cpu"], limits["nvidia.com/gpu"], group["maxReplicas"])]


def test_every_file_names_the_same_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"].startswith(
        f">={version},"
    )
    assert f"FROM python:{version}-" in (INFRA / "Dockerfile").read_text()
    assert f"--python {version} " in (INFRA / "cluster.yaml").read_text()
    assert f"Python {version}" in (ROOT / "README.md").read_text()


def test_the_source_suits_the_python_of_gpu_images_and_declares_what_it_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name != "test"]
    declared = {Requirement(line).name for needs in (project["dependencies"], *extras) for line in needs}
    imported = set()
    for path in (ROOT / "tcm_ray").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 12))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    for module in imported - sys.stdlib_module_names - {"tcm_ray"}:
        assert declared & set(map(canonicalize_name, providers[module])), module
