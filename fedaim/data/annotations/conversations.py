"""Questions and answers from a chat: LLaVA's and ShareGPT's conversations, or messages with roles."""

import re
from typing import Any

from fedaim.data.annotations.cells import BadCell
from fedaim.data.annotations.columns import fold
from fedaim.settings.base import Task

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_PLACEHOLDER = re.compile(r"<\|?(?:image(?:[ _]?(?:\d+|pad|placeholder))?|vision_start|vision_end)\|?>", re.IGNORECASE)
_AT_AN_END = re.compile(rf"^(?:{_PLACEHOLDER.pattern} ?)+| ?(?:{_PLACEHOLDER.pattern} ?){{1,16}}$", re.IGNORECASE)
_IN_THE_TURNS = ("question", "answer", "caption", "second_answer", "context", "history")
_INLINE_IMAGE = re.compile(r"(?:Picture \d{1,3}: ?)?<img>([^<>]*)</img>")  # Qwen-VL's


def turns_in(record: dict[str, Any]) -> list[Any]:
    """Under any key. A prompt and its completion may be two lists."""
    chats = {fold(key): value for key, value in record.items() if type(value) is list and value and _is_turn(value[0])}
    if "prompt" in chats:
        return chats["prompt"] + (chats.get("completion") or chats.get("chosen") or [])
    if len(chats) > 1 and not chats.keys() & {"conversations", "messages"}:
        raise BadCell(f"holds {len(chats)} conversations. Name the one to read 'conversations'")
    return chats.get("conversations") or chats.get("messages") or next(iter(chats.values()), [])


def _is_turn(turn: Any) -> bool:
    return (
        isinstance(turn, dict)
        and ("from" in turn or "role" in turn)
        and bool(turn.keys() & {"value", "content", "parts"})
    )


def rows(turns: list[Any], fields: dict[str, Any], task: Task) -> list[dict[str, Any]]:
    """One for each question and the reply to it. A caption is the first reply. `fields` is the rest of the record."""
    exchanges: list[dict[str, Any]] = []
    images: list[Any] = []
    for number, turn in enumerate(turns, 1):
        speaker = _SPEAKERS.get(fold(turn.get("from") or turn.get("role"))) if _is_turn(turn) else None
        if speaker is None:
            raise BadCell(f"turn {number} is not from a user, an assistant or the system. Correct or remove it")
        text = _text(
            turn["value"] if turn.get("value") is not None else turn.get("content") or turn.get("parts"), images
        )
        is_awaited = bool(exchanges) and "answer" not in exchanges[-1]
        if speaker == "user" and is_awaited:  # the image and the question may be two turns
            exchanges[-1]["question"] += f" {text}"
        elif speaker == "user":
            exchanges.append({"question": text})
        elif speaker == "assistant" and is_awaited:
            exchanges[-1]["answer"] = [text]
        elif speaker == "assistant":
            exchanges.append({"question": "", "answer": [text]})
    about = {name: value for name, value in fields.items() if name not in _IN_THE_TURNS}
    about["image"] = about.get("image") or images
    if not about["image"] and about.get("image_id") is None:
        about["if_no_image"] = "is a conversation without an image"
    if task == "captioning":
        first, *later = exchanges or [{}]
        followers = [{**about, "left_out": "has a later turn, which is no caption"} for _ in later]
        return [{**about, "caption": first.get("answer"), "prompt": first.get("question", "")}, *followers]
    found = [{**about, **exchange} for exchange in exchanges or [{"question": ""}]]
    if about.get("question_id") is not None:
        for number, row in enumerate(found[1:], 2):
            row["question_id"] = f"{about['question_id']}-{number}"
    return found


def _text(content: Any, images: list[Any]) -> str:
    """A turn's words. The images that it names are added to `images`."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            named = _first(part, "image", "image_url", "url", "path", "fileData", "file_data", "inlineData", "source")
            if isinstance(named, dict):
                named = _first(named, "url", "path", "fileUri", "file_uri", "data")
            images += [named] if named else []
            part = part.get("text")
        if isinstance(part, list | dict):
            raise BadCell(f"has a turn that holds a {type(part).__name__} where text belongs. Write it as text")
        texts.append("" if part is None else str(part))
    text = " ".join(texts)
    images += _INLINE_IMAGE.findall(text)
    return _PLACEHOLDER.sub(" ", _INLINE_IMAGE.sub(" ", text)).strip()


def _first(record: dict[str, Any], *keys: str) -> Any:
    return next(filter(None, map(record.get, keys)), None)


def without_placeholder(question: str) -> str:
    """A prompt marks where its image goes. Inside a sentence, such a mark may be what is asked about."""
    return _AT_AN_END.sub("", question) or question if "<" in question else question
