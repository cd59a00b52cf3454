"""The routes."""

import time
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from fedaim.errors import FedaimError
from fedaim.inference.model import Model, check_questions
from fedaim.machine.memory import out_of_memory
from fedaim.serving import chat
from fedaim.serving.gate import Gate, Limits, error_reply
from fedaim.serving.uploads import sample_of
from fedaim.serving.worker import Job, Row, Worker
from fedaim.settings.base import Task

MOST_ANSWERS = 20
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "form-action 'none'; frame-ancestors 'none'"
)

Images = Annotated[
    list[UploadFile], File(description="One sample: a picture, a volume, a video, several views or a series' slices.")
]
Look = Annotated[bool, Form(description="Add a picture of where the model looked.")]


class _Reply(BaseModel):
    unsure: str | None = Field(description="Why the model cannot say. The text is then only its guess.")
    confidence: float | None = Field(description="From 0 to 1. Of a caption, the expected share of right words.")
    calibrated: bool = Field(description="If false, the confidence is often far too high.")
    concepts: list[str] = Field(description="Those that the model found in the image and that bore on the text.")
    warnings: list[str]
    look: str | None = Field(None, description="A data URL: the image, darkened where it gave no support.")


class Caption(_Reply):
    caption: str
    labels: dict[str, float] = Field({}, description="The probability of each label or finding that the model knows.")


class Candidate(BaseModel):
    answer: str
    probability: float


class Answer(_Reply):
    question: str
    answer: str
    top: list[Candidate]


class Served(BaseModel):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "fedaim"
    tasks: list[Task]
    calibrated: bool


def make_app(model: Model, name: str, limits: Limits, token: str | None = None) -> FastAPI:
    # FastAPI's own pages would load scripts from another host. The bearer is only described here: the gate checks it.
    described = [Depends(HTTPBearer(auto_error=False))] if token else []
    app = FastAPI(title="fedaim", version=version("fedaim"), docs_url=None, redoc_url=None, dependencies=described)
    app.add_middleware(Gate, limits=limits, token=token)
    for kind in (FedaimError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explained)
    worker = Worker(model)
    served = Served(id=name, created=int(time.time()), tasks=list(model.tasks), calibrated=model.calibrated)

    def check_task(asks: bool) -> None:
        if not model._model.task_for(asks):
            does = "writes captions. Use /caption" if asks else "answers questions. Use /ask"
            raise FedaimError(f"This model {does}.")

    async def do(job: Job) -> Row:
        if job.question:
            check_questions([job.question])
        return await worker.do(job)

    @app.post("/ask", response_model=Answer)
    async def ask(
        image: Images,
        question: Annotated[str, Form()],
        top: Annotated[int, Form(ge=1, le=MOST_ANSWERS)] = 3,
        look: Look = False,
    ) -> Row:
        """Answer a question about one sample."""
        check_task(asks=True)
        return await do(Job(sample_of([await file.read() for file in image]), question, top, look))

    @app.post("/caption", response_model=Caption)
    async def caption(image: Images, look: Look = False) -> Row:
        """Describe one sample."""
        check_task(asks=False)
        return await do(Job(sample_of([await file.read() for file in image]), "", wants_look=look))

    @app.post("/v1/chat/completions")
    async def complete(conversation: chat.Conversation) -> Response:
        """OpenAI's chat completions. The field `fedaim` of the reply holds what /ask or /caption would give."""
        row = await do(chat.job_of(conversation, model.tasks))
        if conversation.stream:
            return Response(chat.events(name, row), media_type="text/event-stream")
        return JSONResponse(chat.completion(name, row))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        return {"object": "list", "data": [served]}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return _own_file("page.html", "text/html")

    @app.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        return _own_file("page.js", "text/javascript")

    return app


def _own_file(name: str, kind: str) -> Response:
    content = (files("fedaim.serving") / name).read_bytes()
    return Response(content, media_type=kind, headers={"Content-Security-Policy": _PAGE_POLICY})


async def _explained(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_reply(error.status_code, error.detail, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):  # FastAPI's own reply would repeat the whole upload
        first = max(error.errors(), key=lambda found: len(found["loc"]))
        place = ".".join(map(str, first["loc"][1:])) if first["type"] != "json_invalid" else ""
        return error_reply(400, f"{place or 'The request'}: {first['msg']}. /openapi.json describes the routes.")
    if isinstance(error, FedaimError):
        return error_reply(400, str(error))
    if out_of_memory(error):
        return error_reply(503, "The server ran out of memory. Send a smaller sample, or try again later.")
    return error_reply(500, "fedaim failed on this request. The server's log has the cause.")
