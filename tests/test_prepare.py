"""Every form of source gives the right pixels and labels, or the right refusal."""

import gzip
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from collections_support import saved, under, zip_bytes
from hypothesis import given
from hypothesis import strategies as st
from support import INPUTS, THREAD_POOL, image_file, needs_inputs, noise_images, tar_bytes, write_files

from tcm_ray import TcmError
from tcm_ray.data import blocks, manifest, writing
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.prepare import prepare
from tcm_ray.data.shards import Shards
from tcm_ray.io import storage

IMAGES, LABELS = noise_images(6, 32), [0, 1, 2, 0, 1, 2]
FILES = [image_file(image) for image in IMAGES]
NAMES = ("ant", "bée v1.2", "cat")
TREE = {f"{NAMES[label]}/photo {i}.x.{'JPEG' if i else 'png'}": FILES[i] for i, label in enumerate(LABELS)}
LITTER = {"__MACOSX/ant/a.png": b"x", "ant/._a.png": b"x", ".DS_Store": b"x", "cat/Thumbs.db": b"x", "README.txt": b"x"}
LITTER |= {".ipynb_checkpoints/a.png": FILES[0]}


def cifar_python(protocol):
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(6, -1).copy()
    batch = {"data_batch_1": slice(4), "data_batch_2": slice(4, 6), "test_batch": slice(2)}
    files = {name: pickle.dumps({b"data": planes[p], b"labels": LABELS[p]}, protocol) for name, p in batch.items()}
    files["batches.meta"] = pickle.dumps({b"label_names": [name.encode() for name in NAMES]}, protocol)
    return {"cifar.tar.gz": tar_bytes(under("cifar-10-batches-py", files), "w:gz")}


def cifar_binary():
    records = [bytes([label]) + image.transpose(2, 0, 1).tobytes() for image, label in zip(IMAGES, LABELS, strict=True)]
    return {"data_batch_1.bin": b"".join(records), "test_batch.bin": records[0]}


def edm(labels, encode=str.encode):
    files = {f"0000{i % 2}/img0000000{i}.png": FILES[i] for i in range(6)}
    listed = labels and [[name, label] for name, label in zip(files, labels, strict=True)]
    return files | ({"dataset.json": encode(json.dumps({"labels": listed}, indent=1))} if encode else {})


def foreign_shards(labelled):
    def shard(rows):
        files = {f"k.{i}.{('jpg', 'webp', 'png')[i % 3]}": FILES[i] for i in rows} | {
            f"k.{i}.json": b"{}" for i in rows
        }
        return tar_bytes(files | {f"k.{i}.cls": b"%d\n" % LABELS[i] for i in rows if labelled})

    side = saved(lambda file: pq.write_table(pa.table({"url": ["a"]}), file))
    return {"00000.tar": shard(range(5)), "00001.tar": shard([5]), "00000.parquet": side, "00000_stats.json": b"{}"}


def parquet(labels, column="img"):
    features = {"label": {"_type": "ClassLabel", "names": NAMES}}
    table = pa.table({column: [{"bytes": file, "path": None} for file in FILES], "label": labels})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    return saved(lambda file: pq.write_table(table, file))


def by_class(label):
    return {f"{i}.JPEG": FILES[i] for i in range(6) if LABELS[i] == label}


