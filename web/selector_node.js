// The selector's status: whether the chosen backends work here, and after a run what really ran.

import { advancedInputs } from "./advanced_inputs.js";
import { awaitingStatus, backendList, backendSummary, setAsideLines } from "./backend_list.js";
import { callCounts } from "./call_counts.js";
import { element, fill, fold, markedLine, note } from "./dom.js";
import { inputProblem } from "./input_problem.js";
import { addDisplay, after, whenChanged, whenDifferent } from "./node_display.js";
import { inputValue } from "./node_inputs.js";
import { didNotRunAgain, resultOf } from "./run_results.js";
import { machine, unwatchMachine, watchMachine } from "./server.js";

const WIDTH = 340;
const RUNS = 0; // the mode of a node that is neither bypassed nor muted
const BACKEND_INPUTS = ["backend", "cross_backend"];
// By the value of strict.
const OUTCOMES = new Map([
  [true, "The run will stop."],
  [false, "Another backend will take its calls."],
  [null, "With strict the run will stop. Without it, another backend will take its calls."],
]);

export function setUpSelector(node) {
  const list = element("div.ap-stack.ap-scroll");
  const summary = element("span");
  const allBackends = fold(summary, list); // Made once, so that it stays open.
  const everyBackend = (status) => {
    if (!status) return null;
    fill(summary, backendSummary(status));
    fill(list, backendList(status, { described: false }));
    return allBackends;
  };

  const redraw = addDisplay(
    node,
    WIDTH,
    whenDifferent(advancedInputs(node)),
    inputProblem(node),
    whenDifferent(() => (machine.status ? forecast(node, machine.status) : awaitingStatus())),
    whenChanged(() => machine.status, everyBackend),
    whenDifferent(() => lastRun(node)),
  );
  after(node, "onAdded", () => watchMachine(redraw));
  after(node, "onRemoved", () => unwatchMachine(redraw));
}

/** One model can feed several samplers, and each reports its own calls. */
export function addRuns(first, second) {
  const calls = { ...first.calls };
  for (const [backend, number] of Object.entries(second.calls)) calls[backend] = (calls[backend] ?? 0) + number;
  return { ...second, calls, notes: [...new Set([...first.notes, ...second.notes])] };
}

function chosenNames(node) {
  return BACKEND_INPUTS.filter((name) => node.findInputSlot(name) >= 0).map((name) => inputValue(node, name));
}

function chosenBackends(node, status) {
  const names = chosenNames(node);
  return status?.backends.filter(({ name }) => names.includes(name)) ?? [];
}

function forecast(node, status) {
  const outcome = OUTCOMES.get(inputValue(node, "strict"));
  const lines = chosenBackends(node, status).map(({ name, available, reason, description }) => {
    const title = element("strong", {}, name);
    if (!available) return markedLine("warning", title, " cannot run here", note(reason), note(outcome));
    const setAside = setAsideLines(status, name);
    if (setAside) return markedLine("warning", title, " was set aside", setAside);
    return markedLine("good", title, " works here", note(description));
  });
  return [lines, chosenNames(node).includes(null) && markedLine("off", "The linked backend is known once the workflow runs.")];
}

function lastRun(node) {
  const run = node.mode === RUNS && resultOf(node);
  if (!run) return null;
  return element(
    "div.ap-stack.ap-rule.ap-last-run",
    {},
    element("h3.ap-heading", {}, "Last run"),
    callCounts({ ...run, notes: withoutForecast(run.notes ?? [], node) }),
    didNotRunAgain(node) && note("Nothing has changed since, so ComfyUI did not run it again."),
  );
}

/** A reason that stands above is not given a second time. */
function withoutForecast(notes, node) {
  const reasons = chosenBackends(node, machine.status).map(({ reason }) => reason);
  return notes.map((text) => {
    const [, fallback, why] = text.match(/^(\S+ falls back to \S+): (.*)$/s) ?? [];
    return reasons.some((reason) => reason && why?.includes(reason)) ? `${fallback}.` : text;
  });
}
