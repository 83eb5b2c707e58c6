"""ASGI middleware for what FastAPI's responses cannot do."""

import asyncio
import contextlib
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_TIMEOUT_SECONDS = 5


@dataclass
class DrainBodyMiddleware:
    """Discards the rest of a request's body after an early response was sent, before the connection may close.

    Closing a socket with unread data resets it, so a client that is still uploading would not get its 413 or 429.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if has_unread_body and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receive_message, send_message)
