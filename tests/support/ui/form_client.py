"""A stand-in for the browser's side of the form. It records edits and sends them to the real handlers."""

from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.form import essentials, layout, loading
from kubectl_nrl.form.edits import Edit
from kubectl_nrl.form.fields import FieldKind
from kubectl_nrl.ui import form_api
from kubectl_nrl.ui.context import AppContext
from nrl_api.schema import yaml_text


def flattened(widgets):
    return [descendant for widget in widgets for descendant in (widget, *flattened(widget.children))]


class FormClient:
    def __init__(self, folder, file=None):
        first_state = loading.from_file(file) if file else essentials.starter_state(folder)
        self.context = AppContext(Kubectl(), first_state, folder / "runs")
        self.state_id = self.context.first_state_id
        self.edits = []
        self.show(None)

    def show(self, tab):
        """Opens one of the expert's tabs, or the beginner's mode for None."""
        self.tab = tab
        return self.refresh()

    def refresh(self, typing=False):
        self.view = form_api.view(self.context, self._request(form_api.ViewRequest, tab=self.tab, typing=typing))
        self.fields = {widget.path: widget for widget in flattened(self.view.widgets) if widget.path}
        return self

    def all_fields(self):
        return {path for tab in layout.tabs() for path in self.show(tab).fields}

    def edit(self, action, path, **details):
        """Records an edit and leaves the view as it was, like a slow network."""
        self.edits.append(Edit(action, self.fields[path].address, beginner=self.tab is None, **details))
        return self

    def type(self, path, text):
        return self.edit("type", path, text=text).refresh()

    choose = type

    def tick(self, path, checked):
        return self.edit("switch" if self.fields[path].kind == "optional" else "tick", path, checked=checked).refresh()

    def add(self, path):
        return self.edit("add", path).refresh()

    def remove(self, path):
        return self.edit("remove", path).refresh()

    def type_in(self, field, value):
        """Enters a value as a user would: switches sections on, adds items, and types."""
        if field.kind is FieldKind.LIST:
            for index, item in enumerate(value):
                self.add(field.path).type_in(field / index, item)
        elif field.kind is FieldKind.SECTION:
            if field.optional:
                self.tick(field.path, True)
            for key, item in value.items():
                self.type_in(field / key, item)
        elif field.kind is FieldKind.SWITCH:
            self.tick(field.path, value)
        else:
            self.type(field.path, field.format(value))

    def load(self, **source):
        return self.begin_with(form_api.load(self.context, self._request(form_api.LoadRequest, **source)))

    def begin_with(self, state_id):
        self.state_id = state_id
        self.edits = []
        return self.refresh()

    def launch(self, *, local):
        return form_api.launch(self.context, self._request(form_api.LaunchRequest, local=local)).key

    def start_preview(self):
        form_api.start_preview(self.context, self._request(form_api.FormRequest))

    @property
    def manifest(self):
        """The manifest that Download gives."""
        file = form_api.manifest(self.context, self._request(form_api.FormRequest))
        return yaml_text.parse(file.text, file.name)[0].value

    def lines(self, tone):
        return [line.text for line in self.view.status if line.tone == tone]

    def _request(self, model, **details):
        return model(state_id=self.state_id, edits=self.edits, **details)
