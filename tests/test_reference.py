"""Networks, losses and gradients against numbers from the authors' implementation."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from support import REFERENCE, config_of, edm, noise_images

from tcm_ray import Generator, TcmError
from tcm_ray.benchmarks.fixtures import preset
from tcm_ray.evaluation.features import extractor
from tcm_ray.io import pickles
from tcm_ray.method import times
from tcm_ray.method.objectives.base import Rows
from tcm_ray.models import building, model_folder
from tcm_ray.models.importers import published
from tcm_ray.training import forecast, resources
from tcm_ray.training.plan import new_backbone
from tcm_ray.training.row_losses import RowLosses

STAGES = {"edm-ddpmpp": "pretrain", "edm2-edm2": "pretrain"}
STAGES |= {f"tcm-{kind}-{stage}": stage for kind in ("ddpmpp", "edm2") for stage in ("stage1", "stage2")}


def network_of(name):
    with open(REFERENCE / f"{name}.pkl", "rb") as file:
        return published.read(file, name).network


@pytest.mark.parametrize("name", STAGES)
def test_imported_models_denoise_as_published(name, tcm, tmp_path):
    tcm("import", REFERENCE / f"{name}.pkl", tmp_path)
    generator, expected = Generator.load(tmp_path), np.load(REFERENCE / f"{name}.npz")
    labels = torch.tensor(expected["labels"]) if "labels" in expected else None
    denoised = generator.denoise(torch.tensor(expected["x"]), torch.tensor(expected["t"]), labels)
    np.testing.assert_allclose(denoised, expected["denoised"], atol=5e-6)
    assert (generator.info.stage, generator.info.licence) == (STAGES[name], "CC-BY-NC-SA-4.0")
    assert generator.info.t_prime == (1 if STAGES[name] == "stage2" else None)


@pytest.mark.parametrize("stage", ["stage1", "stage2"])
@pytest.mark.parametrize(("kind", "paper"), [("ddpmpp", "cifar10"), ("edm2", "imagenet64-s")])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("paired", 0.08)])
def test_losses_and_gradients(kind, paper, stage, precision, tolerance):
    expected, student = np.load(REFERENCE / f"tcm-{kind}-{stage}-loss.npz"), network_of(f"tcm-{kind}-{stage}")
    config = config_of(stage, batch=8, huber_c=preset(paper, stage).huber_c, weighting=preset(paper, stage).weighting)
    module = RowLosses(config, edm(student), edm(network_of(f"tcm-{kind}-stage1")), precision)
    r = times.earlier_time(expected["t"].astype(float), float(expected["gap"])).astype(np.float32)
    labels = expected["labels"] if "labels" in expected else np.zeros(8, int)
    rows = Rows(*map(torch.tensor, (expected["images"], labels, expected["noise"], expected["t"], r, np.zeros((8, 2)))))
    if stage == "stage2":
        assert (r < 1).tolist() == [True] * 3 + [False] * 5
        row_losses = torch.cat([module(rows.cut(slice(3)), True), module(rows.cut(slice(3, 8)), False)])
        loss = (
            row_losses
            @ torch.tensor(config.objective.draw(np.zeros(8), np.arange(8), 0.1, times.TimeRange()).weights).float()
        )
    else:
        row_losses = module(rows)
        loss = row_losses.mean()
    loss.backward()
    for layer in student.unit_layers():
        with torch.no_grad():
            layer.project_gradient()
    largest = expected["row_loss"].max()
    np.testing.assert_allclose(
        row_losses.detach(), expected["row_loss"], atol=tolerance / 10 * largest, rtol=tolerance / 2
    )
    assert loss.item() == pytest.approx(expected["loss"], rel=tolerance / 5)
    for name in (name for name in expected if name.startswith("grad/")):
        gradient = student.get_parameter(published.our_name(name.removeprefix("grad/"))).grad.numpy()
        assert np.linalg.norm(gradient - expected[name]) < tolerance * np.linalg.norm(expected[name]), name


def paper_network(name, width=None):
    config = preset(name, "stage2")
    spec = new_backbone(config, config.size, 3, 1000 if config.conditional else 0)
    return building.outline(spec.changed(width=width or spec.width))


@pytest.mark.parametrize(
    ("name", "width", "parameters", "plain_gigaflops"),
    [
        ("cifar10", None, 55_732_739, 42.4),
        ("imagenet64-s", None, 280_209_253, 201.6),
        ("imagenet64-s", 256, 497_803_045, 357.9),
        ("imagenet64-s", 320, 777_492_197, 558.6),
        ("imagenet64-xl", None, 1_119_276_709, 803.9),
    ],
)
def test_sizes_of_the_papers_networks(name, width, parameters, plain_gigaflops):
    network = paper_network(name, width)
    assert resources.parameter_count(network) == parameters
    assert 0.9 < forecast.forward_operations(network) / 1e9 / plain_gigaflops < 0.99  # no work on doubled pixels


@pytest.mark.parametrize(("keys", "name"), [("ddpmpp-cifar10", "cifar10"), ("edm2-s-imagenet64", "imagenet64-s")])
def test_published_names_map_onto_ours(keys, name):
    listed = json.loads((REFERENCE / f"keys-{keys}.json").read_text())
    theirs = {published.our_name(key): shape for key, shape in listed.items() if "resample_filter" not in key}
    assert theirs == {key: list(tensor.shape) for key, tensor in paper_network(name).state_dict().items()}


def bare_state_dict():
    with open(REFERENCE / "edm-ddpmpp.pkl", "rb") as file:
        modules = published._modules(pickles.load(file, "")["ema"], "", set())
    return {prefix + name: w for prefix, m in modules for name, w in m["_parameters"].items() if w is not None}


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_bare_state_dict_is_a_diffusion_model(as_zip, tcm, tmp_path):
    torch.save(bare_state_dict(), tmp_path / "start.pth", _use_new_zipfile_serialization=as_zip)
    tcm("import", tmp_path / "start.pth", tmp_path / "model")
    info, network = model_folder.load(str(tmp_path / "model"))
    assert info.is_diffusion
    torch.testing.assert_close(network.state_dict(), network_of("edm-ddpmpp").state_dict())
    assert "--overwrite" in tcm.refuses("import", tmp_path / "start.pth", tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.map_layer1.bias"), "map_layer1.bias is missing"),
        (lambda tensors: tensors.update({"model.extra": torch.zeros(1)}), "extra is not expected"),
        (lambda tensors: tensors.update({"model.map_layer1.bias": torch.zeros(3)}), "has shape [3]"),
        (lambda tensors: tensors["model.map_layer1.bias"].fill_(np.nan), "finite"),
    ],
)
def test_tensors_are_loaded_strictly(change, cause, tcm, tmp_path):
    tensors = bare_state_dict()
    change(tensors)
    torch.save(tensors, tmp_path / "start.pth")
    assert cause in tcm.refuses("import", tmp_path / "start.pth", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("ours", "other"), [(b"EDMPrecond", b"VPPrecond_"), (b"SongUNet", b"Dhariwal")])
def test_other_models_are_refused_by_name(ours, other, tcm, tmp_path):
    (tmp_path / "other.pkl").write_bytes((REFERENCE / "edm-ddpmpp.pkl").read_bytes().replace(ours, other))
    assert other.decode() in tcm.refuses("import", tmp_path / "other.pkl", tmp_path / "model")


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class InStorage:
    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.content,)


def test_code_in_a_checkpoint_is_never_run(tcm, tmp_path):
    marker, saved = tmp_path / "ran", io.BytesIO()
    torch.save({"ema": MakesFile(marker)}, saved)
    legacy = saved_in_the_old_format({"ema": MakesFile(marker)})
    cut = (REFERENCE / "edm-ddpmpp.pkl").read_bytes()[:5000]
    for content in (
        pickle.dumps(MakesFile(marker)),
        saved.getvalue(),
        pickle.dumps(InStorage(saved.getvalue())),
        legacy,
        pickle.dumps(InStorage(legacy)),
        cut,
        b"",
    ):
        (tmp_path / "file").write_bytes(content)
        assert "read safely" in tcm.refuses("import", tmp_path / "file", tmp_path / "model")
    assert not marker.exists()


def saved_in_the_old_format(content):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_the_old_format_keeps_types_and_views_and_is_refused_wherever_it_is_cut():
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = torch.nn.BatchNorm1d(2).state_dict()
    tensors.update(view=whole[1:, ::2].T, whole=whole, half=whole.half(), rounded=whole.bfloat16(), none=whole[:0] + 1)
    saved = saved_in_the_old_format(tensors)
    torch.testing.assert_close(pickles.load(io.BytesIO(saved), "old"), tensors, rtol=0, atol=0)
    for length in range(0, len(saved), 7):
        with pytest.raises(TcmError, match="read safely"):
            pickles.load(io.BytesIO(saved[:length]), "old")


def test_inception_weights_in_the_old_format(inception_weights, tmp_path):
    (tmp_path / "old.pth").write_bytes(saved_in_the_old_format(torch.load(inception_weights)))
    paths = (inception_weights, str(tmp_path / "old.pth"))
    assert torch.equal(*(extractor("inception", p, torch.device("cpu"))(noise_images(1)).vectors for p in paths))
