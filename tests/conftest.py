import os
import tempfile

from tcm_ray.cluster.connection import LOCAL_SWITCHES

# Before anything imports Ray, boto3 or W&B: no test may reach beyond this machine, or touch the user's own state.
_SCRATCH = tempfile.TemporaryDirectory(prefix="tcm-", dir="/tmp", ignore_cleanup_errors=True)
for name in ("RAY_ADDRESS", "TCM_CONFIG", "TCM_TOKEN", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
USERS_CACHE = os.environ.get("TCM_CACHE", os.path.expanduser("~/.cache/tcm-ray"))
os.environ.update(
    LOCAL_SWITCHES,
    RAY_TMPDIR=_SCRATCH.name,
    TCM_CACHE=f"{_SCRATCH.name}/cache",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CACHE_DIR=f"{_SCRATCH.name}/wandb",
    WANDB_DATA_DIR=f"{_SCRATCH.name}/wandb",
    OMP_NUM_THREADS="1",
)

import uuid  # noqa: E402

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import servers  # noqa: E402
import support  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3_server.folder(uuid.uuid4().hex[:8])


@pytest.fixture(scope="session")
def cluster():
    with servers.RayHead(cpus=2) as head:
        yield head


@pytest.fixture
def on_cluster(cluster, monkeypatch):
    """Commands started by the test join a shared Ray cluster."""
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    return cluster


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """300 RGB images of 8×8 in three classes."""
    return support.make_shards(tmp_path_factory.mktemp("data"), 300)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Stage-1 generators that fit `shards`, with weights in which every layer matters."""
    folder = tmp_path_factory.mktemp("models")
    return {kind: support.make_model(folder / kind, kind) for kind in ("ddpmpp", "edm2", "mlp")}


@pytest.fixture(scope="session")
def inception_weights(tmp_path_factory):
    from tcm_ray.benchmarks.evaluate import write_random_inception

    return write_random_inception(str(tmp_path_factory.mktemp("inception") / "random.pth"))


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    """Random ones, with batch norms that matter."""
    import torch
    from torchvision.models import resnet18

    from tcm_ray.models.model_folder import write_tensors

    torch.manual_seed(0)
    folder, tensors = tmp_path_factory.mktemp("resnet"), resnet18().state_dict()
    for tensor in tensors.values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.rand_like(tensor)
    write_tensors(f"{folder}/model.safetensors", tensors)
    return str(folder)


@pytest.fixture
def no_reports(monkeypatch):
    """For tests that train many times, where drawing the charts would take most of the time."""
    monkeypatch.setattr("tcm_ray.cluster.launch.write_report", lambda run: None)


@pytest.fixture
def tcm(capsys):
    """Runs a command in this process, and returns what it printed."""
    return support.Command(capsys)


@pytest.fixture(scope="session")
def browser():
    import shutil

    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium on PATH")
    return lambda: support.page_in(sync_playwright, program)
