// The Load button and its panel.

import { button, element, showProblems } from "./dom.js";
import { problemsOf } from "./server.js";

function base64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export class Loader {
  constructor(form, maxUploadBytes) {
    this.form = form;
    this.problems = element("div", { role: "alert" });

    const path = element("input", { placeholder: "run.yaml", autocomplete: "off", spellcheck: false });
    const loadPath = async () => {
      if (path.value.trim() && (await this.load(async () => ({ path: path.value })))) path.value = "";
    };
    path.onkeydown = (event) => event.key === "Enter" && loadPath();

    const upload = element("input", { type: "file" });
    upload.onchange = async () => {
      const [file] = upload.files;
      // One byte more than the limit is enough for the server to refuse it.
      const read = async () => ({ path: file.name, content: await base64(file.slice(0, maxUploadBytes + 1)) });
      if (file) await this.load(read);
      upload.value = ""; // Or choosing the same file again would do nothing.
    };

    const startOver = () => {
      form.show({ stateId: form.draft.state.firstStateId, edits: [] });
      this.panel.hidePopover();
    };
    this.panel = element(
      "div",
      { className: "load-panel", popover: "auto" },
      element("label", {}, "The path of a manifest", element("span", { className: "box" }, path)),
      button("Open", loadPath),
      element("label", {}, "Or upload one", upload),
      element("p", { className: "nrl quiet" }, "To begin with a run, open it under Runs and press Copy to form."),
      button("Start over", startOver),
    );
    const toggle = element("button", { type: "button", popoverTargetElement: this.panel }, "Load");
    this.root = element("div", {}, toggle, this.panel);
  }

  // The form takes no input meanwhile, since the response replaces all of it. Returns whether it loaded.
  async load(readSource) {
    this.panel.hidePopover();
    this.form.root.inert = true;
    try {
      const stateId = await this.form.post("load", await readSource());
      this.form.show({ stateId, edits: [] });
      showProblems(this.problems, []);
      return true;
    } catch (error) {
      showProblems(this.problems, problemsOf(error));
      return false;
    } finally {
      this.form.root.inert = false;
    }
  }
}
