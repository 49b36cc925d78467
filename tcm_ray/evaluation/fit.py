"""Whether a model and a data set belong together."""

from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import TcmError
from tcm_ray.models.model_folder import ModelInfo


def check_pixels(info: ModelInfo, manifest: Manifest, model: str) -> None:
    """Refuses a model for another size or number of channels."""
    spec = info.backbone
    if (spec.size, spec.channels) != (manifest.size, manifest.channels):
        raise TcmError(
            f"{model}: is for {spec.size}×{spec.size} images of {spec.channels} channels, "
            f"but the data has {manifest.size}×{manifest.size} and {manifest.channels}"
        )


def check_classes(info: ModelInfo, manifest: Manifest, model: str) -> None:
    """A model without classes ignores the data's. Bare numbers, as an import has, match any names."""
    ours = info.class_names
    theirs = manifest.class_names
    if ours and len(ours) != len(theirs):
        raise TcmError(f"{model}: has {len(ours)} classes, but the data has {len(theirs)}")
    if ours and ours != theirs and sorted(ours) == sorted(theirs):
        raise TcmError(f"{model}: has the data's classes in another order")


def check_same_data(info: ModelInfo, manifest: Manifest, model: str) -> None:
    """Refuses a model that was trained here on other images, or on classes of other names."""
    way_out = "pass the data that it was trained on, or --fine-tune to carry it over"
    trained_on = info.lineage[-1].get("data") if info.lineage else None
    if trained_on not in (None, manifest.fingerprint):
        raise TcmError(f"{model}: was trained on other data; {way_out}")
    if info.class_names not in (manifest.class_names, tuple(map(str, range(len(info.class_names))))):
        raise TcmError(f"{model}: has classes of other names than the data's; {way_out}")
