// The state of the form: the id of the server's state that it began with, and every edit since.
// This is the only copy. It is saved at each change, so it outlasts a reload and a lost connection.

const STORAGE_KEY = "nrl-form";

export class Draft {
  constructor(firstStateId, onChange) {
    const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    const fresh = { firstStateId, stateId: firstStateId, edits: [], copiedStateId: null, expert: false, tab: null };
    // An earlier server on this port may have left one, for states that are gone.
    this.state = saved?.firstStateId === firstStateId ? saved : fresh;
    this.revision = 0;
    this.onChange = onChange;
  }

  // What every request carries.
  get request() {
    return { state_id: this.state.stateId, edits: this.state.edits };
  }

  edit(edit) {
    const edits = this.state.edits;
    const last = edits.at(-1);
    const continuesLast =
      edit.action === "type" && last?.action === "type" && String(last.address) === String(edit.address);
    this.change({ edits: [...(continuesLast ? edits.slice(0, -1) : edits), edit] });
  }

  change(changes) {
    this.state = { ...this.state, ...changes };
    this.revision += 1;
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(this.state));
      window.onbeforeunload = null;
    } catch {
      // The storage is full, after megabytes were pasted. The browser asks before it leaves the page.
      window.onbeforeunload = (event) => event.preventDefault();
    }
    this.onChange();
  }
}
