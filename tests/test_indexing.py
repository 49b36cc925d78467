"""Others' WebDataset shards are trained on where they lie."""

import contextlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from servers import end_tree
from support import (
    THREAD_POOL,
    Process,
    departure,
    image_file,
    noise_images,
    quick,
    run_process,
    tar_bytes,
    write_files,
)

from tcm_ray import TcmError
from tcm_ray.benchmarks.fixtures import photograph
from tcm_ray.data import manifest, pixels, prepare
from tcm_ray.data.loader import batches
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.shards import Shards
from tcm_ray.io import storage
from tcm_ray.training import commits

LENGTHS = (70, 9, 121)


def sorted_shards(label="cls", kinds=("JPEG", "PNG", "WEBP")):
    """Uneven shards of mixed sizes, one for each class."""
    random = np.random.default_rng(0)
    shards = {}
    for number, length in enumerate(LENGTHS):
        members = {}
        for key in range(number * 1000, number * 1000 + length):
            kind = kinds[key % len(kinds)]
            image = random.integers(0, 256, (*random.integers(8, 40, 2), 3), np.uint8)
            members[f"{key:06d}.{kind.lower()}"] = image_file(image, kind)
            members[f"{key:06d}.{label}"] = b"%d" % number if label == "cls" else b'{"label": "c%d"}' % number
        shards[f"{number:04d}.tar"] = members
    return shards


def written(folder, shards):
    for name, members in shards.items():
        storage.write(f"{folder}/{name}", tar_bytes(members))
    return f"{folder}/{{0000..{len(shards) - 1:04d}}}.tar"


def indexed(source, folder, size=8, labels=True):
    prepare.for_training(str(source), str(folder), Recipe(size), THREAD_POOL, labels=labels)
    return Shards(str(folder))


def pairs(shards):
    images, labels = shards.rows(0, shards.manifest.count)
    return sorted(zip((image.tobytes() for image in images), labels.tolist(), strict=True))


def steps(shards, count, **options):
    with contextlib.closing(batches(shards, 30, 0, **options)) as stream:
        return list(itertools.islice(stream, count))


@pytest.mark.parametrize(("label", "remote"), [("cls", True), ("json", False)])
def test_the_samples_and_statistics_are_those_of_prepare(label, remote, tmp_path, request):
    place = request.getfixturevalue("bucket") if remote else tmp_path / "in"
    source = written(place, sorted_shards(label))
    before = storage.list_files(str(place))
    theirs = indexed(source, tmp_path / "index")
    ours = prepare.prepare([source], str(tmp_path / "own"), Recipe(8), THREAD_POOL)
    assert pairs(theirs) == pairs(Shards(str(tmp_path / "own")))
    differing = {name for name, value in theirs.manifest if value != getattr(ours, name)}
    assert differing - {"format_version"} == {"fingerprint", "shards", "index"}
    assert ours.class_counts == LENGTHS and manifest.holds_shards(theirs.folder)
    assert set(storage.list_files(theirs.folder)) == {"index.bin", "manifest.json", "preview.png", "report.json"}
    assert storage.list_files(str(place)) == before
    versions = [
        json.loads((tmp_path / name / "manifest.json").read_text())["format_version"] for name in ("own", "index")
    ]
    assert versions == [1, 2]


def test_the_samples_are_those_that_webdataset_reads(tmp_path):
    source = written(tmp_path / "in", sorted_shards())
    samples = webdataset.WebDataset(source, shardshuffle=False).to_tuple("jpeg;png;webp", "cls")
    expected = sorted((pixels.square(image, Recipe(8)).tobytes(), int(label)) for image, label in samples)
    assert pairs(indexed(source, tmp_path / "index")) == expected


@given(st.sampled_from([16, 32, 50, 64, 600]), st.sampled_from([16, 32, 64, 512]), st.integers(1, 8), st.booleans())
def test_the_quick_decoder_gives_the_same_pixels(width, height, orientation, exact):
    content = photograph(np.random.default_rng(0), width, height)
    if orientation > 4:
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = image_file(noise_images(1, 600)[0, :height, :width], "JPEG", exif=exif, progressive=exact)
    assert np.array_equal(pixels.square_of_sound(content, Recipe(16, exact)), pixels.square(content, Recipe(16, exact)))


def test_batches_are_mixed_and_the_same_for_any_workers_and_after_a_resume(tmp_path):
    shards = indexed(written(tmp_path / "in", sorted_shards()), tmp_path / "index")
    alone = steps(shards, 9)
    assert all({0, 2} <= set(batch.labels) for batch in alone) and {0, 2} <= set(shards.rows(0, 10).labels)
    for rank in range(3):
        shares = steps(Shards(shards.folder, 1), 4, first_step=5, rank=rank, workers=3)
        for whole, share in zip(alone[5:], shares, strict=True):
            assert np.array_equal(whole.images[share.rows], share.images)
            assert np.array_equal(whole.labels[share.rows], share.labels)


def test_long_runs_keep_every_sample_and_mix_the_classes(tmp_path):
    files = [image_file(image) for image in noise_images(5, 2, 3)]
    shards = {
        f"{number:04d}.tar": {
            f"{key}.{end}": files[number] if end == "png" else b"%d" % number
            for key in range(850 + number)
            for end in ("png", "cls")
        }
        for number in range(5)
    }
    found = indexed(written(tmp_path / "in", shards), tmp_path / "index", 2)
    images, labels = found.rows(0, found.manifest.count)
    assert np.bincount(labels).tolist() == [850, 851, 852, 853, 854]
    assert np.array_equal(images, noise_images(5, 2, 3)[labels]) and len(set(found.block(0).labels)) == 5


