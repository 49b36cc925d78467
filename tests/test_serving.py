"""The service, on Ray Serve and over HTTP; and its batcher alone."""

import asyncio
import base64
import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
import yaml
from PIL import Image
from servers import RayHead, free_port, processes_below
from support import ROOT, Process, make_model, wait_for

from tcm_ray import Generator
from tcm_ray.models import model_folder
from tcm_ray.serving import batcher
from tcm_ray.serving.gate import Gate

NAMES = ("cat", "<img src=x onerror=boom()>", "dog")
TOKEN = "a-token-long-enough"


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content))).astype(int)


def close_to(found, expected):
    return np.shape(found) == expected.shape and np.abs(np.asarray(found) - expected).max() <= 1


class Service:
    def __init__(self, folder, process, port, metrics_port):
        self.model, self.process, self.metrics_port = folder / "model", process, metrics_port
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, method="GET", **options):
        headers = {"Authorization": f"Bearer {TOKEN}"} | options.pop("headers", {})
        return requests.request(method, self.url + path, headers=headers, timeout=60, **options)

    def generate(self, **body):
        response = self.call("/generate", "POST", json=body)
        response.raise_for_status()
        return [pixels(base64.b64decode(image)) for image in response.json()["images"]]

    def replicas(self):
        return processes_below(self.process.process.pid, "ray::ServeReplica")

    @contextlib.contextmanager
    def under_load(self):
        """Yields a growing list of (seed, image), where a failed request has no image."""
        results, done = [], threading.Event()

        def ask(first):
            for seed in range(first, first + 5000):
                try:
                    results.append((seed, self.generate(seeds=[seed])[0]))
                except requests.RequestException:
                    results.append((seed, None))
                if done.wait(0.05):
                    return

        with ThreadPoolExecutor(4) as clients:
            clients.map(ask, range(0, 20_000, 5000))
            try:
                wait_for(lambda: len(results) > 20)
                yield results
            finally:
                done.set()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """`tcm serve` with its own embedded cluster."""
    folder, port, metrics_port = tmp_path_factory.mktemp("service"), free_port(), free_port()
    flags = ["--port", port, "--min-replicas", 2, "--watch-seconds", 0.3, "--metrics-port", metrics_port]
    model = make_model(folder / "model", "ddpmpp", names=NAMES)
    with Process(
        folder / "log", "serve", model, *flags, env=os.environ | {"TCM_TOKEN": TOKEN, "RAY_AUTH_TOKEN": TOKEN[::-1]}
    ) as process:
        process.until(lambda: "serving " in process.output)
        yield Service(folder, process, port, metrics_port)
        process.process.send_signal(signal.SIGTERM)
        process.finish()


def test_http_gives_pythons_pictures_whatever_shares_the_batch(service):
    generator = Generator.load(service.model)
    asked = [
        {"seeds": [n, 2**63 - 1], "steps": 1 + n % 3, "labels": [None, [2], ["cat", 1]][n // 3 % 3]} for n in range(18)
    ]
    asked += [{"seeds": list(range(256))}]
    with ThreadPoolExecutor(19) as clients:
        answers = list(clients.map(lambda body: service.generate(**body), asked))
    for body, images in zip(asked, answers, strict=True):
        assert close_to(images, generator.sample(**body))
    assert close_to(pixels(service.call("/image?seed=7&steps=2&label=dog").content), generator.sample([7], 2, 2)[0])
    assert service.call("/model").json()["class_names"] == list(NAMES)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "seeds"),
        ({"seeds": []}, "seeds"),
        ({"seeds": [-1]}, "seeds"),
        ({"seeds": [True]}, "seeds"),
        ({"seeds": [0] * 257}, "seeds"),
        ({"seeds": [0], "steps": 65}, "steps"),
        ({"seeds": [0], "step": 2}, "step"),
        ({"seeds": [0], "labels": [3]}, "labels"),
        ({"seeds": [0], "labels": ["\ud800"]}, "labels"),
        ({"seeds": [0, 1, 2], "labels": [0, 1]}, "labels"),
    ],
)
def test_a_bad_request_is_told_its_field(body, field, service):
    response = service.call("/generate", "POST", json=body)
    assert response.status_code == 422 and response.json()["detail"].startswith(field)


def test_bad_and_large_bodies(service):
    def status(data):
        return service.call("/generate", "POST", data=data, headers={"Content-Type": "application/json"}).status_code

    assert {status(b'{"seeds": [NaN]}'), status(b"\xff{"), status(b"[" * 60_000), status(b"")} <= {400, 422}
    assert status(b" " * 70_000) == status(iter([b" " * 40_000] * 2)) == 413


def test_the_token_is_required(service):
    for header in ("", "Bearer wrong", TOKEN):
        assert service.call("/image?seed=1", headers={"Authorization": header}).status_code == 401
    assert requests.get(f"{service.url}/health").json() == {"status": "ok"}


def test_other_addresses_need_a_token(tcm, models):
    assert "TCM_TOKEN" in tcm.refuses("serve", models["mlp"], "--host", "0.0.0.0")
    gate = Gate(None, None)
    assert [gate._admits({"server": (host, 80)}, {}) for host in ("127.0.0.1", "::1", "10.0.0.5")] == [
        True,
        True,
        False,
    ]


