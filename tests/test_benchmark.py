"""That benchmarks run and report in the promised shape. Speed itself is never asserted."""

import pytest
from support import image_file, noise_images, tar_bytes


def test_json_is_a_list_of_ratios(tcm, tmp_path):
    files = {f"{index % 2}/{index}.png": image_file(image) for index, image in enumerate(noise_images(40))}
    (tmp_path / "images.tar").write_bytes(tar_bytes(files))
    rows = tcm.json("benchmark", "loader", "prepare/small-images", "--data", tmp_path / "images.tar")
    assert [row["name"] for row in rows] == ["loader/first-epoch", "loader/later-epochs", "prepare/small-images"]
    assert all(row["ratio"] == pytest.approx(row["ours"] / row["baseline"]) for row in rows)


def test_faithfulness_of_a_given_model(tcm, models, shards):
    (row,) = tcm.json("benchmark", "faithfulness/teacher", "--model", models["mlp"], "--data", shards)
    assert len(row["table"]) == 10 and row["ours"] > 0.95 > min(row["table"]["gap 0.001"]["bfloat16"])


def test_an_unknown_name(tcm):
    assert "did you mean step/cifar10-stage2" in tcm.refuses("benchmark", "step/cifar-stage2")
