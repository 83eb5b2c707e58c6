"""Parsing of a multipart upload into a recording, in memory and within the limits."""

import asyncio
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.serving.settings import ServiceSettings

_MAX_NAME_LENGTH = 255
_MAX_FIELDS = 16
# The allowance for the multipart boundaries and headers, beyond the file's size.
_MAX_OVERHEAD_BYTES = 16_384
_REMEDY = "Send the recording's bytes as the multipart file field 'file', as curl -F file=@recording.wav does."


def check_headers(request: Request, settings: ServiceSettings) -> None:
    """Raise a 413 or a 415 if the headers alone show that `read_upload` would fail."""
    _check_size(int(request.headers.get("content-length", 0)) - _MAX_OVERHEAD_BYTES, settings)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, f"The request is not multipart/form-data. {_REMEDY}")


async def read_upload(request: Request, settings: ServiceSettings) -> Recording:
    """Return the file in the field `file`. Its name is only a label, and is never opened."""
    parser = MultiPartParser(request.headers, _stream_body(request, settings), max_files=1, max_fields=_MAX_FIELDS)
    # By default, a file above 1 MB is moved to a temporary file.
    parser.spool_max_size = settings.max_bytes + _MAX_OVERHEAD_BYTES
    try:
        async with asyncio.timeout(settings.upload_timeout_seconds):
            form = await parser.parse()
    except TimeoutError:
        raise HTTPException(408, f"The upload took more than {settings.upload_timeout_seconds:g} s.") from None
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message} {_REMEDY}") from None
    except ClientDisconnect:
        raise HTTPException(400, "The connection was closed during the upload.") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise HTTPException(422, f"The request has no file named 'file'. {_REMEDY}")
        _check_size(file.size or 0, settings)
        name = (file.filename or "<upload>")[:_MAX_NAME_LENGTH]
        return Recording(name, await file.read(), max_seconds=settings.max_seconds, max_channels=settings.max_channels)
    finally:
        await form.close()


async def _stream_body(request: Request, settings: ServiceSettings) -> AsyncGenerator[bytes, None]:
    """Count the bytes as they arrive, because a chunked request has no Content-Length."""
    byte_count = 0
    async for chunk in request.stream():
        byte_count += len(chunk)
        _check_size(byte_count - _MAX_OVERHEAD_BYTES, settings)
        yield chunk


def _check_size(byte_count: int, settings: ServiceSettings) -> None:
    if byte_count > settings.max_bytes:
        limit = f"{settings.max_megabytes:g} MB"
        raise HTTPException(413, f"The upload is larger than the limit of {limit}. Split it, or convert it to FLAC.")
