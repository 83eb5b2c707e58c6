"""The service's limits and its token."""

import math
from dataclasses import dataclass, field

from rf_prompt_peft.errors import InvalidArgumentError

TOKEN_VARIABLE = "RF_PROMPT_TOKEN"
MIN_TOKEN_LENGTH = 16
TOKEN_REMEDY = f"Set {TOKEN_VARIABLE} to a random string, such as the output of `openssl rand -hex 32`."


@dataclass(frozen=True)
class ServiceSettings:
    max_megabytes: float
    max_seconds: float
    # The number of requests that may be uploading, waiting or being scored at once.
    max_requests: int
    # Each distinct channel is scored separately, so the work of a request is proportional to their number.
    max_channels: int = 8
    upload_timeout_seconds: float = 120
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_megabytes", "max_seconds", "max_requests"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InvalidArgumentError(f"`{name}` is {value}; it must be positive and finite.")
        if self.token is not None and (
            len(self.token) < MIN_TOKEN_LENGTH or not all("!" <= c <= "~" for c in self.token)
        ):
            raise InvalidArgumentError(
                f"The token must have at least {MIN_TOKEN_LENGTH} ASCII characters and no spaces. {TOKEN_REMEDY}"
            )

    @property
    def max_bytes(self) -> int:
        return round(self.max_megabytes * 1_000_000)
