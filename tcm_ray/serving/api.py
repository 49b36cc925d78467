"""The routes."""

import asyncio
import base64
import json
from collections.abc import Callable
from importlib import metadata, resources
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from tcm_ray.errors import TcmError
from tcm_ray.io import pictures
from tcm_ray.models.generator import MAX_SEED, Label
from tcm_ray.serving.batcher import Batcher, OverloadedError
from tcm_ray.serving.gate import MAX_BODY_BYTES, Gate
from tcm_ray.serving.model import ServedModel

MAX_IMAGES = 256
MAX_STEPS = 64
_INLINE_PIXELS = 16_384  # less encoding than this costs less than handing it to a thread
_LABEL = "A class number or name. Without one, the seed picks it."


class Wanted(BaseModel):
    """The images to draw."""

    model_config = ConfigDict(extra="forbid")

    seeds: list[Annotated[StrictInt, Field(ge=0, le=MAX_SEED)]] = Field(min_length=1, max_length=MAX_IMAGES)
    steps: StrictInt | None = Field(None, ge=1, le=MAX_STEPS, description="Network calls for each image; usually 1.")
    labels: list[StrictInt | StrictStr] | None = Field(
        None, description=f"One for all seeds, or one for each. {_LABEL}"
    )


class Drawn(BaseModel):
    """The images that were drawn."""

    images: list[str] = Field(description="A base64 PNG for each seed.")


class Refusal(BaseModel):
    """Why nothing was drawn."""

    detail: str = Field(description="The field at fault, and why.")


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        400: "The body is not JSON.",
        401: "The bearer token is missing or wrong.",
        413: "The body is too large.",
        422: "A field is wrong.",
        503: "Overloaded; see Retry-After.",
    }.items()
}


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _add_refusals(app: FastAPI, on_overload: Callable[[], None]) -> None:
    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        place = first["loc"][1:3] if first["type"] != "json_invalid" else ()
        return _json({"detail": f"{'.'.join(map(str, place))[:80] or 'body'}: {first['msg']}"}, 422)

    @app.exception_handler(TcmError)
    async def refused(request: Request, error: TcmError) -> Response:
        return _json({"detail": str(error)}, 422)

    @app.exception_handler(OverloadedError)
    async def overloaded(request: Request, error: OverloadedError) -> Response:
        on_overload()
        return _json({"detail": "the server is overloaded"}, 503, {"Retry-After": str(error.retry_seconds)})


def make_app(
    model: ServedModel, batcher: Batcher, token_digest: str | None, on_overload: Callable[[], None] = lambda: None
) -> FastAPI:
    """Builds the HTTP application around a model."""
    app = FastAPI(title="tcm-ray", version=metadata.version("tcm-ray"), redoc_url=None)
    app.add_middleware(Gate, token_digest=token_digest)
    _add_refusals(app, on_overload)
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")

    async def draw(seeds: list[int], steps: int | None, labels: list[Label] | Label | None) -> list[bytes]:
        generator = model.generator
        images = await batcher.draw(generator, generator.requests(seeds, steps, labels))
        if len(images) * images[0].size <= _INLINE_PIXELS:
            return list(map(pictures.png, images))
        return await asyncio.to_thread(lambda: list(map(pictures.png, images)))

    @app.post("/generate", response_model=Drawn, responses=_REFUSALS)
    async def generate(wanted: Wanted) -> Response:
        """A seed gives the same image whatever else is asked for."""
        files = await draw(wanted.seeds, wanted.steps, wanted.labels)
        return _json({"images": [base64.b64encode(file).decode() for file in files]})

    @app.get("/image", response_class=Response, responses={200: {"content": {"image/png": {}}}, **_REFUSALS})
    async def image(
        seed: Annotated[int, Query(ge=0, le=MAX_SEED)],
        steps: Annotated[int | None, Query(ge=1, le=MAX_STEPS)] = None,
        label: Annotated[str | None, Query(description=_LABEL)] = None,
    ) -> Response:
        """One PNG."""
        return Response((await draw([seed], steps, label))[0], media_type="image/png")

    @app.get("/model", responses={401: _REFUSALS[401]})
    async def describe() -> dict[str, Any]:
        """The model's config, the limits of a request, and why a newer model was not taken, if one was not."""
        limits = {"images": MAX_IMAGES, "steps": MAX_STEPS, "body_bytes": MAX_BODY_BYTES}
        return model.generator.info.model_dump(mode="json") | {"limits": limits, "reload_error": model.reload_error}

    @app.get("/health")
    async def health() -> dict[str, str]:
        """A replica answers only once its model is loaded and warm."""
        return {"status": "ok"}

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    async def index() -> str:
        return page

    return app
