"""Hub ids, repository creation, retries, and translation of the Hub client's errors."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from rf_prompt_peft.errors import HubError, RFPromptError
from rf_prompt_peft.utils.text import escape_control_characters, get_first_line

logger = logging.getLogger(__name__)

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Error = TypeVar("_Error", bound=BaseException)

_RETRY_STATUS_CODES = (429, 503)
_MAX_RETRIES = 4
_MAX_RETRY_DELAY_SECONDS = 300
_MAX_REASON_LENGTH = 500
_NETWORK_ERRORS = (HTTPError, LocalEntryNotFoundError, ConnectionError)

# The first matching entry is used.
_DOWNLOAD_ERROR_MESSAGES: dict[type[Exception], str] = {
    HFValidationError: "is not a directory, nor a Hub id. Check the path.",
    RevisionNotFoundError: "has no revision '{revision}'. See the tags on its Hub page.",
    GatedRepoError: "is gated. Request access on its Hub page, and log in with `hf auth login`.",
    RepositoryNotFoundError: "is not a directory, nor a Hub repository that you can access. Check the name, or log "
    "in with `hf auth login`.",
}
_REMEDIES_BY_STATUS_CODE = {
    401: "Log in with `hf auth login`.",
    403: "Check the token's permissions and the account's quota.",
    404: "Check the name and the revision.",
    412: "Another commit was pushed concurrently. Try again.",
    429: "Wait for the rate limit to reset, and try again.",
}


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `HUB_ID@REVISION`. Any other name, such as an existing path, is returned with the revision `None`."""
    repo_id, _, revision = name.partition("@")
    return (repo_id, revision) if revision and is_hub_id(repo_id) and not Path(name).exists() else (name, None)


def get_publishable_name(name: str | None) -> str | None:
    """Return `name` if it is a Hub id, and `None` for a local path, which must not be published."""
    return name if name and is_hub_id(name) and not Path(name).exists() else None


@contextlib.contextmanager
def translate_hub_errors(subject: str, revision: str | None = None) -> Iterator[None]:
    """Convert download errors, also those that transformers has wrapped, to a `HubError` about `subject`."""

    def is_not_retry_message(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in ("thrown while requesting", "Retrying in"))

    client_logger = logging.getLogger("huggingface_hub.utils._http")
    client_logger.addFilter(is_not_retry_message)
    try:
        yield
    except RFPromptError:
        raise
    except (HTTPError, OSError, ValueError) as error:
        for error_type, message in _DOWNLOAD_ERROR_MESSAGES.items():
            if _find_cause(error, error_type):
                raise HubError(f"{subject} cannot be loaded: it {message.format(revision=revision)}") from error
        if response_error := _find_cause(error, HfHubHTTPError):
            raise HubError(f"{subject} cannot be loaded {_describe_response(response_error)}") from error
        if _find_cause(error, *_NETWORK_ERRORS):
            raise HubError(
                f"{subject} cannot be loaded: it is not a directory, and the Hub cannot be reached. Check the path, "
                "or the network."
            ) from error
        raise
    finally:
        client_logger.removeFilter(is_not_retry_message)


def retry_transient_errors(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Repeat `function` after status 429 or 503, which the client retries for file transfers but not for commits.

    `function` must be idempotent, because a request may have been applied although its response was an error.
    """

    @functools.wraps(function)
    def call_with_retries(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        for attempt in range(_MAX_RETRIES):
            try:
                return function(*args, **kwargs)
            except HfHubHTTPError as error:
                status_code, delay = error.response.status_code, _get_retry_delay(error, attempt)
                if status_code not in _RETRY_STATUS_CODES or delay > _MAX_RETRY_DELAY_SECONDS:
                    raise
                logger.warning("The Hub returned status %d. Retrying in %d s.", status_code, delay)
                time.sleep(delay)
        return function(*args, **kwargs)

    return call_with_retries


@contextlib.contextmanager
def open_repository(api: HfApi, repo_id: str, public: bool, repo_type: str = "model") -> Iterator[str]:
    """Create the repository if it is absent, yield its full id, and convert the block's errors to `HubError`.

    Raises:
        HubError: The repository is public and `public` is false, or a request failed.
    """
    try:
        yield _create_repository(api, repo_id, public, repo_type)
    except RFPromptError:
        raise
    # Upload errors have no common base class: LFS and Xet transfers raise RuntimeError.
    except Exception as error:
        if response_error := _find_cause(error, HfHubHTTPError):
            description = _describe_response(response_error)
        elif network_error := _find_cause(error, *_NETWORK_ERRORS):
            description = f"({get_first_line(network_error)}). Check the network."
        else:
            description = f"({type(error).__name__}: {_format_reason(str(error))}). Try again."
        raise HubError(f"Pushing to {repo_id} failed {description}") from error


@retry_transient_errors
def _create_repository(api: HfApi, repo_id: str, public: bool, repo_type: str) -> str:
    full_id = api.create_repo(repo_id, repo_type=repo_type, private=not public, exist_ok=True).repo_id
    if not public and not api.repo_info(full_id, repo_type=repo_type).private:
        raise HubError(
            f"{full_id} exists and is public. Choose another name, or publish there: `rf-prompt push --public`, "
            "`rf-prompt prepare --public`, or public=True in Python."
        )
    return full_id


def _find_cause(error: BaseException, *error_types: type[_Error]) -> _Error | None:
    """Return the first exception of one of `error_types` in the `__cause__` chain that starts at `error`."""
    if isinstance(error, error_types):
        return error
    return None if error.__cause__ is None else _find_cause(error.__cause__, *error_types)


def _describe_response(error: HfHubHTTPError) -> str:
    """Return the status code and the server's reason in parentheses, followed by a remedy."""
    status_code, reason = error.response.status_code, error.server_message or error.response.reason_phrase
    default_remedy = "Try again later." if status_code >= 500 else "Correct that, and try again."
    remedy = _REMEDIES_BY_STATUS_CODE.get(status_code, default_remedy)
    return f"(the Hub returned status {status_code}: {_format_reason(reason)}). {remedy}"


def _format_reason(text: str) -> str:
    return escape_control_characters(" ".join(text.split())[:_MAX_REASON_LENGTH]).rstrip(".")


def _get_retry_delay(error: HfHubHTTPError, attempt: int) -> int:
    """Return the seconds that the response asks to wait, or else an exponential backoff."""
    headers = error.response.headers
    if (rate_limit := parse_ratelimit_headers(headers)) and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    return int(retry_after) if (retry_after := headers.get("Retry-After", "")).isdecimal() else 2**attempt
