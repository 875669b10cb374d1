// The manifest, and the buttons that launch, download and copy it. Each sends the edits as they are at the click, and
// none uses the manifest on the screen, which may be a moment old.

import { button, element, redraw, showLines, showProblems } from "./dom.js";
import { problemsOf } from "./server.js";

const YAML_KEY = /^([ -]*)([\w./-]+)(:(?: .*)?\n)$/s;

function highlighted(yaml) {
  return yaml.split(/(?<=\n)/).flatMap((line) => {
    const [, indent, key, rest] = YAML_KEY.exec(line) ?? [];
    return key ? [indent, element("span", { className: "key" }, key), rest] : [line];
  });
}

// Runs `action`, and says how it went in `messages`. The action may return a message of success.
async function report(messages, waiting, action) {
  showLines(messages, [{ text: waiting, tone: "quiet" }]);
  try {
    const successMessage = await action();
    showLines(messages, successMessage ? [{ text: successMessage, tone: "good" }] : []);
  } catch (error) {
    showProblems(messages, problemsOf(error));
  }
}

// Only a view that has every edit disables a button. Until it comes, a click goes through, and the server decides.
function allow(control, allowed, isCurrent) {
  control.disabled = isCurrent && !allowed;
  control.classList.toggle("unavailable", !allowed);
}

export class Summary {
  constructor(form) {
    this.form = form;
    this.launching = false;
    this.launched = false; // From then until the run's page opens, another click must not launch it again.
    this.launchButton = button("Launch", () => this.launch(false), "primary");
    this.localButton = button("Launch locally", () => this.launch(true));
    this.messages = element("div", { role: "status" });
    this.status = element("div", { className: "lines" });
    this.notice = element("div", { className: "notice", role: "status" });
    this.manifest = element("code");
    this.footnotes = element("div", { className: "lines" });
    const buttons = [this.launchButton, this.localButton, button("Download", () => this.download())];
    const pre = element("pre", { className: "manifest" }, this.manifest);
    pre.oncopy = (event) => {
      if (form.isCurrent) return;
      event.preventDefault();
      this.copy();
    };
    this.root = element(
      "div",
      { className: "summary" },
      element("div", { className: "buttons" }, ...buttons, button("Copy", () => this.copy())),
      this.messages,
      this.status,
      this.notice,
      pre,
      this.footnotes,
    );
  }

  update(view) {
    showLines(this.status, view.status);
    showLines(this.notice, view.notice ? [{ text: view.notice, tone: "" }] : []);
    showLines(this.footnotes, view.footnotes);
    redraw(this.manifest, view.manifest, highlighted);
  }

  updateButtons(view, isCurrent) {
    allow(this.launchButton, view?.can_launch, isCurrent);
    allow(this.localButton, view?.valid, isCurrent);
  }

  forgetLaunch() {
    this.launched = false;
    if (!this.launching) showLines(this.messages, []);
  }

  async launch(local) {
    if (this.launching || this.launched) return;
    this.launching = true;
    await report(this.messages, "Launching…", async () => {
      const launched = await this.form.post("launch", { local });
      this.launched = true;
      this.form.component.setTriggerValue("launched", launched);
      return `Launched ${launched.key}`;
    });
    this.launching = false;
  }

  download() {
    return report(this.messages, "Downloading…", async () => {
      const file = await this.form.post("manifest");
      const href = URL.createObjectURL(new Blob([file.text], { type: "application/yaml" }));
      element("a", { href, download: file.name }).click();
    });
  }

  copy() {
    return report(this.messages, "Copying…", async () => {
      // Browsers let only a click write to the clipboard, so it gets a promise of the text at once.
      const text = this.form.post("manifest").then((file) => new Blob([file.text], { type: "text/plain" }));
      await Promise.all([text, navigator.clipboard.write([new ClipboardItem({ "text/plain": text })])]);
      return "Copied the manifest.";
    });
  }
}

export class DataPreview {
  constructor(form) {
    const messages = element("div", { role: "status" });
    this.button = button("Preview the data", () => report(messages, "Starting…", () => form.post("preview")));
    this.button.title = "Shows rows as the model will see them.";
    this.output = element("pre");
    this.lines = element("div");
    this.root = element("div", { className: "preview", hidden: true }, this.button, messages, this.output, this.lines);
  }

  update(view) {
    this.root.hidden = !view.preview;
    redraw(this.output, view.preview?.output ?? "", (output) => (output ? [output] : []));
    showLines(this.lines, view.preview?.lines ?? []);
  }

  updateButtons(view, isCurrent) {
    allow(this.button, view?.valid, isCurrent);
  }
}
