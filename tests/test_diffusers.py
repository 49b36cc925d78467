"""diffusers models as teachers, against diffusers' own schedulers."""

import json

import diffusers
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import brief

import tcm_ray
from tcm_ray import Generator
from tcm_ray.models import model_folder


def make_pipeline(folder, classes=None, outputs=3, **schedule):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        out_channels=outputs,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        num_class_embeds=classes,
    )
    pipeline = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler(clip_sample=False, **schedule))
    pipeline.save_pretrained(folder)
    return pipeline


def errors_against(unet, scheduler, generator, steps, labels=None):
    random = torch.Generator().manual_seed(0)
    clean = torch.rand(2, *generator.info.backbone.image_shape, generator=random) * 2 - 1
    for k in steps:
        signal = scheduler.alphas_cumprod[k]
        x = scheduler.add_noise(clean, torch.randn(clean.shape, generator=random), torch.tensor(k))
        with torch.no_grad():
            expected = scheduler.step(unet(x, k, labels).sample, k, x).pred_original_sample
        found = generator.denoise(x / signal.sqrt(), ((1 - signal) / signal).sqrt(), labels)
        yield float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "options",
    [
        {"prediction_type": "epsilon", "classes": 3},
        {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear", "rescale_betas_zero_snr": True},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"},
        {"outputs": 6, "variance_type": "learned_range"},
    ],
)
def test_an_import_denoises_as_the_scheduler_says(options, tcm, tmp_path):
    pipeline = make_pipeline(tmp_path / "theirs", **options)
    (tmp_path / "theirs/README.md").write_bytes("---\r\nlicense: mit\r\n---\r\n# A model".encode("utf-8-sig"))
    tcm("import", tmp_path / "theirs", tmp_path / "ours")
    generator = Generator.load(tmp_path / "ours")
    labels = torch.tensor([2, 0]) if "classes" in options else None
    assert max(errors_against(pipeline.unet, pipeline.scheduler, generator, (0, 1, 300, 998), labels)) < 1e-3
    assert generator.info.licence == "mit" and generator.sample([0], 3).shape == (1, 8, 8, 3)


def test_the_published_cifar_model_by_its_hub_name(tcm, tmp_path):
    name = "google/ddpm-cifar10-32"
    try:
        huggingface_hub.hf_hub_download(name, "model_index.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert "apache-2.0" in tcm("import", name, tmp_path)
    unet = diffusers.UNet2DModel.from_pretrained(name)
    scheduler = diffusers.DDPMScheduler.from_pretrained(name, clip_sample=False)
    assert max(errors_against(unet, scheduler, Generator.load(tmp_path), (0, 100, 999))) < 1e-3


def test_pickled_weights_with_old_names(tcm, tmp_path):
    make_pipeline(tmp_path / "theirs")
    tcm("import", tmp_path / "theirs", tmp_path / "first")
    file = tmp_path / "theirs/unet/diffusion_pytorch_model.safetensors"
    old = {name.replace("to_q", "query").replace("to_out.0", "proj_attn"): t for name, t in load_file(file).items()}
    torch.save(old, file.with_suffix(".bin"), _use_new_zipfile_serialization=False)
    file.unlink()
    assert "not stated" in tcm("import", tmp_path / "theirs", tmp_path / "second")
    torch.testing.assert_close(*(model_folder.load(f"{tmp_path}/{n}")[1].tensors() for n in ("first", "second")))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "VQModel"),
        ("model_index.json", {"unet": ["evil", "UNet2DConditionModel"]}, "UNet2DConditionModel"),
        ("scheduler/scheduler_config.json", {"_class_name": "ScoreSdeVeScheduler"}, "ScoreSdeVeScheduler"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow_prediction"}, "flow_prediction"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "cubic"}, "cubic"),
        ("unet/config.json", {"time_embedding_type": "fourier"}, "fourier"),
        ("unet/config.json", {"sample_size": [8, 16]}, "square"),
        ("unet/config.json", {"in_channels": 4}, "4 channels"),
        ("unet/config.json", {"layers_per_block": 2}, "is missing"),
        ("unet/config.json", {"block_out_channels": [8, 80_000]}, "too small for its config"),
    ],
)
def test_anything_else_is_refused_by_name(file, change, cause, tcm, tmp_path):
    make_pipeline(tmp_path / "theirs")
    path = tmp_path / "theirs" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in tcm.refuses("import", tmp_path / "theirs", tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


def test_the_wrong_folder_is_named(tcm, tmp_path):
    make_pipeline(tmp_path / "theirs")
    assert "lone UNet2DModel" in tcm.refuses("import", tmp_path / "theirs/unet", tmp_path / "ours")
    assert "`tcm import`" in tcm.refuses("sample", tmp_path / "theirs")
    assert "new folder" in tcm.refuses("import", tmp_path / "theirs", tmp_path / "theirs/unet", "--overwrite")


@pytest.mark.parametrize(("prediction", "stage"), [("v_prediction", None), ("sample", "stage2")])
def test_init_takes_a_pipeline_and_skips_pretraining(prediction, stage, shards, tmp_path, no_reports):
    make_pipeline(tmp_path / "theirs", classes=3, prediction_type=prediction, beta_end=0.01)
    short = {"max_steps": 2, "batch": 4, "learning_rate": 1e-5, "distill": True}
    config = brief(shards, tmp_path / "run", init=tmp_path / "theirs", precision="paired", stage1=short)
    generator = Generator.load(tcm_ray.train(config, stage).generator)
    assert [entry["stage"] for entry in generator.info.lineage] == ["pretrain", "stage1", "stage2"]
    assert not (tmp_path / "run/pretrain").exists() and generator.times(1) == [pytest.approx(12.5, rel=0.05)]
    x = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(generator.denoise(x, 1e-6, [0]), x, atol=1e-4, rtol=0)  # what anchors consistency
    assert tcm_ray.train(config.changed(max_steps=4), stage).metrics["step"] == 4
    if stage:
        return
    (tmp_path / "theirs/model_index.json").unlink()  # the run has its own copy
    tcm_ray.train(tcm_ray.Config.from_run(tmp_path / "run", ray=False), restart=True)
    tcm_ray.export(tmp_path / "run/generator", tmp_path / "export")
    generator = Generator.load(tmp_path / "run/generator", "cpu")
    noise, labels = generator.randomness(generator.requests(range(2)))
    exported = torch.export.load(tmp_path / "export/model.pt2").module()(torch.stack(noise, 1), labels)
    assert np.abs(exported.numpy().astype(int) - generator.sample(range(2))).max() <= 1
