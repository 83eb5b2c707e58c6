"""Access control: a bearer token or, without one, only same-origin requests to a loopback name."""

import ipaddress
import secrets
from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from rf_prompt_peft.serving.settings import TOKEN_VARIABLE

_BEARER_SCHEME = HTTPBearer(auto_error=False, description=f"The service's {TOKEN_VARIABLE}.")


def create_token_check(token: str) -> Callable:
    """Return a dependency that raises a 401 unless the request has `token`."""

    async def check_token(
        credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER_SCHEME)],
    ) -> None:
        if not credentials or not secrets.compare_digest(credentials.credentials.encode(), token.encode()):
            message = "The token is missing or wrong. Send it in the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return check_token


async def check_local_origin(request: Request) -> None:
    """Raise a 403 for a request that another site made a browser send.

    After DNS rebinding, `Host` is that site's name. In a cross-site post, `Origin` is.
    """
    host = request.headers.get("host", "")
    if not _is_loopback_host(host):
        message = f"Without a token, the Host header must be localhost or a loopback address. Set {TOKEN_VARIABLE}."
        raise HTTPException(403, message)
    if request.headers.get("origin") not in (None, f"http://{host}"):
        raise HTTPException(403, "Requests from other origins are not accepted. Use the service's own page.")


def _is_loopback_host(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