NUMBERS, WNIDS = ("0", "1", "2"), ("n01440764", "n01443537", "n01484850")
FORMS = {
    "folder": (TREE | LITTER, NAMES),
    "wrapped folder": (under("export/all", TREE), NAMES),
    "splits": (under("train", TREE) | {"val/ant/a.png": FILES[1]}, NAMES),
    "zip": ({"a.zip": zip_bytes(under("wrapper", TREE) | LITTER)}, NAMES),
    "tgz": ({"a.tgz": tar_bytes(under(".", TREE | LITTER), "w:gz")}, NAMES),
    "tar.xz with no suffix": ({"download": tar_bytes(TREE, "w:xz")}, NAMES),
    "an archive a class": (
        {f"{n}.zip": zip_bytes(by_class(i)) for i, n in enumerate(("a", "b", "c"))},
        ("a", "b", "c"),
    ),
    "flat": ({f"{i}.png": file for i, file in enumerate(FILES)}, ()),
    "cifar pickles": (cifar_python(2), NAMES),
    "cifar pickles, written again": (cifar_python(5), NAMES),
    "cifar binary": (cifar_binary() | {"batches.meta.txt": "a\r\nb\r\nc\r\n".encode("utf-8-sig")}, ("a", "b", "c")),
    "edm zip": ({"a.zip": zip_bytes(edm(LABELS))}, NUMBERS),
    "edm, saved on Windows": (edm(LABELS, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")), NUMBERS),
    "edm, accents typed another way": (
        {f"e\u0301{i}.png": FILES[i] for i in range(6)}
        | {"dataset.json": json.dumps({"labels": [[f"\u00e9{i}.png", LABELS[i]] for i in range(6)]}).encode()},
        NUMBERS,
    ),
    "edm, null labels": ({"a.zip": zip_bytes(edm(None))}, ()),
    "edm, no json": ({"a.zip": zip_bytes(edm(None, None))}, ()),
    "imagenet": ({"a.tar": tar_bytes({f"{WNIDS[i]}.tar": tar_bytes(by_class(i)) for i in (2, 0, 1)})}, WNIDS),
    "webdataset": (foreign_shards(True), NUMBERS),
    "webdataset, no labels": (foreign_shards(False), ()),
    "parquet": ({"data/train-0.parquet": parquet(LABELS), "data/test-0.parquet": parquet([-1] * 6)}, NAMES),
    "parquet, no labels": ({"a.parquet": parquet([-1] * 6, "image")}, ()),
    "npz": ({"a.npz": saved(lambda file: np.savez_compressed(file, IMAGES, LABELS))}, NUMBERS),
}


def prepared(sources, folder, size=32, **options):
    prepare(list(map(str, sources)), str(folder), Recipe(size), THREAD_POOL, **options)
    shards = Shards(str(folder))
    return shards.manifest, shards.rows(0, shards.manifest.count)


def pairs(images, labels):
    return sorted(zip((image.tobytes() for image in images), map(int, labels), strict=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("remote", [False, True])
def test_every_form(form, remote, tmp_path, request):
    files, names = FORMS[form]
    source = f"{request.getfixturevalue('bucket')}/in" if remote else str(tmp_path / "in")
    for name, content in files.items():
        storage.write(f"{source}/{name}", content)
    made, found = prepared([f"{source}/{next(iter(files))}" if len(files) == 1 else source], tmp_path / "out")
    assert made.class_names == names
    assert pairs(*found) == pairs(IMAGES, LABELS if names else [-1] * 6)
    assert not json.loads((tmp_path / "out/report.json").read_text())["skipped"]


def test_idx_is_padded_not_resized(tmp_path):
    digits = noise_images(6, 28, 1)
    images, labels = (
        struct.pack(">4I", 0x803, 6, 28, 28) + digits.tobytes(),
        struct.pack(">2I", 0x801, 6) + bytes(LABELS),
    )
    files = {"train-images-idx3-ubyte.gz": gzip.compress(images), "train-images-idx3-ubyte": images}
    files |= {"train-labels.idx1-ubyte": labels, "t10k-images-idx3-ubyte": images}
    _, found = prepared([write_files(tmp_path / "in", files)], tmp_path / "out")
    assert pairs(*found) == pairs(np.pad(digits, [(0, 0), (2, 2), (2, 2), (0, 0)]), LABELS)
    other = write_files(
        tmp_path / "other", {"train-images-idx3-ubyte": images, "train-labels-idx1-ubyte": labels[:8] + bytes(6)}
    )
    assert prepared([tmp_path / "in", *other.iterdir()], tmp_path / "both")[0].class_counts == (8, 2, 2)


def test_several_sources_and_brace_patterns(tmp_path):
    write_files(tmp_path, TREE | under("shards", foreign_shards(True)))
    made, found = prepared([tmp_path / name for name in NAMES], tmp_path / "a")
    assert made.class_names == NAMES and pairs(*found) == pairs(IMAGES, LABELS)
    assert pairs(*prepared([tmp_path / "shards/{00000..00001}.tar"], tmp_path / "b")[1]) == pairs(IMAGES, LABELS)
    again, found = prepared([tmp_path / "a"], tmp_path / "c")
    assert again.class_names == NAMES and pairs(*found) == pairs(IMAGES, LABELS)
    for pattern, cause in (("{00000..00002}", "00002.tar: no such file"), ("{0..9999999999}", "limit")):
        with pytest.raises(TcmError, match=cause):
            prepared([tmp_path / f"shards/{pattern}.tar"], tmp_path / "d")


def test_output_is_shuffled_repeatable_and_plain_webdataset(tcm, tmp_path):
    images = noise_images(1200)
    np.savez(tmp_path / "sorted.npz", images, np.arange(1200) // 400)
    for name, seed in (("a", 0), ("c", 1)):
        tcm("prepare", tmp_path / "sorted.npz", tmp_path / name, "--size", 8, "--seed", seed, "--shard-samples", 256)
    made, found = prepared([tmp_path / "sorted.npz"], tmp_path / "b", 8, shard_samples=256)
    a, b, c = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in "abc")
    assert a == b != c and len(made.shards) == 5 and made.class_counts == (400, 400, 400)
    assert set(found.labels[:20]) == {0, 1, 2}
    assert made.deviation == pytest.approx((images / 127.5 - 1).std(), abs=1e-5)
    assert made.spread == pytest.approx(np.sqrt((images / 127.5).var(0).mean()), abs=1e-5)
    urls = [str(tmp_path / "a" / shard.name) for shard in made.shards]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode("rgb8"))
    assert len(samples) == 1200
    for sample in samples:
        row = int(sample["json"]["source"].removeprefix("sorted.npz#"))
        assert np.array_equal(sample["png"], images[row]) and sample["cls"] == row // 400


@given(st.integers(1, 9), st.integers(1, 20), st.sampled_from([1, 3]), st.booleans(), st.text(max_size=600))
def test_blocks_round_trip(count, size, channels, labelled, name):
    samples = blocks.Samples(
        noise_images(count, size, channels), np.arange(count) * 11 if labelled else np.full(count, -1)
    )
    decoded = blocks.decode(blocks.encode(7, samples, [name] * count), (size, size, channels))
    assert np.array_equal(decoded.images, samples.images) and np.array_equal(decoded.labels, samples.labels)


def test_unreadable_and_huge_files_are_skipped_and_named(tcm, tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    huge = FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]
    write_files(tmp_path / "in", TREE | {"ant/cut.png": FILES[0][:900], "ant/huge.png": huge, "cat/empty.jpg": b""})
    (tmp_path / "in/cat/link.jpg").symlink_to("nowhere")
    (tmp_path / "in/cat/loop").symlink_to(tmp_path / "in")
    assert "4 unreadable" in tcm("prepare", tmp_path / "in", tmp_path / "out")
    skipped = {
        item["name"]: item["reason"] for item in json.loads((tmp_path / "out/report.json").read_text())["skipped"]
    }
    assert set(skipped) == {"ant/cut.png", "ant/huge.png", "cat/empty.jpg", "cat/link.jpg"}
    assert "limit" in skipped["ant/huge.png"] and manifest.read(str(tmp_path / "out")).count == 6


def nested(depth):
    return tar_bytes({"a.tar": nested(depth - 1)} if depth else TREE)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (LITTER, "no images"),
        ({"a.jpg": b"x", "b.jpg": b"y", "c.png": FILES[0]}, "2 of 3 images cannot be used"),
        (TREE | {"cover.png": FILES[0]}, "cover.png"),
        (
            {"a.tar": tar_bytes({"a.png": FILES[0], "b.png": FILES[1]})[: 512 + -(-len(FILES[0]) // 512) * 512]},
            "cut short",
        ),
        ({"a.tgz": tar_bytes(TREE, "w:gz")[:-20]}, "cut short"),
        ({"a.zip": zip_bytes(TREE)[:-200]}, "cut short"),
        ({"a.tar": nested(9)}, "nested past the limit"),
        ({"data_batch_1": pickle.dumps(print)}, "never run"),
        ({"a.npz": saved(lambda file: np.savez(file, IMAGES.reshape(6, -1)))}, "(N, H, W, C)"),
        ({"a.npz": saved(lambda file: np.savez(file, IMAGES, np.array([print] * 6)))}, "never run"),
        (edm(LABELS) | {"dataset.json": b'{"labels": [[1'}, "not valid JSON"),
        (edm(None) | {"dataset.json": b'{"labels": [["other.png", 1]]}'}, "match no image"),
        (edm([[0.5, 0.5]] * 6), "class number"),
        ({"a.png": FILES[0], "a.cls": b"99999999999"}, "past the"),
    ],
)
def test_refusals(files, cause, tcm, tmp_path):
    assert cause in tcm.refuses("prepare", write_files(tmp_path / "in", files), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_and_an_interrupted_run_is_no_data_set(tcm, tmp_path, monkeypatch):
    source, out = write_files(tmp_path / "in", TREE), tmp_path / "in/shards"
    assert "holds other files" in tcm.refuses("prepare", source / "ant", source / "cat", "--overwrite")
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_encode", lambda *arguments: (_ for _ in ()).throw(KeyboardInterrupt))
        assert tcm.run("prepare", source, out)[0] == 130
    assert "did not finish" in tcm.refuses("pretrain", "--data", out, "--run", tmp_path / "run")
    tcm("prepare", source, out)
    assert "--overwrite" in tcm.refuses("prepare", source, out)
    tcm("prepare", source, out, "--overwrite", "--size", 8, "--channels", 1, "--no-labels")
    assert Shards(str(out)).rows(0, 6).images.shape == (6, 8, 8, 1)


def test_named_sets_come_through_torchvision(tcm, tmp_path, monkeypatch):
    from torchvision import datasets

    def download(self):
        images = struct.pack(">4I", 0x803, 6, 28, 28) + noise_images(6, 28, 1).tobytes()
        for split in ("train", "t10k"):
            storage.write(f"{self.raw_folder}/{split}-images-idx3-ubyte", images)
            storage.write(f"{self.raw_folder}/{split}-labels-idx1-ubyte", struct.pack(">2I", 0x801, 6) + bytes(LABELS))

    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(datasets.MNIST, "download", download)
    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    assert "6 grey images of 32×32, 10 classes" in tcm("prepare", "fashion-mnist", tmp_path / "a")
    assert "could not be downloaded (no route)" in tcm.refuses("prepare", "cifar10", tmp_path / "b")


@needs_inputs
@pytest.mark.parametrize(
    ("source", "count", "labelled"),
    [
        ("pngsuite", 16, False),
        ("image-modes", 12, False),
        ("heif", 1, False),
        ("webdataset/sample.tgz", 90, True),
        ("webdataset/image1.tar", 4, False),
        ("parquet", 8, True),
        ("cifar10-jpeg/{cat,dog}.tar.xz", 10_000, True),
    ],
)
def test_public_collections(source, count, labelled, tmp_path):
    made, _ = prepared([INPUTS / source], tmp_path)
    assert (made.count, bool(made.class_names)) == (count, labelled)


@needs_inputs
def test_a_public_archive_without_images(tcm, tmp_path):
    assert "no images" in tcm.refuses("prepare", INPUTS / "webdataset/compressed.tar", tmp_path)
