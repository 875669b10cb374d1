"""The server's side of the form.

    browser (static/)                                server
    records each keystroke as an edit
    POST view      {sheet id, all edits, tab}   ->   replays the edits on a copy of the sheet
    draws it, unless there is a newer edit      <-   widgets, faults and the manifest
    POST manifest, launch or preview            ->   replays the edits, and acts on the result

The browser owns the edits, and every request carries all of them. The server remembers only the sheets that were
loaded, which never change. So no request depends on an earlier one, and one that is late, lost or repeated cannot
change a value. Streamlit's own widgets cannot promise that: they report a value only when they lose the focus, and
their state is dropped when a redraw is interrupted.
"""

import copy
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import Base64Bytes, BaseModel
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from kubectl_nrl.form import layout, loading
from kubectl_nrl.form.edits import Edit, EditedForm
from kubectl_nrl.form.fields import field_at
from kubectl_nrl.form.state import FormResult
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui import form_summary
from kubectl_nrl.ui.background import unexpected
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.form_summary import PreviewOutput, StatusLine
from kubectl_nrl.ui.typed_path import typed_path
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun

STATIC = Path(__file__).with_name("static")


class FormRequest(BaseModel):
    sheet: str
    edits: list[Edit] = []


class ViewRequest(FormRequest):
    tab: str | None = None  # None in the beginner's mode.
    typing: bool = False  # The cluster is not asked about each half-typed name.


class LaunchRequest(FormRequest):
    local: bool


class LoadRequest(FormRequest):
    """It has a file's `path`, an upload's name as `path` with its `content`, or the sheet id of a `copied` run."""

    path: str = ""
    content: Base64Bytes | None = None
    copied: str | None = None


@dataclass(frozen=True)
class FormView:
    widgets: list[layout.Widget]
    notice: str
    manifest: str
    status: list[StatusLine]
    footnotes: list[StatusLine]
    preview: PreviewOutput | None  # None where the form shows no data.
    valid: bool
    can_launch: bool


@dataclass(frozen=True)
class ManifestFile:
    name: str
    text: str


@dataclass(frozen=True)
class Launched:
    key: str
    remarks: list[str]


def view(context: AppContext, request: ViewRequest) -> FormView:
    edited = _replay(context, request)
    sheet = edited.sheet
    result = sheet.result()
    has_sound_metadata = not any(fault.place[:1] == ("metadata",) for fault in result.faults)
    namespace = sheet.get(field_at("metadata.namespace")) if has_sound_metadata else None
    offers = context.offers(namespace, refresh=not request.typing)
    if result.run and offers.value:
        result = replace(result, faults=offers.value.obstacles(Manifest(result.run, sheet.folder)))
    preview = None
    if request.tab in (None, "Data") and result.document.get("spec", {}).get("data"):
        preview = form_summary.preview(context.preview(form_summary.preview_subject(sheet, result)))
    return FormView(
        widgets=layout.widgets(edited, result, offers.value, request.tab),
        notice=form_summary.notice(result),
        manifest=result.yaml,
        status=form_summary.status(context, result, offers, refresh=not request.typing),
        footnotes=form_summary.footnotes(context, sheet, result),
        preview=preview,
        valid=result.run is not None,
        can_launch=offers.value is not None and not result.faults,
    )


def manifest(context: AppContext, request: FormRequest) -> ManifestFile:
    result = _replay(context, request).sheet.result()
    return ManifestFile(f"{result.run.metadata.name if result.run else 'run'}.yaml", result.yaml)


def launch(context: AppContext, request: LaunchRequest) -> Launched:
    sheet = _replay(context, request).sheet
    result = sheet.result()
    run = _require_valid(result)
    if request.local:
        return Launched(*context.local.launch(run.metadata.name, result.yaml, sheet.folder))
    return Launched(*context.launch(result.yaml, sheet.folder))


def start_preview(context: AppContext, request: FormRequest) -> None:
    sheet = _replay(context, request).sheet
    result = sheet.result()
    _require_valid(result)
    context.start_preview(form_summary.preview_subject(sheet, result), result.yaml, sheet.folder)


def load(context: AppContext, request: LoadRequest) -> str:
    """Returns the id of the new sheet. An upload and a run have no folder, so they take that of the present form."""
    folder = context.sheets[request.sheet].folder
    if request.copied:
        sheet = copy.deepcopy(context.sheets[request.copied])
        sheet.folder = folder
    elif request.content is not None:
        sheet = loading.from_file(folder / Path(request.path).name, request.content)
    else:
        sheet = loading.from_file(typed_path(request.path))
    return context.add_sheet(sheet)


def mount(context: AppContext, path: str) -> Mount:
    routes = [
        _route(context, "/view", view, ViewRequest),
        _route(context, "/manifest", manifest, FormRequest),
        _route(context, "/launch", launch, LaunchRequest),
        _route(context, "/preview", start_preview, FormRequest),
        _route(context, "/load", load, LoadRequest),
    ]
    return Mount(path, routes=[*routes, Mount("/static", StaticFiles(directory=STATIC))])


_Request = TypeVar("_Request", bound=FormRequest)


def _route(
    context: AppContext, path: str, handler: Callable[[AppContext, _Request], object], model: type[_Request]
) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            parsed = model.model_validate_json(await request.body())
            return _json(await run_in_threadpool(handler, context, parsed), 200)
        except ClientDisconnect:
            return Response(status_code=400)
        except UserError as error:
            return _json({"problems": [sanitize(problem) for problem in error.problems]}, 422)
        except Exception as error:  # noqa: BLE001 - the form must say so, and stay as it is
            traceback.print_exc()
            return _json({"problems": [unexpected(error)]}, 500)

    return Route(path, endpoint, methods=["POST"])


def _json(value: object, status: int) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def _replay(context: AppContext, request: FormRequest) -> EditedForm:
    return EditedForm(context.sheets[request.sheet], request.edits)


def _require_valid(result: FormResult) -> RLRun:
    """A button can be pressed before the form has heard that the last edit was wrong."""
    if not result.run:
        raise UserError(*map(str, result.faults))
    return result.run
