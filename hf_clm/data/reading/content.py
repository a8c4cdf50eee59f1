"""A turn's content, which may be text, a list of parts, or whatever a tool returned."""

import json
from typing import NamedTuple

from hf_clm.config.row_shapes import MEDIA
from hf_clm.data.reading.values import as_json_type, describe, is_blank, text_of
from hf_clm.system.types import Json, JsonObject

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_MEDIA_PARTS = (*MEDIA, "image_url", "audio_url", "video_url", "input_image", "input_audio", "input_file")
_TEXT_KEYS = ("text", "value", "content", "refusal", "thinking", "reasoning")


class Content(NamedTuple):
    text: str
    reasoning: str = ""


def content_of(value: Json, name: str) -> Content:
    """Parts are joined with nothing between them, as the templates that know parts do."""
    value = as_json_type(value)
    if isinstance(value, dict) and "type" in value:
        value = [value]
    if not isinstance(value, list):
        return Content(text_of(value, name))
    texts = []
    thoughts = []
    for part in value:
        if isinstance(part, str):
            texts.append(text_of(part, name))
        elif not isinstance(part, dict):
            raise ValueError(f'each part of {name} must be {{"type": "text", "text": …}}, not {describe(part)}.')
        elif part.get("type") in _REASONING_PARTS:
            thoughts.append(_text_of_part(part))
        elif part.get("type") in (*_TEXT_PARTS, None):
            texts.append(_text_of_part(part))
        else:
            raise ValueError(f"{name} has a part of type {describe(part['type'])}, and only text can be trained on.")
    return Content("".join(texts), "".join(thoughts))


def result_of(value: Json) -> Content:
    """What a tool returned. A list or an object becomes JSON text, unless it is parts."""
    value = as_json_type(value)
    has_parts = isinstance(value, list) and any(map(_is_part, value))
    if has_parts or not isinstance(value, list | dict):
        return content_of(value, "a tool's result")
    try:
        return content_of(json.dumps(value, ensure_ascii=False), "a tool's result")
    except TypeError:
        raise ValueError(f"a tool's result may hold only JSON's types, and {describe(value)} has others.") from None


def refuse_media(holder: JsonObject, name: str) -> None:
    for key, value in holder.items():
        if key in _MEDIA_PARTS and not is_blank(value):
            raise ValueError(f"{name} has {describe(key)}, and only text can be trained on.")


def _is_part(value: Json) -> bool:
    """A tool's own records may have a "type" too, so a part is one that has no keys but a part's."""
    if not isinstance(value, dict):
        return False
    keys = {key for key, item in value.items() if item is not None} - {"type", "annotations", "cache_control"}
    if value.get("type") in _TEXT_PARTS:
        return len(keys) == 1 and keys <= set(_TEXT_KEYS)
    return value.get("type") in _MEDIA_PARTS and keys <= {*_MEDIA_PARTS, "source", "data", "mimeType", "url", "path"}


def _text_of_part(part: JsonObject) -> str:
    refuse_media(part, "a part")
    given = [part[key] for key in _TEXT_KEYS if part.get(key) is not None]
    if not given:
        raise ValueError(f'a part must have its text under "text" or "value", and {describe(part)} has none.')
    texts = {"".join(content_of(value, "a part's text")) for value in given} - {""}
    if len(texts) > 1:
        raise ValueError(f"a part has two texts, so one would be lost: {describe(part)}.")
    return texts.pop() if texts else ""