def test_an_unreadable_sample_is_counted_and_replaced_by_the_next(tmp_path):
    shards = sorted_shards()
    shards["0000.tar"]["000003.jpeg"] = shards["0000.tar"]["000003.jpeg"][:-40]
    found = indexed(written(tmp_path / "a", shards), tmp_path / "a-index")
    report = json.loads((tmp_path / "a-index/report.json").read_text())
    assert found.manifest.index.replaced == 1 and [item["name"] for item in report["skipped"]] == [
        "0000.tar/000003.jpeg"
    ]
    shards["0000.tar"]["000003.jpeg"] = shards["0000.tar"]["000004.png"]
    mended = indexed(written(tmp_path / "b", shards), tmp_path / "b-index")
    assert pairs(found) == pairs(mended)
    assert (found.manifest.fingerprint, found.manifest.spread) == (mended.manifest.fingerprint, mended.manifest.spread)
    assert (
        indexed(written(tmp_path / "c", sorted_shards()), tmp_path / "c-index").manifest.fingerprint
        != found.manifest.fingerprint
    )


@pytest.mark.parametrize(("damage", "cause"), [("cut", "shorter"), ("flip", "has changed"), ("remove", "no such")])
def test_a_bad_shard_is_named_even_if_it_was_cached(damage, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("TCM_CACHE", str(tmp_path / "cache"))
    folder = indexed(written(tmp_path / "in", sorted_shards()), tmp_path / "index").folder
    pairs(Shards(folder, 1))
    shard = tmp_path / "in/0001.tar"
    content = shard.read_bytes()
    shard.write_bytes(content[:1024] if damage == "cut" else content[:600] + bytes([content[600] ^ 1]) + content[601:])
    if damage == "remove":
        shard.unlink()
    with pytest.raises(TcmError, match=f"0001.tar: .*{cause}"):
        pairs(Shards(folder, 1))
    if damage != "flip":
        with pytest.raises(TcmError, match=r"0001\.tar"):
            Shards(folder).verify_sizes()


def test_what_cannot_be_indexed_is_refused(tmp_path):
    shards = sorted_shards()
    del shards["0001.tar"]["001002.cls"]
    source = written(tmp_path / "in", shards)
    with pytest.raises(TcmError, match=r"no class.*001002"):
        indexed(source, tmp_path / "index")
    assert not indexed(source, tmp_path / "index", labels=False).manifest.class_names
    Path(tmp_path / "in/0001.tar").write_bytes(tar_bytes(shards["0001.tar"])[:4096])
    with pytest.raises(TcmError, match=r"0001\.tar: damaged or cut short"):
        indexed(source, tmp_path / "other")


def test_only_plain_shards_of_the_training_split_are_indexed(tmp_path):
    first, second, _ = (tar_bytes(members) for members in sorted_shards().values())
    image = image_file(noise_images(1)[0])
    split = {"train-00.tar": first, "val-00.tar": second, "train-00.parquet": b"PAR1", "README.md": b""}
    assert indexed(write_files(tmp_path / "a", split), tmp_path / "a-index").manifest.index.shards[0].bytes == len(
        first
    )
    assert manifest.read(str(tmp_path / "a-index")).count == LENGTHS[0]
    others = {
        "b": {"all.tar": tar_bytes({"cat/0.png": image, "dog/0.png": image})},
        "c": {"cat.tar": tar_bytes({"0.png": image}), "dog.tar": tar_bytes({"1.png": image})},
        "d": {"0.tar": tar_bytes({"0.png": image, "0.cls": b"0", "1.png": image, "1.cls": b"1"}, "w:gz")},
    }
    for name, files in others.items():
        made = indexed(write_files(tmp_path / name, files), tmp_path / f"{name}-out").manifest
        assert made.index is None and made.class_counts == (1, 1)


def test_deep_grey_samples_get_one_range(tmp_path):
    levels = noise_images(4, 8, 1)
    members = {
        f"{i}.png": image_file((image[..., 0] * (4095 / 255)).astype(np.uint16)) for i, image in enumerate(levels)
    }
    found = indexed(written(tmp_path / "in", {"0000.tar": members}), tmp_path / "index")
    assert found.manifest.levels == (0, 4095) and pairs(found) == sorted((image.tobytes(), -1) for image in levels)


@pytest.mark.slow
def test_two_workers_on_s3_resume_as_one(bucket, models, tmp_path):
    source = written(f"{bucket}/theirs", sorted_shards(kinds=("JPEG",)))
    before = storage.list_files(f"{bucket}/theirs")

    def flags(run):
        return ["stage2", *quick(source, run, models["mlp"], 400), "--size", 8, "--checkpoint-every", 10]

    run = f"{bucket}/run"
    with Process(tmp_path / "first", *flags(run), "--workers", 2) as first:
        first.until(lambda: commits.committed(f"{run}/stage2"))
        end_tree(first.process)
    assert "resuming at step" in run_process(tmp_path / "second", *flags(run), "--no-ray")
    run_process(tmp_path / "whole", *flags(tmp_path / "run"), "--no-ray")
    apart = departure(f"{run}/stage2/last", tmp_path / "run/stage2/last", models["mlp"])
    print(f"apart by {apart:.2g} of the way that training went")
    assert apart < 1e-3
    assert storage.list_files(f"{bucket}/theirs") == before
    assert not [name for name in storage.list_files(run) if name.endswith(".tar")]
