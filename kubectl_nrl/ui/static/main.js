// The form. form_api.py has the protocol. On this side, three rules keep every value:
//  1. An edit is in the draft before its event ends.
//  2. A view is drawn only if it was made from the draft as it is now.
//  3. Drawing never makes an edit.

import { button, element, showProblems } from "./dom.js";
import { Draft } from "./draft.js";
import { WidgetList } from "./fields.js";
import { Loader } from "./loader.js";
import { post, problemsOf } from "./server.js";
import { DataPreview, Summary } from "./summary.js";

const POLL_MILLISECONDS = 1000; // For what the cluster and the preview have to say.
const VIEW_TIMEOUT_MILLISECONDS = 30000;

class Form {
  constructor(component) {
    const { api, firstStateId, tabs, maxUploadBytes } = component.data;
    this.component = component;
    this.api = api;
    this.tabs = tabs;
    this.draft = new Draft(firstStateId, () => this.changed());
    this.view = null;
    this.viewRevision = null;
    this.changedAt = -Infinity;
    this.wake = () => {};

    this.loader = new Loader(this, maxUploadBytes);
    this.summary = new Summary(this);
    this.preview = new DataPreview(this);
    this.modeButtons = [false, true].map((expert) =>
      button(expert ? "Expert" : "Beginner", () => this.show({ expert })),
    );
    this.tabButtons = tabs.map((tab) => Object.assign(button(tab, () => this.show({ tab })), { role: "tab" }));
    this.tabBar = element("div", { className: "tabs", role: "tablist" }, ...this.tabButtons);
    this.problems = element("div", { role: "alert" });
    this.fields = new WidgetList((edit) => this.draft.edit({ ...edit, beginner: !this.tab }));
    this.emptyNote = element("p", { className: "nrl quiet", hidden: true }, "This kind of run has no such settings.");

    const modes = element("div", { className: "modes" }, ...this.modeButtons);
    const top = element("div", { className: "top" }, modes, this.loader.root);
    const messages = [this.problems, this.loader.problems];
    const fields = [this.tabBar, this.fields.root, this.emptyNote, this.preview.root];
    const left = element("div", { className: "left" }, top, ...messages, ...fields);
    this.root = element("div", { className: "nrl-form" }, left, this.summary.root);
    this.updateControls();
  }

  // The open tab, or null in the beginner's mode.
  get tab() {
    return this.draft.state.expert ? (this.draft.state.tab ?? this.tabs[0]) : null;
  }

  get isCurrent() {
    return this.viewRevision === this.draft.revision;
  }

  post(endpoint, details = {}, signal = undefined) {
    return post(`${this.api}/${endpoint}`, { ...this.draft.request, ...details }, signal);
  }

  // Changes the mode, the tab or the initial state. The old fields go at once, or they would go while typed in.
  show(changes) {
    this.fields.update([]);
    this.draft.change(changes);
  }

  changed() {
    this.changedAt = performance.now();
    this.summary.forgetLaunch();
    this.updateControls();
    this.wake();
  }

  updateControls() {
    this.root.ariaBusy = String(!this.isCurrent);
    this.modeButtons.forEach((mode, index) => (mode.ariaPressed = String(Boolean(index) === this.draft.state.expert)));
    this.tabButtons.forEach((tab) => (tab.ariaSelected = String(tab.textContent === this.tab)));
    this.tabBar.hidden = !this.tab;
    this.root.classList.toggle("beginner", !this.tab);
    this.summary.updateButtons(this.view, this.isCurrent);
    this.preview.updateButtons(this.view, this.isCurrent);
  }

  draw(view) {
    if (!this.fields.wouldInterrupt(view.widgets)) this.fields.update(view.widgets);
    this.emptyNote.hidden = view.widgets.length > 0;
    this.summary.update(view);
    this.preview.update(view);
    this.view = view;
    this.viewRevision = this.draft.revision;
    this.updateControls();
  }

  async refresh() {
    const revision = this.draft.revision;
    const typing = performance.now() - this.changedAt < POLL_MILLISECONDS;
    try {
      const view = await this.post("view", { tab: this.tab, typing }, AbortSignal.timeout(VIEW_TIMEOUT_MILLISECONDS));
      if (revision === this.draft.revision) this.draw(view);
      showProblems(this.problems, []);
    } catch (error) {
      showProblems(this.problems, problemsOf(error));
    }
  }

  // One request at a time, so that fast typing builds up no queue.
  async keepFresh() {
    for (;;) {
      const revision = this.draft.revision;
      if (this.root.isConnected && (!document.hidden || !this.isCurrent)) await this.refresh();
      if (revision !== this.draft.revision) continue;
      await new Promise((resolve) => {
        this.wake = resolve;
        setTimeout(resolve, POLL_MILLISECONDS);
      });
    }
  }
}

let form = null;

// Streamlit calls this whenever it draws the page. One form serves all those calls.
export function mount(component) {
  if (!form) {
    form = new Form(component);
    form.keepFresh();
  }
  form.component = component;
  if (form.root.parentElement !== component.parentElement) {
    component.parentElement.append(form.root);
    form.summary.forgetLaunch();
  }
  const { copiedStateId } = component.data;
  if (copiedStateId && copiedStateId !== form.draft.state.copiedStateId) {
    form.draft.change({ copiedStateId });
    form.loader.load(async () => ({ copied: copiedStateId }));
  }
  form.wake();
}
