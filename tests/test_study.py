"""`tcm study`, at a size where only its design can be checked."""

import json
import statistics

import pytest
import yaml
from support import run_process

from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.models import model_folder
from tcm_ray.training import loop

COMPARISON, RATES = "Stage 2 against more of stage 1", "Learning rates"
BRIEF = ["--repeats", 1, "--other-widths", "--parts"]


@pytest.fixture
def flags(shards, resnet_weights, tmp_path):
    stages = {"pretrain": {"max_steps": 4}, "stage1": {"max_steps": 4}, "stage2": {"max_steps": 3, "batch": 12}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump({"width": 16, "blocks": 1, "eval_samples": 6} | stages))
    places = ["--config", tmp_path / "study.yaml", "--data", shards, "--run", tmp_path]
    return ["study", *places, "--second-feature-weights", resnet_weights]


def tables_of(run):
    return json.loads((run / "study" / "tables.json").read_text())


def test_a_whole_study_and_its_resumption(tcm, flags, shards, resnet_weights, tmp_path, monkeypatch, browser):
    train = loop.train

    def fail_without_a_boundary(configs, *arguments):
        if configs[0].w_b == 0:
            raise DivergedError("stage2: samples collapsed by step 2; raise --w-b")
        train(configs, *arguments)

    monkeypatch.setattr(loop, "train", fail_without_a_boundary)
    flags += ["--no-ray", "--repeats", 2, "--other-widths"]
    tcm(*flags)
    tables = tables_of(tmp_path)
    rows = {(row["model"], row["calls"]): row for row in tables[COMPARISON]}
    for model, stage in (("more stage 1", "stage1"), ("stage 2", "stage2")):
        tried = {row["rate"]: row["score"] for row in tables[RATES] if row["model"] == model}
        rate = rows[model, 2]["rate"]
        assert len(tried) >= 3 and rate == min(tried, key=tried.get)
        name = "" if rate == 3e-4 else f"-learning_rate_{rate}"
        folders = [tmp_path / "study" / f"width16-seed{seed}-branch{name}" / stage for seed in (0, 1)]
        for seed, folder in enumerate(folders):  # the same compute, from the seed's own stage 1
            *_, start, last = model_folder.read_info(str(folder / "generator")).lineage
            assert (start["settings"]["seed"], last["settings"]["batch"]) == (seed, 12)
            assert records.read_rows(str(folder))[-1]["total_step"] == 4 + 3
        scoring = ["--data", shards, "--features", "resnet", "--feature-weights", resnet_weights, "--samples", 6]
        scores = [tcm.json("evaluate", f / "generator", *scoring, "--steps", 2)["fd_resnet"] for f in folders]
        assert float(rows[model, 2]["fd_resnet"].split()[0]) == pytest.approx(statistics.fmean(scores), rel=1e-3)
    assert ("diffusion", 35) in rows and len(tables["Plain bfloat16's error"]) == 5
    ablations = {row["run"]: row["at the last step"] for row in tables["Ablations"]}
    assert ablations["w_b 0"] == "samples collapsed by step 2"
    assert len(set(ablations.values())) == len(ablations) == 11
    with browser() as page:
        page.goto(f"file://{tmp_path}/study/report.html")
        assert page.locator("table").count() == len(tables) == 7
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    monkeypatch.setattr(loop, "train", None)
    tcm(*flags)
    assert tables_of(tmp_path) == tables
    assert "cannot be resumed, since rho" in tcm.refuses(*flags, "--rho", 0.4)


@pytest.mark.slow
def test_ray_workers_and_runs_side_by_side_find_the_same(flags, tmp_path):
    found = []
    for way in (["--no-ray", "--at-once", 2], ["--workers", 2]):
        run_process(tmp_path / "log", *flags, *way, "--restart", *BRIEF)
        found.append([float(row["fd_random"]) for row in tables_of(tmp_path)[COMPARISON]])
    assert found[0] == pytest.approx(found[1], rel=0.01)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--at-once", 2], "needs --no-ray"),
        (["--init", "model"], "cannot take --init"),
        (["--second-features", "random"], "must differ"),
        (["--no-ray", "--backbone", "ddpmpp", "--other-widths", 18], "norm groups"),
    ],
)
def test_refusals(more, cause, tcm, flags, tmp_path):
    assert cause in tcm.refuses(*flags, *more)
    assert not (tmp_path / "study").exists()
