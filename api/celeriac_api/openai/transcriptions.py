"""`/v1/audio/transcriptions`. The recording goes to the file store, and a job reads it there."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from celeriac._openai.calls import Json
from celeriac._openai.transcriptions import read_form
from celeriac_api.openai import running
from celeriac_api.openai.described import form_route
from celeriac_api.uploads import file_form, job_input

router = APIRouter(tags=["OpenAI"])

_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "model"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "model": {"type": "string"},
        "language": {"type": "string"},
        "prompt": {"type": "string"},
        "response_format": {"enum": ["json", "text", "verbose_json", "srt", "vtt"]},
    },
}


def _route() -> Json:
    arguments = form_route("/v1/audio/transcriptions", _FORM_SCHEMA)
    arguments["responses"][200]["content"]["text/plain"] = {"schema": {"type": "string"}}
    return arguments


@router.post(**_route())
async def create_transcription(request: Request) -> Response:
    """Transcribe a recording."""
    form = file_form(request, "file")
    async with job_input(request, form) as input:
        fields = [(name, value) for name in form.fields for value in form.values(name)]
        call = read_form(fields, input)
        (job,) = await running.run(request, call)
    if call.response_format in ("json", "verbose_json"):
        return running.answer(call.answer([job]), job)
    return PlainTextResponse(call.plain_answer(job), headers=running.request_id(job))
