"""`prepare` loses no data set, mixes with no other writer, and needs no node's disk on a cluster."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import THREAD_POOL, make_shards, noise_images, run_process

from tcm_ray import TcmError
from tcm_ray.data import decoding, manifest, scratch, spool
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.prepare import prepare
from tcm_ray.data.shards import Shards
from tcm_ray.io import storage


def loaded(folder):
    shards = Shards(str(folder))
    shards.verify_sizes()
    return len(shards.rows(0, shards.manifest.count).images)


def test_the_old_data_set_loads_until_the_new_one_does(tmp_path, monkeypatch):
    folder = make_shards(tmp_path, 300)
    seen = []

    def watched(action):
        def run(location, *arguments, **options):
            action(location, *arguments, **options)
            seen.append(loaded(folder))  # as a kill would leave it

        return run

    monkeypatch.setattr(storage, "write", watched(storage.write))
    monkeypatch.setattr(storage, "remove", watched(storage.remove))
    for count in (400, 500):
        make_shards(tmp_path, count, overwrite=True)
        tars = {name for name in storage.list_files(folder) if name.endswith(".tar")}
        assert tars == {shard.name for shard in manifest.read(folder).shards}
    assert seen == sorted(seen) and seen.count(300) > 3 and seen[-1] == 500


def test_a_second_prepare_is_refused_while_the_first_works(tmp_path, monkeypatch):
    refusals = []
    decode = decoding.decode

    def meanwhile(*arguments):
        with pytest.raises(TcmError, match="another job") as refusal:
            prepare([str(tmp_path / "source.npz")], str(tmp_path / "shards"), Recipe(4), THREAD_POOL, overwrite=True)
        refusals.append(refusal)
        return decode(*arguments)

    monkeypatch.setattr(decoding, "decode", meanwhile)
    folder = make_shards(tmp_path, 100)
    assert refusals and loaded(folder) == 100 and manifest.read(folder).size == 8
    assert "lease.json" not in storage.list_files(folder)


_SMALL_DISK = """
mount -t tmpfs -o size=1m none "$1/small" && cp -r "$1/shards" "$1/small/shards" || exit 99
TCM_CACHE="$1/$2" "$0" -m tcm_ray prepare "$1/more.npz" "$1/small/shards" --overwrite --no-ray
echo $? && cp -r "$1/small/shards" "$1/after"
"""


@pytest.mark.parametrize(("cache", "cause"), [("small/cache", "TCM_CACHE"), ("cache", "No space left")])
def test_a_full_disk_ends_in_one_line_and_keeps_the_old_data_set(cache, cause, tmp_path):
    before = storage.list_files(make_shards(tmp_path, 20))
    np.savez(tmp_path / "more.npz", noise_images(500, 32))
    (tmp_path / "small").mkdir()
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespaces here")
    command = ["unshare", "-rm", "sh", "-c", _SMALL_DISK, sys.executable, tmp_path, cache]
    done = subprocess.run(command, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert (
        done.stdout.strip() == "1" and last.startswith("error: ") and cause in last and "Traceback" not in done.stderr
    )
    assert storage.list_files(str(tmp_path / "after")) == before and loaded(tmp_path / "after") == 20


def test_on_a_cluster_the_images_are_sorted_in_the_bucket(bucket, tmp_path, monkeypatch):
    expected = manifest.read(make_shards(tmp_path, 3000))
    monkeypatch.setattr(spool, "SORT_BYTES", 1100 * 8 * 8 * 3)
    monkeypatch.setattr(scratch.Scratch, "append", lambda *_: pytest.fail("pixels went to this node's disk"))
    cluster = dataclasses.replace(THREAD_POOL, shares_disk=False)
    made = prepare([str(tmp_path / "source.npz")], bucket, Recipe(8), cluster, shard_samples=128)
    assert made == expected and loaded(bucket) == 3000
    assert not [name for name in storage.list_files(bucket) if name.startswith(".")]


@pytest.mark.slow
def test_a_real_cluster_packs_onto_s3(bucket, on_cluster, tmp_path):
    expected = manifest.read(make_shards(tmp_path, 3000))
    run_process(tmp_path / "log", "prepare", tmp_path / "source.npz", bucket, "--size", 8, "--shard-samples", 128)
    assert manifest.read(bucket) == expected
