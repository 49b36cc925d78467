import contextlib
import itertools
import shutil
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import HAS_SEAWEED
from support import make_shards

from tcm_ray import TcmError
from tcm_ray.data.loader import batches
from tcm_ray.data.order import SampleOrder
from tcm_ray.data.shards import Shards
from tcm_ray.io import storage


def global_batch(order, step, batch, workers):
    shares = [order.share(step, batch, rank, workers) for rank in range(workers)]
    rows, samples = map(np.concatenate, zip(*shares, strict=True))
    assert sorted(rows) == list(range(batch))
    return samples[rows.argsort()]


@given(st.integers(1, 700), st.integers(1, 128), st.integers(1, 300), st.integers(1, 70), st.integers(0, 9))
def test_each_sample_once_an_epoch_for_any_number_of_workers(count, block, batch, workers, seed):
    order = SampleOrder(count, block, seed)
    steps = range(-(-2 * count // batch))
    stream = np.concatenate([order.share(step, batch, 0, 1)[1] for step in steps])
    assert sorted(stream[:count]) == sorted(stream[count : 2 * count]) == list(range(count))
    step = steps[len(steps) // 2]
    assert np.array_equal(
        global_batch(SampleOrder(count, block, seed), step, batch, workers), stream[step * batch :][:batch]
    )
    assert count < 200 or not np.array_equal(stream[:count], stream[count : 2 * count])


@pytest.mark.parametrize(("count", "batch", "workers"), [(50_000, 512, 64), (1_281_167, 1024, 64), (50_000, 16, 4)])
def test_workers_get_equal_shares(count, batch, workers):
    order = SampleOrder(count, 128, 0)
    assert {len(order.share(3, batch, rank, workers)[0]) for rank in range(workers)} == {batch // workers}


def taken(shards, count, batch=50, **options):
    with contextlib.closing(batches(shards, batch, 0, **options)) as stream:
        return list(itertools.islice(stream, count))


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for a, b in zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("many"), 30_000, size=4, shard_samples=2000)


def test_batches_hold_the_ordered_samples_for_any_number_of_shards(shards, tmp_path):
    everything, order = Shards(shards).rows(0, 300), SampleOrder(300, 128, 0)
    for step, batch in enumerate(taken(Shards(shards), 8, rank=1, workers=3, first_step=200_000), 200_000):
        rows, samples = order.share(step, 50, 1, 3)
        assert_same([batch], [(rows, everything.images[samples], everything.labels[samples])])
    one_shard = Shards(make_shards(tmp_path, 300, shard_samples=10**6))
    assert len(one_shard.manifest.shards) == 1 < len(Shards(shards).manifest.shards)
    assert_same(taken(one_shard, 8), taken(Shards(shards), 8))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCM_CACHE", str(tmp_path / "cache"))
    return lambda: sum(file.stat().st_blocks * 512 for file in (tmp_path / "cache").rglob("*.blocks"))


def test_a_worker_reads_its_share_once_and_a_resume_reads_no_more(many, own_cache):
    first, second, late = (Shards(many, cache_gb) for cache_gb in (1, 1, 0))
    total = sum(shard.bytes for shard in first.manifest.shards)
    expected = taken(first, 60, 1000, rank=1, workers=4)
    assert 0.24 < first.bytes_read / total < 0.3
    assert_same(taken(second, 60, 1000, rank=1, workers=4), expected)
    assert second.bytes_read == 0
    taken(late, 1, 1000, first_step=200_000)
    assert late.bytes_read < 0.7 * total


def test_the_cache_is_bounded_and_survives_damage(many, shards, own_cache, tmp_path):
    taken(Shards(shards, 1), 6)
    expected, limit = taken(Shards(many), 30, 1000), 400_000
    assert_same(taken(Shards(many, limit / 2**30), 30, 1000), expected)
    assert 0.8 * limit < own_cache() <= limit
    (file,) = (tmp_path / "cache").rglob("*.blocks")
    file.write_bytes(file.read_bytes().replace(b"\x07", b"\x08"))
    assert_same(taken(Shards(many, 1), 30, 1000), expected)


@pytest.mark.parametrize(("damage", "cause"), [("cut", "shorter"), ("flip", "has changed"), ("remove", "no such file")])
def test_a_bad_shard_stops_the_run_by_name(damage, cause, shards, tmp_path, own_cache, tcm):
    copy = str(shutil.copytree(shards, tmp_path / "copy"))
    taken(Shards(copy, 1), 6)
    shard = Path(copy, "shard-000001.tar")
    content = shard.read_bytes()
    shard.write_bytes(content[:3072] if damage == "cut" else content[:600] + b"?" + content[601:])
    if damage == "remove":
        shard.unlink()
    with pytest.raises(TcmError, match=f"shard-000001.tar: .*{cause}"):
        taken(Shards(copy, 1), 6)
    assert "shard-000001.tar" in tcm.refuses("pretrain", "--data", copy, "--run", tmp_path / "run", "--no-ray")


def test_a_broken_connection_resumes_at_its_offset(bucket, s3_server, monkeypatch):
    content, relayed = np.random.default_rng(0).bytes(3_000_000), []
    storage.write(f"{bucket}/file", content)

    def relay_a_megabyte(listener):
        with contextlib.suppress(OSError):
            while True:
                with (
                    listener.accept()[0] as client,
                    socket.create_connection(("127.0.0.1", s3_server.ports[0])) as server,
                ):
                    server.sendall(client.recv(65536))
                    server.settimeout(0.5)
                    relayed.append(0)
                    with contextlib.suppress(OSError):
                        while relayed[-1] < 1_100_000 and (piece := server.recv(65536)):
                            client.sendall(piece)
                            relayed[-1] += len(piece)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay_a_megabyte, args=[listener], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert storage.read(f"{bucket}/file") == content
    assert len(relayed) >= 3 and sum(relayed) < 1.2 * len(content)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_SEAWEED, reason="moto forgets its objects when it stops")
def test_thirty_seconds_without_s3_change_no_batch(bucket, s3_server, tmp_path):
    folder = make_shards(tmp_path, 60_000, size=4, destination=f"{bucket}/data", shard_samples=5000)
    expected, stream = taken(Shards(folder), 60, 1000), batches(Shards(folder), 1000, 0)
    found = list(itertools.islice(stream, 10))
    s3_server.stop()
    returning, stopped = threading.Timer(30, s3_server.start), time.monotonic()
    returning.start()
    found += itertools.islice(stream, 50)
    assert time.monotonic() - stopped > 30
    returning.join()
    assert_same(found, expected)
