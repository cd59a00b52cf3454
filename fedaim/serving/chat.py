"""OpenAI's chat completions: what a conversation asks of the model, and its reply."""

import base64
import json
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedaim.errors import FedaimError
from fedaim.inference.result import worded
from fedaim.serving.uploads import sample_of
from fedaim.serving.worker import Job, Row
from fedaim.settings.base import Task

_ASKS_FOR_A_CAPTION = re.compile(r"(please\s+)?(describe|caption)\b", re.IGNORECASE)


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL in base64. No other URL is fetched.")


class Part(BaseModel):
    type: str
    text: str = ""
    image_url: ImageUrl | str | None = None


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []


class Conversation(BaseModel):
    """Other fields, such as `model` and `temperature`, are taken and have no effect."""

    messages: list[Message]
    stream: bool | None = False
    n: Literal[1] | None = 1


def job_of(conversation: Conversation, tasks: Sequence[Task]) -> Job:
    """The user's last text, about the images that the user sent last."""
    said = [message.parts for message in conversation.messages if message.role == "user"]
    if other := next((part.type for part in (said or [[]])[-1] if part.type not in ("text", "image_url")), None):
        raise FedaimError(f"A message has a part of the type {other!r:.40}. Send only text and image_url.")
    shown = [urls for parts in said if (urls := [part.image_url for part in parts if part.image_url])]
    if not shown:
        raise FedaimError("The conversation has no image. Add one to a user's message, as a data URL.")
    text = " ".join(part.text for part in said[-1] if part.text).strip()
    wants_caption = "vqa" not in tasks or ("captioning" in tasks and (not text or _ASKS_FOR_A_CAPTION.match(text)))
    if not (text or wants_caption):
        raise FedaimError("This model answers questions. Add one to the last message.")
    contents = [_content(url if isinstance(url, str) else url.url) for url in shown[-1]]
    return Job(sample_of(contents), "" if wants_caption else text)


def _content(url: str) -> bytes:
    head, _, encoded = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise FedaimError("This server fetches no URL. Send the image itself, as data:image/png;base64,...")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise FedaimError("An image's data URL is not valid base64. Encode the file again.") from None


def completion(name: str, row: Row) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(row), "finish_reason": "stop", "logprobs": None}
    return _head(name, "chat.completion") | {"choices": [choice], "fedaim": row}


def events(name: str, row: Row) -> str:
    """A stream, which has the whole reply in its first piece."""
    head = _head(name, "chat.completion.chunk")
    first = head | {"choices": [{"index": 0, "delta": _message(row), "finish_reason": None}], "fedaim": row}
    last = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    return "".join(f"data: {piece}\n\n" for piece in (json.dumps(first), json.dumps(last), "[DONE]"))


def _message(row: Row) -> dict[str, str]:
    """A chat front end shows only this text, so a refusal must be in it."""
    return {"role": "assistant", "content": worded(row["answer" if "answer" in row else "caption"], row["unsure"])}


def _head(name: str, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": name}
