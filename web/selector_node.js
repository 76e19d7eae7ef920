// The selector's status: whether the chosen backends work here, and after a run what really ran.

import { awaitingStatus, backendList, backendSummary, setAsideLines } from "./backend_list.js";
import { callCounts } from "./call_counts.js";
import { element, fill, fold, markedLine, note } from "./dom.js";
import { addDisplay, after } from "./node_display.js";
import { resultOf } from "./run_results.js";
import { machine, unwatchMachine, watchMachine } from "./server.js";

const WIDTH = 340;
const RUNS = 0; // the mode of a node that is neither bypassed nor muted
const BACKEND_INPUTS = ["backend", "cross_backend"];

export function setUpSelector(node) {
  const list = element("div.ap-stack.ap-scroll");
  const summary = element("span");
  const allBackends = fold(summary, list); // Made once, so that it stays open.

  const redraw = addDisplay(node, WIDTH, () => {
    const { status } = machine;
    if (status) {
      fill(summary, backendSummary(status));
      fill(list, backendList(status, { described: false }));
    }
    const run = node.mode === RUNS && resultOf(node);
    return [status ? [chosenBackends(node, status), allBackends] : awaitingStatus(), run && lastRun(run)];
  });

  after(node, "onAdded", () => watchMachine(redraw));
  after(node, "onRemoved", () => unwatchMachine(redraw));
  after(node, "onConnectionsChange", redraw);
  for (const widget of node.widgets) {
    if ([...BACKEND_INPUTS, "strict"].includes(widget.name)) after(widget, "callback", redraw);
  }
}

/** One model can feed several samplers, and each reports its own calls. */
export function addRuns(first, second) {
  const calls = { ...first.calls };
  for (const [backend, number] of Object.entries(second.calls)) calls[backend] = (calls[backend] ?? 0) + number;
  return { ...second, calls, notes: [...new Set([...first.notes, ...second.notes])] };
}

function chosenBackends(node, status) {
  const value = (name) => node.widgets.find((widget) => widget.name === name)?.value;
  const linked = (name) => node.inputs.some((input, slot) => input.name === name && node.isInputConnected(slot));
  const chosen = new Set(BACKEND_INPUTS.filter((name) => !linked(name)).map(value));
  const outcome = value("strict") ? "The run will stop." : "Another backend will take its calls.";
  return status.backends
    .filter(({ name }) => chosen.has(name))
    .map(({ name, available, reason, description }) => {
      const title = element("strong", {}, name);
      if (!available) return markedLine("warning", title, " cannot run here", note(reason), note(outcome));
      const setAside = setAsideLines(status, name);
      if (setAside) return markedLine("warning", title, " was set aside", setAside);
      return markedLine("good", title, " works here", note(description));
    });
}

function lastRun(run) {
  return element("div.ap-stack.ap-rule.ap-last-run", {}, element("h3.ap-heading", {}, "Last run"), callCounts(run));
}
