"""The FastAPI application: its routes, its page and its OpenAPI document."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from rf_prompt_peft import __version__
from rf_prompt_peft.detection import Detector
from rf_prompt_peft.serving import schemas
from rf_prompt_peft.serving.access import check_local_origin, create_token_check
from rf_prompt_peft.serving.middleware import DrainBodyMiddleware
from rf_prompt_peft.serving.request_queue import RequestQueue
from rf_prompt_peft.serving.settings import ServiceSettings
from rf_prompt_peft.serving.uploads import check_headers, read_upload

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_DESCRIPTIONS = {
    400: "The multipart body is malformed.",
    401: "The service has a token, and the request lacks it.",
    403: "The service has no token, and the request has a foreign Host or Origin.",
    408: "The upload timed out.",
    413: "The upload exceeds the limit of size or duration.",
    415: "The body is not multipart/form-data.",
    422: "There is no file, or it got no verdict: it is unreadable, too short, silent or without speech.",
    429: "Too many requests are in progress. Retry after the seconds in Retry-After.",
}


def create_app(detector: Detector, settings: ServiceSettings) -> FastAPI:
    queue = RequestQueue(detector, settings.max_requests)

    @contextlib.asynccontextmanager
    async def close_queue_on_exit(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(queue.close)

    app = FastAPIOffline(
        title="rf-prompt",
        version=__version__,
        description="Screens recordings for synthetic speech. A verdict is evidence, not proof. No audio is stored.",
        redoc_url=None,
        lifespan=close_queue_on_exit,
        dependencies=[] if settings.token else [Depends(check_local_origin)],
    )
    app.add_middleware(DrainBodyMiddleware)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    @app.get("/health")
    async def get_health() -> schemas.Health:
        """Report that the detector is loaded, and the limits. It needs no token."""
        return schemas.Health(
            status="ok",
            requires_token=bool(settings.token),
            request_count=queue.request_count,
            max_requests=settings.max_requests,
            max_megabytes=settings.max_megabytes,
            max_seconds=settings.max_seconds,
        )

    # The body is not a parameter, because FastAPI would read it before any check, and into a temporary file.
    @app.post(
        "/v1/score",
        dependencies=[Depends(create_token_check(settings.token))] if settings.token else [],
        response_model=schemas.Result,
        responses={code: {"description": text, "model": schemas.Error} for code, text in _ERROR_DESCRIPTIONS.items()},
        openapi_extra={"requestBody": schemas.UPLOAD_BODY},
    )
    async def score_recording(request: Request) -> Any:
        """Classify one recording as real or fake."""
        check_headers(request, settings)
        with queue.reserve_slot():
            recording = await read_upload(request, settings)
            # After the body, the only message is the client's disconnection.
            result = await queue.score_recording(recording, disconnection=asyncio.ensure_future(request.receive()))
        if result is None:
            return Response(status_code=400)
        if result.score is None:
            status_code = 413 if result.verdict == "too long" else 422
            return JSONResponse(result.to_dict() | {"detail": result.reason}, status_code)
        return result.to_dict()

    return app
