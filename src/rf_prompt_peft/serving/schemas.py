"""The bodies of requests and responses, from which the OpenAPI document is generated."""

from pydantic import BaseModel, Field

UPLOAD_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {
                    "file": {"type": "string", "format": "binary", "description": "An audio or video file."}
                },
            }
        }
    },
}


class Segment(BaseModel):
    start: float = Field(description="In seconds.")
    end: float = Field(description="In seconds.")
    score: float = Field(description="The mean score of the segment's windows.")


class Result(BaseModel):
    """One result of `rf-prompt score --json`."""

    path: str = Field(description="The uploaded file's name.")
    verdict: str = Field(description="`real`, `fake`, or why there is neither.", examples=["fake"])
    fake_probability: float | None = Field(
        description="The probability that the recording is fake, at the detector's priors."
    )
    score: float | None = Field(description="The log-odds that the recording is real. Higher means real.")
    seconds: float | None = Field(description="The recording's duration.")
    suspect: list[Segment] = Field(description="The segments that score as fake, in time order.")
    reason: str | None = Field(description="Without a score, the cause and the remedy.")
    channel: int | None = Field(description="The channel that decided, counted from 1. Null for mono or a mix.")
    lost_seconds: float = Field(description="The duration of corrupt packets that were skipped.")
    closest_generator: str | None = Field(description="For a fake, the learned generator that fits best, if any.")


class Error(BaseModel):
    """If a recording was read but got no verdict, the body also has the fields of `Result`."""

    detail: str = Field(description="The cause and the remedy.")


class Health(BaseModel):
    status: str = Field(examples=["ok"])
    requires_token: bool
    request_count: int = Field(description="The requests that are uploading, waiting or being scored.")
    max_requests: int
    max_megabytes: float
    max_seconds: float
