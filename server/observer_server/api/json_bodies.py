"""Reads a JSON request a part at a time, so that a large one neither holds the interpreter nor swells in memory."""

import asyncio
import functools
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from msgspec import Raw
from pydantic import BaseModel, ValidationError

from observer_server.errors import InvalidError, TooLargeError

# These are more than the other limits leave room for in real use. They bound what a mass of tiny values can cost.
MAX_VALUES = 3_000_000
MAX_ELEMENTS = 1_000_000
MAX_VALUES_IN_PART = 600_000

_LARGE_BYTES = 1 << 20
# Python runs one thread at a time, so taking turns costs large bodies nothing and bounds their memory.
_large_bodies = ThreadPoolExecutor(1, "observer-json")
# Matches up to 4,096 other tokens, strings included, then an optional bare constant, which msgspec would reject.
# `json.loads` accepts those constants, but peaks at 450 MiB for 1,000,000 points, against 95 MiB for this module.
_BARE_CONSTANT = re.compile(
    rb'((?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"?|-(?!Infinity)|N(?!aN)|I(?!nfinity)){0,4096}+)(NaN|-?Infinity)?', re.DOTALL
)
_split_array = msgspec.json.Decoder(list[Raw]).decode
_decode = json.JSONDecoder().decode


async def answer_body(request: Request, answer: Callable[[bytes], Response]) -> Response:
    """Call `answer` with the request's body, off the event loop."""
    body = await request.body()
    if len(body) > _LARGE_BYTES:
        return await asyncio.wrap_future(_large_bodies.submit(answer, body))
    return await run_in_threadpool(answer, body)


def split_object(body: bytes, model: type[BaseModel]) -> dict[str, Raw]:
    """The model's fields that the body has, each still undecoded."""
    if body.count(b",") > MAX_VALUES:
        raise TooLargeError(f"the request is over the limit of {MAX_VALUES:,} values: send less", "body")
    if not body or body.isspace():
        raise InvalidError("body: it is empty; send a JSON object", "body")
    if b"NaN" in body or b"Infinity" in body:
        # Python's and JavaScript's spellings are not JSON, but they are what people's programs print.
        body = _BARE_CONSTANT.sub(lambda found: b'%b"%b"' % found.groups() if found[2] else found[0], body)
    try:
        parts = msgspec.structs.asdict(_splitter(model)(body))
    except msgspec.ValidationError as error:
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.DOTALL):
            field = unknown[1][:100]
            raise InvalidError(f"{field}: no such field; there are {', '.join(model.model_fields)}", field) from None
        raise InvalidError(f"body: must be a JSON object with {', '.join(model.model_fields)}", "body") from None
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"body: {_syntax_fault(body, error)}", "body") from None
    return {name: part for name, part in parts.items() if len(part)}


def validated[Model: BaseModel](parts: dict[str, Raw], model: type[Model]) -> Model:
    try:
        return model.model_validate({name: _value(part, name) for name, part in parts.items()})
    except ValidationError as error:
        raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in error.errors()]) from None


def elements(array: Raw, field: str) -> Iterator[Any]:
    try:
        parts = _split_array(array)
    except msgspec.ValidationError:
        raise InvalidError(f"{field}: must be an array", field) from None
    if len(parts) > MAX_ELEMENTS:
        raise TooLargeError(f"{field}: over the limit of {MAX_ELEMENTS:,} in one request: send fewer", field)
    # From the end of the list, so that each part is let go once it is read.
    parts.reverse()
    while parts:
        yield _value(parts.pop(), field)


@functools.cache
def _splitter(model: type[BaseModel]) -> Callable[[bytes], msgspec.Struct]:
    fields = [(name, Raw, Raw()) for name in model.model_fields]
    return msgspec.json.Decoder(msgspec.defstruct(model.__name__, fields, forbid_unknown_fields=True)).decode


def _value(part: Raw, field: str) -> Any:
    try:
        text = str(part, "utf-8")
        if len(text) > MAX_VALUES_IN_PART and max(map(text.count, ",[{")) > MAX_VALUES_IN_PART:
            raise TooLargeError(f"{field}: one item is over the limit of {MAX_VALUES_IN_PART:,} values", field)
        return _decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{field}: {_syntax_fault(b'', error)}", field) from None


def _syntax_fault(body: bytes, error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it nests too deeply"
    if isinstance(error, UnicodeError) or b"\0" in body[:4]:
        return "it is not UTF-8 text; save it as UTF-8"
    cause = str(error).removeprefix("JSON is malformed: ")
    if place := re.search(r" \(byte (\d+)\)$", cause):
        line = body.count(b"\n", 0, int(place[1])) + 1
        cause = f"{cause[: place.start()]} on line {line}"
    return f"not JSON: {cause}"