def test_the_page(service, browser):
    with browser() as page:
        page.goto(service.url)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button").click()
        page.get_by_text("2 steps").wait_for()
        assert page.locator("option").all_inner_texts() == ["any", *NAMES] and not page.locator("img").count()
        page.get_by_label("Class").select_option(label="dog")
        page.get_by_label("First seed").fill("40")
        page.get_by_label("Steps, right side").fill("3")
        page.get_by_role("button").click()
        page.get_by_text("3 steps").wait_for()
        with page.expect_download() as download:
            page.get_by_text("Download").last.click()
        sheet = pixels(Path(download.value.path()).read_bytes())
    assert close_to(sheet[:128:16, :128:16, :3], Generator.load(service.model).sample([40], 3, "dog")[0])


def test_schemathesis_finds_no_server_error(service, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", "--seed", "0"]
    command += ["-H", f"Authorization: Bearer {TOKEN}", "--max-examples", "20", "--checks", "not_a_server_error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


def test_metrics_reach_prometheus(service):
    service.generate(seeds=[1])
    url, headers = f"http://127.0.0.1:{service.metrics_port}", {"Authorization": f"Bearer {TOKEN[::-1]}"}
    wait_for(lambda: "ray_tcm_images_total" in requests.get(url, headers=headers).text)


def test_a_killed_replica_gives_no_wrong_image(service):
    generator = Generator.load(service.model)
    with service.under_load() as results:
        victim, _ = service.replicas()
        victim.kill()
        wait_for(lambda: len(service.replicas()) == 2 and victim not in service.replicas(), 120)
        enough = len(results) + 40
        wait_for(lambda: len(results) > enough)
    drawn = [(seed, image) for seed, image in results if image is not None]
    assert len(results) - len(drawn) <= 8 and all(image is not None for _, image in results[-20:])
    assert close_to([image for _, image in drawn], generator.sample([seed for seed, _ in drawn]))


def test_a_new_model_takes_over_and_a_broken_one_does_not(service):
    def serves(generator):
        return all(close_to(service.generate(seeds=[1]), generator.sample([1])) for _ in range(12))

    old = Generator.load(service.model)
    with service.under_load() as results:
        new = Generator.load(make_model(service.model, "edm2", names=NAMES))
        wait_for(lambda: serves(new))
        (service.model / "model.safetensors").write_bytes(b"broken")
        wait_for(lambda: "damaged" in (service.call("/model").json()["reload_error"] or ""))
        assert serves(new)
    make_model(service.model, "edm2", names=NAMES)
    seeds = [seed for seed, _ in results]
    for (_, image), *either in zip(results, old.sample(seeds), new.sample(seeds), strict=True):
        assert any(close_to(image, expected) for expected in either)


class Held:
    """A generator that draws only when let, and notes its batches."""

    batch_size = 8

    def __init__(self, model):
        self.real, self.batches, self.let = Generator.load(model), [], threading.Semaphore(0)

    def draw(self, requests):
        self.batches.append([request.seed for request in requests])
        self.let.acquire()
        return self.real.draw(requests)


def test_batching_hanging_up_and_overload(models, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_WAITING_REQUESTS", 5)
    held, queue = Held(models["mlp"]), batcher.Batcher()

    async def scenario():
        def ask(seeds, steps=1):
            return asyncio.create_task(queue.draw(held, held.real.requests(seeds, steps)))

        lone = ask([0])
        await asyncio.to_thread(wait_for, lambda: held.batches)
        large, gone, *small = ask(range(100, 110)), ask([50]), ask([1], 2), ask([2], 3)
        with pytest.raises(batcher.OverloadedError):
            await ask([3])
        gone.cancel()
        await asyncio.wait([gone])
        held.let.release(3)
        return await asyncio.gather(lone, large, *small)

    images = asyncio.run(scenario())
    assert held.batches == [[0], [1, 2, *range(100, 106)], [*range(106, 110)]]
    assert close_to(np.array(images[1], int), held.real.sample(range(100, 110)))


def test_overload_is_a_503_with_retry_after(models, monkeypatch):
    from fastapi.testclient import TestClient

    from tcm_ray.serving.api import make_app
    from tcm_ray.serving.model import ServedModel

    monkeypatch.setattr(batcher, "MAX_WAITING_REQUESTS", 0)
    client = TestClient(make_app(ServedModel(models["mlp"]), batcher.Batcher(), None), "http://127.0.0.1")
    response = client.get("/image?seed=1")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


@pytest.mark.slow
def test_a_serve_config_deploys_and_moves_to_another_model(bucket, models, tmp_path):
    model_folder.copy(models["mlp"], f"{bucket}/model")
    config, port = yaml.safe_load((ROOT / "infra/serve.yaml").read_text()), free_port()
    config["http_options"]["port"], config["applications"][0]["args"]["model"] = port, f"{bucket}/model"

    def served():
        with contextlib.suppress(requests.RequestException, KeyError):
            return requests.get(f"http://127.0.0.1:{port}/model").json()["backbone"]["kind"]

    with RayHead(2, dashboard=True) as head:

        def deploy():
            (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
            command = ["serve", "deploy", tmp_path / "serve.yaml", "-a", f"http://127.0.0.1:{head.dashboard_port}"]
            subprocess.run(command, env=head.environment, check=True)

        deploy()
        wait_for(lambda: served() == "mlp", 120)
        replicas = head.processes("ray::ServeReplica")
        config["applications"][0]["deployments"] = [{"name": "generator", "user_config": {"model": models["edm2"]}}]
        deploy()
        wait_for(lambda: served() == "edm2")
        assert head.processes("ray::ServeReplica") == replicas
