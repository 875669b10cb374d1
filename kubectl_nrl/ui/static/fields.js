// Draws the widgets of layout.py, and reports what the user does to them as edits.
// A widget keeps its element from one drawing to the next, and with it the focus and the caret.

import { button, element, redraw, setChildren, showProblems } from "./dom.js";

let lastId = 0;

function keyOf(widget) {
  return JSON.stringify([widget.kind, widget.address, widget.label]);
}

function contains(widgets, key) {
  return widgets.some((widget) => keyOf(widget) === key || contains(widget.children, key));
}

// The description's backticks mark code.
function help(widget) {
  const spans = widget.description.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  const path = element("code", { className: "path" });
  const tip = element("span", { className: "tip", role: "tooltip", id: `nrl-${++lastId}` }, ...spans, path);
  return { icon: element("span", { className: "help", tabIndex: -1, hidden: !widget.path }, "?", tip), tip, path };
}

function options(blankLabel, values) {
  return [new Option(blankLabel, ""), ...values.map((value) => new Option(value, value))];
}

// The parts that all widgets have. A builder below fills in `root`, and returns a function that updates it.
class WidgetElement {
  constructor(widget, onEdit) {
    this.onEdit = onEdit;
    this.help = help(widget);
    this.faults = element("div", { className: "faults" });
    this.children = new WidgetList(onEdit);
    this.root = element("div", { className: `widget ${widget.kind}` });
    this.root.dataset.key = keyOf(widget);
    this.updateOwnParts = BUILDERS[widget.kind](this, widget);
  }

  edit(widget, action, details = {}) {
    this.onEdit({ action, address: widget.address, ...details });
  }

  heading(widget, control) {
    const label = element(control ? "label" : "span", { className: "label" }, widget.label);
    if (control) {
      label.htmlFor = control.id = `nrl-${++lastId}`;
      control.setAttribute("aria-describedby", this.help.tip.id);
    }
    return element("div", { className: "heading-row" }, label, this.help.icon);
  }

  update(widget) {
    this.root.dataset.path = widget.path;
    this.root.classList.toggle("faulty", widget.faults.length > 0);
    this.help.path.textContent = widget.path;
    showProblems(this.faults, widget.faults, "fault");
    this.updateOwnParts(widget);
    this.children.update(widget.children);
  }
}

function textInput(parts, widget, tag) {
  const input = element(tag, { autocomplete: "off", spellcheck: false });
  const report = () => parts.edit(widget, "type", { text: input.value.toWellFormed() });
  input.oninput = report;
  // Suggestions have a menu of their own. A combo box would swap typed text for the nearest match, or drop it.
  const menu = element("select", { className: "suggestions", ariaLabel: "Suggestions", tabIndex: -1 });
  menu.onchange = () => {
    if (!menu.value) return;
    input.value = menu.value;
    menu.value = "";
    report();
  };
  parts.root.append(parts.heading(widget, input), element("div", { className: "box" }, input, menu), parts.faults);
  let drawnText = "";
  return (widget) => {
    if (widget.text !== drawnText && widget.text !== input.value) input.value = widget.text;
    drawnText = widget.text;
    input.placeholder = widget.placeholder;
    menu.hidden = widget.options.length === 0;
    redraw(menu, widget.options, (values) => options("", values));
  };
}

function choice(parts, widget) {
  const select = element("select");
  select.oninput = () => parts.edit(widget, "type", { text: select.value });
  parts.root.append(parts.heading(widget, select), element("div", { className: "box" }, select), parts.faults);
  return (widget) => {
    const blankLabel = widget.placeholder && `${widget.placeholder} (default)`;
    redraw(select, [blankLabel, widget.options], () => options(blankLabel, widget.options));
    if (select.value !== widget.text) select.value = widget.text;
  };
}

function checkbox(parts, widget) {
  const input = element("input", { type: "checkbox" });
  input.oninput = () => parts.edit(widget, "tick", { checked: input.checked });
  const heading = parts.heading(widget, input);
  heading.prepend(input);
  parts.root.append(heading, parts.faults);
  return (widget) => (input.checked = widget.checked);
}

function section(parts, widget) {
  parts.root.append(parts.heading(widget), parts.faults, parts.children.root);
  return () => {};
}

function optional(parts, widget) {
  const input = element("input", { type: "checkbox", role: "switch" });
  input.oninput = () => {
    parts.children.update([]); // At once, so that nothing can be typed into a section that is off.
    parts.edit(widget, "switch", { checked: input.checked });
  };
  const heading = parts.heading(widget, input);
  heading.prepend(input);
  parts.root.append(heading, parts.faults, parts.children.root);
  return (widget) => {
    input.checked = widget.checked;
    parts.root.classList.toggle("empty", !widget.checked);
  };
}

function list(parts, widget) {
  const add = button(`Add to ${widget.label.toLowerCase()}`, () => parts.edit(widget, "add"), "add");
  const footer = element("div", { className: "heading-row" }, add, parts.help.icon);
  parts.root.append(element("div", { className: "label" }, widget.label), parts.children.root, parts.faults, footer);
  return (widget) => {
    add.disabled = !widget.can_add;
    parts.root.classList.toggle("empty", widget.children.length === 0);
  };
}

function item(parts, widget) {
  const removeItem = (event) => {
    if (event.detail > 1) return; // The second half of a double click would hit the item that has moved up.
    parts.root.remove();
    parts.edit(widget, "remove");
  };
  const remove = button("Remove", removeItem, "remove");
  parts.root.append(parts.faults, parts.children.root, remove);
  return (widget) => {
    remove.hidden = !widget.can_remove;
    parts.root.classList.toggle("only", !widget.can_remove);
  };
}

const BUILDERS = {
  line: (parts, widget) => textInput(parts, widget, "input"),
  multiline: (parts, widget) => textInput(parts, widget, "textarea"),
  choice,
  checkbox,
  section,
  optional,
  list,
  item,
};

export class WidgetList {
  constructor(onEdit) {
    this.onEdit = onEdit;
    this.root = element("div", { className: "widgets" });
    this.byKey = new Map();
  }

  update(widgets) {
    const previous = this.byKey;
    this.byKey = new Map();
    for (const widget of widgets) {
      const widgetElement = previous.get(keyOf(widget)) ?? new WidgetElement(widget, this.onEdit);
      this.byKey.set(keyOf(widget), widgetElement);
      widgetElement.update(widget);
    }
    setChildren(this.root, [...this.byKey.values()].map((widgetElement) => widgetElement.root));
  }

  // Whether drawing `widgets` would take away the box that the user is typing in.
  wouldInterrupt(widgets) {
    const focused = document.activeElement;
    if (!this.root.contains(focused) || !focused.matches(".box > :is(input, textarea)")) return false;
    return !contains(widgets, focused.closest(".widget").dataset.key);
  }
}
