"""The images of a multipart request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

FIELD = "files"
_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"type": "object", "required": [FIELD], "properties": {FIELD: _FILES}}
REQUEST_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}


class _Parser(MultiPartParser):
    """Starlette takes a part without a file name for text, which spoils an image's bytes."""

    def on_headers_finished(self) -> None:
        part = self._current_part
        _, options = parse_options_header(part.content_disposition)
        if options.get(b"name") == FIELD.encode() and not options.get(b"filename"):
            named = f'form-data; name="{FIELD}"; filename="input {len(self.items)}"'
            part.content_disposition = named.encode()
        super().on_headers_finished()


@asynccontextmanager
async def uploaded_files(request: Request, most: int) -> AsyncIterator[list[UploadFile]]:
    missing = HTTPException(422, f"Send the images as multipart/form-data, in the field '{FIELD}'.")
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise missing
    try:
        form = await _Parser(request.headers, request.stream(), max_files=most).parse()
    except (MultiPartException, ValueError) as error:
        if str(error).startswith("Too many files"):
            raise HTTPException(413, f"Send at most {most} images at once.") from error
        raise HTTPException(400, f"The form cannot be read: {error}") from error
    try:
        files = [one for one in form.getlist(FIELD) if isinstance(one, UploadFile)]
        if not files:
            raise missing
        yield files
    finally:
        await form.close()
