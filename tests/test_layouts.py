"""Collections as people keep them give their training images and classes, or name the option that settles them."""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from collections_support import FILES, IMAGES, MASK, packed, saved, taken, under, zip_bytes
from support import tar_bytes, write_files

from tcm_ray import TcmError
from tcm_ray.data import prepare

PETS = list(enumerate(["cat", "cat", "dog", "dog"]))
NUMBERED = list(enumerate("0011"))
PLAIN = [(number, None) for number in range(4)]


def named(pattern, first=0):
    """Four images. {c} is the class, {k} its number, {i} the image's, and {j} the image's within its class."""
    return {pattern.format(c=c, k=i // 2, i=i, j=i % 2): FILES[first + i] for i, c in PETS}


def masks(pattern):
    return dict.fromkeys(named(pattern), MASK)


def cells(first=0):
    return [{"bytes": file, "path": None} for file in FILES[first : first + 4]]


def parquet(**columns):
    return saved(lambda file: pq.write_table(pa.table(columns), file))


def arrow(new, **columns):
    def write(file):
        with new(file, pa.table(columns).schema) as writer:
            writer.write_table(pa.table(columns))

    return saved(write)


def npy(array):
    return saved(lambda file: np.save(file, array))


def npz(*arrays, **named_arrays):
    return saved(lambda file: np.savez(file, *arrays, **named_arrays))


def deflate64(files):
    """Only the method's number, since the members are never read."""
    return zip_bytes(files).replace(b"\x14\x00\x00\x00\x08\x00", b"\x14\x00\x00\x00\x09\x00")


def sample_json(key):
    return {f"{i}.json": json.dumps({"caption": "a pet", key: c}).encode() for i, c in PETS}


def numbered(pattern, numbers):
    return {pattern(number): file for number, file in zip(numbers, FILES, strict=False)}


TREE = named("{c}/{i}.png")
OTHERS = named("{c}/{i}.png", 4)
FLAT = named("{i}.png")
KINDS = [0, 0, 1, 1]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
INFO = json.dumps({"features": {"pet": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}).encode()
THOUSANDS = (7, 999, 1000, 2345)

READ = {
    "splits with a prefix": (under("fer_Training/x", TREE) | under("fer_Validation/x", OTHERS), PETS),
    "splits with a year": (under("train2017", FLAT) | under("val2017", OTHERS), PLAIN),
    "splits as one word": (under("TrainSet", TREE) | under("testset", OTHERS) | under("pred", FLAT), PETS),
    "splits below classes": (named("{c}/training/{i}.png") | {"cat/holdout/9.png": FILES[9]}, PETS),
    "splits beside more": (under("train", TREE) | under("test", OTHERS) | {"demo/a.png": MASK, "b.png": MASK}, PETS),
    "splits in archives": ({"a/train.zip": zip_bytes(TREE), "b/val.tar": tar_bytes(OTHERS)}, PETS),
    "splits inside an archive": ({"train.zip": zip_bytes(under("train", TREE) | under("val", OTHERS))}, PETS),
    "splits in file names": (named("train_{i}.png") | named("test_{i}.png", 4), PLAIN),
    "splits of parquet": (
        {"en/train/0.parquet": parquet(img=cells(), label=KINDS), "en/dev/0.parquet": parquet(img=cells(4))},
        NUMBERED,
    ),
    "classes named like splits": (
        {f"{name}/{i}.png": FILES[i] for i, name in enumerate(["bullet_train", "ox", "test_tube", "yak", "zebra"])},
        list(enumerate(["bullet_train", "ox", "test_tube", "yak", "zebra"])),
    ),
    "a copy, unpacked here": (TREE | {"download.tgz": tar_bytes(TREE, "w:gz")}, PETS),
    "a copy, unpacked to a folder": (under("pets", TREE) | {"pets.zip": deflate64(TREE)}, PETS),
    "a copy in another format": ({"pets.zip": zip_bytes(TREE), "pets.tar": tar_bytes(TREE)}, PETS),
    "a compressed copy": ({"a.npy": npy(IMAGES[:4]), "a.npy.gz": gzip.compress(npy(IMAGES[:4]))}, PLAIN),
    "no copy, though named alike": (
        {"cat/0.png": FILES[0], "cat/1.png": FILES[1], "dog.zip": zip_bytes({"0.png": FILES[2], "1.png": FILES[3]})},
        PETS,
    ),
    "buckets by first number": (numbered(lambda n: f"{n // 1000 * 1000}/img_{n}.png", THOUSANDS), PLAIN),
    "buckets by count": (numbered(lambda n: f"{n // 1000:03d}/{n}.png", THOUSANDS), PLAIN),
    "buckets by remainder": (numbered(lambda n: f"{n % 1000:04d}/{n}.png", THOUSANDS), PLAIN),
    "buckets by hash": (numbered(lambda n: f"a{n}/a{n}{'bc' * 15}.png", range(4)), PLAIN),
    "parts with classes": (named("part_{j}/{c}/{i}.png"), PETS),
    "numbered classes": (named("{k}/{i}.png"), NUMBERED),
    "padded classes": (named("0000{k}/0000{j}_00000.png"), [(i, f"0000{k}") for i, k in NUMBERED]),
    "classes of ages": (named("{k}0-{k}9/{i}.png"), [(i, f"{k}0-{k}9") for i, k in NUMBERED]),
    "labels in JSON beside files": (FLAT | sample_json("class"), PETS),
    "labels in JSON in a shard": ({"0.tar": tar_bytes(FLAT | sample_json("label"))}, PETS),
    "labels under a WebDataset key": (
        {"0.tar": tar_bytes(named("{i}.image.png") | {f"{i}.cls": k.encode() for i, k in NUMBERED})},
        NUMBERED,
    ),
    "masks in folders": (named("JPEGImages/{c}/{i}.png") | masks("SegmentationClass/{c}/{i}.png"), PETS),
    "masks under another name": (named("imgs/{i}.png") | masks("outlines/{i}.png"), PLAIN),
    "masks beside another name": (named("cells/{i}.png") | masks("GroundTruth/{i}_gt.png"), PLAIN),
    "masks of a split": (named("train/{i}.png") | masks("train_masks/{i}.png") | named("test/{i}.png", 4), PLAIN),
    "masks by suffix": (
        named("{c}/a ({i}).png") | masks("{c}/a ({i})_mask_1.png") | masks("{c}/a ({i})-seg.png"),
        PETS,
    ),
    "masks by prefix": (named("img_{i}.png") | masks("label_{i}.png"), PLAIN),
    "masks in a shard": ({"0.tar": tar_bytes(FLAT | masks("{i}.depth.png"))}, PLAIN),
    "masks in parquet": ({"a.parquet": parquet(annotation=cells(4), photo=cells())}, PLAIN),
    "faces with masks": (
        {
            name.replace("cat", "with_mask").replace("dog", "without_mask"): f
            for name, f in named("{c}/{j}.png").items()
        },
        [(i, "with_mask" if i < 2 else "without_mask") for i in range(4)],
    ),
    "photos beside sketches": (
        {f"{('photo', 'sketch')[i // 2]}/{i % 2}.png": FILES[i] for i in range(4)},
        list(enumerate(["photo", "photo", "sketch", "sketch"])),
    ),
    "an image in each npz": ({f"{c}/{i}.npz": npz(IMAGES[i]) for i, c in PETS}, PETS),
    "an image and its mask in each": ({f"{i}.npz": npz(mask=IMAGES[9], image=IMAGES[i]) for i in range(4)}, PLAIN),
    "channels first": ({f"{c}/{i}.npy": npy(IMAGES[i].transpose(2, 0, 1)) for i, c in PETS}, PETS),
    "named arrays": ({"a.npz": npz(x_test=IMAGES[4:8], x_train=IMAGES[:4], y_train=np.eye(2)[KINDS])}, NUMBERED),
    "MedMNIST": (
        {"a.npz": npz(train_images=IMAGES[:4], train_labels=np.c_[KINDS], val_images=IMAGES[4:])},
        NUMBERED,
    ),
    "npy with labels": ({"X.npy": npy(np.asfortranarray(IMAGES[:4])), "y.npy": npy(KINDS)}, NUMBERED),
    "arrays beside images": (TREE | {"mean.npy": npy(IMAGES[9] / 1.0), "features.npy": npy(np.ones((4, 99)))}, PETS),
    "saved by datasets": (
        {"data-0.arrow": arrow(pa.ipc.new_stream, image=cells(), label=KINDS), "dataset_info.json": INFO}
        | {"cache-1.arrow": arrow(pa.ipc.new_stream, image=cells())},
        PETS,
    ),
    "an Arrow file": ({"a.feather": arrow(pa.ipc.new_file, image=cells(), label=[c for _, c in PETS])}, PETS),
}


@pytest.mark.parametrize("name", READ)
def test_layouts_that_need_no_option(name, tmp_path):
    files, expected = READ[name]
    assert taken(tmp_path, files) == expected


BESIDE = {"train/0.png": FILES[0], "test/1.png": FILES[1], "bus/2.png": FILES[2]}
BAD_CLS = {"0.tar": tar_bytes(FLAT | {f"{i}.cls": b"1 2" for i in range(4)})}
SETTLED = {
    "splits or classes": (BESIDE, "--split train", {"split": "train"}, [(0, None)]),
    "classes or splits": (BESIDE, "--split none", {"split": "none"}, [(0, "train"), (1, "test"), (2, "bus")]),
    "no training split": (under("val", TREE) | under("test", OTHERS), "--split", {"split": "validation"}, PETS),
    "all splits": (
        {name.replace("0", "val").replace("1", "test"): f for name, f in named("{j}/{c}/a.png").items()},
        "or all",
        {"split": "all"},
        PETS,
    ),
    "part of a copy": (
        under("pets", TREE) | {"pets.zip": zip_bytes(TREE | {"dog/9.png": FILES[9]})},
        "--exclude pets.zip",
        {"exclude": "pets.zip"},
        PETS,
    ),
    "buckets or classes": (
        numbered(lambda n: f"{n // 1000}/{n}.png", (1, 2, 1001, 1002)),
        "--labels-from folders",
        {"labels_from": "folders"},
        NUMBERED,
    ),
    "a mask or a class": (named("face/{i}.png") | masks("mask/{i}.png"), "--exclude mask", {"exclude": "mask"}, PLAIN),
    "pairs": (FLAT | masks("{i}.gif"), "--exclude", {"exclude": ["*.gif"]}, PLAIN),
    "two columns": ({"a.parquet": parquet(a=cells(4), b=cells())}, "--image-column", {"image_column": "b"}, PLAIN),
    "two arrays": ({"a.npz": npz(a=IMAGES[4:], b=IMAGES[:4])}, "--image-column", {"image_column": "b"}, PLAIN),
    "bad .cls": (BAD_CLS, "--no-labels", {"labels": False}, PLAIN),
    "bad dataset.json": (FLAT | {"dataset.json": b"{"}, "--no-labels", {"labels": False}, PLAIN),
    "bad column": ({"a.parquet": parquet(a=cells(), labels=[[0, 1]] * 4)}, "--no-labels", {"labels": False}, PLAIN),
    "bad array": ({"a.npz": npz(IMAGES[:4], [0, 1])}, "--no-labels", {"labels": False}, PLAIN),
    "JSON against folders": (
        TREE | {f"{c}/{i}.json": b'{"label": %d}' % (i % 2) for i, c in PETS},
        "--label-column",
        {"label_column": "label"},
        list(enumerate("0101")),
    ),
}


@pytest.mark.parametrize("name", SETTLED)
def test_an_ambiguous_layout_names_the_option_that_settles_it(name, tmp_path):
    files, named_option, options, expected = SETTLED[name]
    with pytest.raises(TcmError, match=named_option):
        taken(tmp_path, files)
    assert taken(tmp_path, files, **options) == expected


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a.zip": deflate64(TREE)}, {}, "Deflate64.*unpack"),
        ({"db/data.mdb": bytes(16) + b"\xde\xc0\xef\xbe" + bytes(99)}, {}, "LMDB.*export"),
        ({"a.h5": b"\x89HDF\r\n"}, {}, "HDF5"),
        ({"a.7z": b"7z\xbc\xaf"}, {}, "unpack"),
        (TREE | {"cat/9.png": LFS}, {}, "git lfs pull"),
        ({"train.parquet": LFS}, {}, "git lfs pull"),
        (TREE, {"exclude": "birds"}, "matches nothing"),
        (TREE, {"split": "test"}, "no such split"),
        (TREE, {"label_column": "breed"}, "--label-column"),
        (TREE, {"image_column": "photo"}, "--image-column"),
        (TREE, {"levels": (0, 4095)}, "more than 8 bits"),
        (TREE, {"labels": False, "labels_from": "folders"}, "--no-labels"),
    ],
)
def test_what_cannot_be_done_is_named(files, options, cause, tmp_path):
    with pytest.raises(TcmError, match=cause):
        packed(tmp_path, files, **options)
    assert not (tmp_path / "out").exists()


def test_a_named_idx_file_finds_its_labels(tmp_path):
    images = struct.pack(">4I", 0x803, 4, 16, 16) + IMAGES[:4, ..., 0].tobytes()
    labels = gzip.compress(struct.pack(">2I", 0x801, 4) + bytes([0, 1, 1, 1]))
    files = {"kanji-images-idx3-ubyte": images, "kanji-labels-idx1-ubyte.gz": labels}
    assert packed(tmp_path, files, "kanji-images-idx3-ubyte")[0].class_counts == (1, 3)


def test_a_damaged_stray_file_is_no_class_and_no_obstacle(tmp_path):
    assert taken(tmp_path, TREE | {"cover.png": b"x", "bird/0.png": b"x"}) == PETS


def test_a_dry_run_prints_what_a_run_does_and_writes_nothing(tcm, tmp_path):
    files = under("train", TREE | masks("{c}/{i}_mask.png")) | under("test", OTHERS) | {"notes.h5": b"\x89HDF"}
    source = write_files(tmp_path / "in", files)
    status, printed = tcm.run("prepare", source, tmp_path / "out", "--dry-run")
    assert status == 0 and not (tmp_path / "out").exists()
    assert printed.out.splitlines() == [
        "4 RGB images",
        "2 classes, from folders: cat 2, dog 2",
        "left out 4: masks or annotations of other images (--keep-masks), such as train/cat/0_mask.png",
        "left out 4: the test split, such as test/cat/0.png",
        "not read: notes.h5, which is an HDF5 file; export its images as PNG files or one .npy array",
    ]
    assert tcm("prepare", source, "--dry-run") == printed.out
    assert printed.out.partition("\n")[2] in tcm("prepare", source, tmp_path / "out")
    assert "8 RGB images" in tcm("prepare", source, "--dry-run", "--keep-masks")


def test_the_revision_follows_the_images_and_not_a_run_among_them(tmp_path):
    source = str(write_files(tmp_path, TREE))
    before = prepare.source_revision(source, f"{source}/run")
    write_files(tmp_path, {"run/config.yaml": b"x", ".DS_Store": b"x", "other/stage1/metrics.jsonl": b""})
    assert prepare.source_revision(source, f"{source}/run") == before
    (tmp_path / "cat/0.png").unlink()
    assert prepare.source_revision(source, f"{source}/run") != before
    assert prepare.source_revision("cifar10") == prepare.source_revision("cifar10") != prepare.source_revision("mnist")
