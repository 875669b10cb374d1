"""The server's side of the form.

    browser (static/)                                server
    records each keystroke as an edit
    POST view      {state id, all edits, tab}   ->   replays the edits on a copy of that initial state
    draws it, unless there is a newer edit      <-   widgets, faults and the manifest
    POST manifest, launch or preview            ->   replays the edits, and acts on the result

The browser owns the edits, and every request carries all of them. The server remembers only the initial states that
were loaded, which never change. So no request depends on an earlier one, and one that is late, lost or repeated cannot
change a value. Streamlit's own widgets cannot promise that: they report a value only when they lose the focus, and
their state is dropped when a redraw is interrupted.

The fields of the request and response classes are the JSON keys that static/ uses.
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
from kubectl_nrl.ui.background import describe_crash
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.form_summary import PreviewOutput, StatusLine
from kubectl_nrl.ui.typed_path import parse_typed_path
from nrl_api.errors import UserError
from nrl_api.rlrun import RLRun

STATIC_FOLDER = Path(__file__).with_name("static")


class FormRequest(BaseModel):
    """What every request carries: the id of the form's initial state, and all edits since."""

    state_id: str
    edits: list[Edit] = []


class ViewRequest(FormRequest):
    """A request for what to draw."""

    tab: str | None = None  # None in the beginner's mode.
    typing: bool = False  # While this is set, the cluster is not queried about each half-typed name.


class LaunchRequest(FormRequest):
    """A request to launch the run, on the cluster or on this machine."""

    local: bool


class LoadRequest(FormRequest):
    """A request for a new initial state.

    It has a file's `path`, an upload's name as `path` with its `content`, or the state id of a `copied` run.
    """

    path: str = ""
    content: Base64Bytes | None = None
    copied: str | None = None


@dataclass(frozen=True)
class FormView:
    """Everything that the browser draws."""

    widgets: list[layout.Widget]
    notice: str
    manifest: str
    status: list[StatusLine]
    footnotes: list[StatusLine]
    preview: PreviewOutput | None  # None where the form shows no data.
    valid: bool
    can_launch: bool


@dataclass(frozen=True)
class ManifestDownload:
    """The manifest as a file to download or copy."""

    name: str
    text: str


@dataclass(frozen=True)
class LaunchResponse:
    """The key of a run that was launched, and the notes that `launch` printed."""

    key: str
    remarks: list[str]


def view(context: AppContext, request: ViewRequest) -> FormView:
    """Validates the form, and returns its widgets and what stands beside them."""
    form = _replay(context, request)
    state = form.state
    result = state.result()
    refresh = not request.typing
    has_valid_metadata = not any(fault.place[:1] == ("metadata",) for fault in result.faults)
    namespace = state.get(field_at("metadata.namespace")) if has_valid_metadata else None
    options = context.cluster_options(namespace, refresh=refresh)
    if result.run and options.value:
        result = replace(result, faults=options.value.launch_faults(Manifest(result.run, state.folder)))
    preview = None
    if request.tab in (None, "Data") and result.document.get("spec", {}).get("data"):
        process = context.preview_process(form_summary.preview_inputs(state, result))
        preview = form_summary.preview_output(process)
    return FormView(
        widgets=layout.widgets(form, result, options.value, request.tab),
        notice=form_summary.unused_fields_notice(result),
        manifest=result.yaml,
        status=form_summary.status_lines(context, result, options, refresh=refresh),
        footnotes=form_summary.footnotes(context, state, result),
        preview=preview,
        valid=result.run is not None,
        can_launch=options.value is not None and not result.faults,
    )


def manifest(context: AppContext, request: FormRequest) -> ManifestDownload:
    """Returns the manifest, whether it is valid or not."""
    result = _replay(context, request).state.result()
    name = result.run.metadata.name if result.run else "run"
    return ManifestDownload(f"{name}.yaml", result.yaml)


def launch(context: AppContext, request: LaunchRequest) -> LaunchResponse:
    state = _replay(context, request).state
    result = state.result()
    run = _require_valid(result)
    if request.local:
        key, notes = context.local.launch(run.metadata.name, result.yaml, state.folder)
    else:
        key, notes = context.launch_on_cluster(result.yaml, state.folder)
    return LaunchResponse(key, notes)


def start_preview(context: AppContext, request: FormRequest) -> None:
    """Starts a preview of the data, whose output later views carry."""
    state = _replay(context, request).state
    result = state.result()
    _require_valid(result)
    context.start_preview(form_summary.preview_inputs(state, result), result.yaml, state.folder)


def load(context: AppContext, request: LoadRequest) -> str:
    """Returns the id of the new state. An upload and a run have no folder, so they take that of the present form."""
    folder = context.form_states[request.state_id].folder
    if request.copied:
        state = copy.deepcopy(context.form_states[request.copied])
        state.folder = folder
    elif request.content is not None:
        state = loading.from_file(folder / Path(request.path).name, request.content)
    else:
        state = loading.from_file(parse_typed_path(request.path))
    return context.add_form_state(state)


def mount(context: AppContext, path: str) -> Mount:
    """Returns the form's endpoints and static files, below `path`."""
    routes = [
        _route(context, "/view", view, ViewRequest),
        _route(context, "/manifest", manifest, FormRequest),
        _route(context, "/launch", launch, LaunchRequest),
        _route(context, "/preview", start_preview, FormRequest),
        _route(context, "/load", load, LoadRequest),
    ]
    return Mount(path, routes=[*routes, Mount("/static", StaticFiles(directory=STATIC_FOLDER))])


_RequestT = TypeVar("_RequestT", bound=FormRequest)


def _route(
    context: AppContext, path: str, handler: Callable[[AppContext, _RequestT], object], model: type[_RequestT]
) -> Route:
    """Returns a POST route that parses its body as `model`, and runs the handler in a thread."""

    async def endpoint(request: Request) -> Response:
        try:
            body = model.model_validate_json(await request.body())
            response = await run_in_threadpool(handler, context, body)
            return _json_response(response, 200)
        except ClientDisconnect:
            return Response(status_code=400)
        except UserError as error:
            return _json_response({"problems": [sanitize(problem) for problem in error.problems]}, 422)
        except Exception as error:  # noqa: BLE001 - the form must say so, and stay as it is
            traceback.print_exc()
            return _json_response({"problems": [describe_crash(error)]}, 500)

    return Route(path, endpoint, methods=["POST"])


def _json_response(value: object, status: int) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def _replay(context: AppContext, request: FormRequest) -> EditedForm:
    return EditedForm(context.form_states[request.state_id], request.edits)


def _require_valid(result: FormResult) -> RLRun:
    """Returns the run or raises its faults. A button can be pressed before the browser hears that an edit was wrong."""
    if not result.run:
        raise UserError(*map(str, result.faults))
    return result.run
