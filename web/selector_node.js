// The selector's status: whether the chosen backends work here, and after a run what really ran.

import { advancedInputs } from "./advanced_inputs.js";
import { awaitingStatus, backendList, backendSummary, setAsideLines } from "./backend_list.js";
import { callCounts, FROM_CACHE } from "./call_counts.js";
import { element, fill, fold, markedLine, note } from "./dom.js";
import { inputProblem } from "./input_problem.js";
import { addDisplay, after, whenChanged, whenDifferent } from "./node_display.js";
import { inputValue } from "./node_inputs.js";
import { resultOf } from "./run_results.js";
import { machine, unwatchMachine, watchMachine } from "./server.js";
import { placesOf } from "./wiring.js";

const WIDTH = 340;
const COMFYUIS_SELECTOR = "ModelAttentionBackend";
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
    fill(summary, backendSummary(offeredBy(node, status)));
    fill(list, backendList(offeredBy(node, status), { described: false }));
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

/** The selectors for a VAE and a text encoder offer only some of the backends. */
function offeredBy(node, status) {
  const { values } = node.widgets.find(({ name }) => name === "backend").options;
  return {
    backends: status.backends.filter(({ name }) => values.includes(name)),
    set_aside: status.set_aside.filter(({ backend }) => values.includes(backend)),
  };
}

function chosenNames(node) {
  return BACKEND_INPUTS.filter((name) => node.findInputSlot(name) >= 0).map((name) => inputValue(node, name));
}

function chosenBackends(node, status) {
  const names = chosenNames(node);
  return status?.backends.filter(({ name }) => names.includes(name)) ?? [];
}

function forecast(node, status) {
  const idleness = whyIdle(node);
  const outcome = !idleness && note(OUTCOMES.get(inputValue(node, "strict")));
  const lines = chosenBackends(node, status).map(({ name, available, reason, description }) => {
    const title = element("strong", {}, name);
    if (!available) return markedLine("warning", title, " cannot run here", note(reason), outcome);
    const setAside = setAsideLines(status, name);
    if (setAside) return markedLine("warning", title, " was set aside", setAside);
    const fixed = name === "sparse_triton" && inputValue(node, "density") > 0;
    return markedLine("good", title, " works here", note(description), fixed && note("density is set, and overrides max_error."));
  });
  const linked = chosenNames(node).includes(null) && markedLine("off", "The linked backend is known once the workflow runs.");
  return [lines, linked, idleness && markedLine("off", idleness)];
}

function whyIdle(node) {
  const places = placesOf(node);
  if (places.length === 0) return "It is bypassed or muted, and changes nothing.";
  return places.every((place) => isOverruled(place, place)) && "A later node chooses the attention in its place.";
}

/** Whether every way on from `place` leads through a node that wins on all the selector's steps. */
function isOverruled(selector, place, passed = new Set([place])) {
  const passesOn = ({ node }) => node.outputs.some(({ type }) => type === selector.node.outputs[0].type);
  const overruled = (user) =>
    overrules(user, selector) || (!passed.has(user) && passesOn(user) && isOverruled(selector, user, new Set([...passed, user])));
  const { users } = place;
  return users.length > 0 && users.every(overruled);
}

function overrules(later, selector) {
  const steps = ({ inputs }) => ["start_step", "end_step"].map((name) => (inputs.has(name) ? inputs.get(name).value : 0));
  const [[start, end], [laterStart, laterEnd]] = [steps(selector), steps(later)];
  if (later.node.type === COMFYUIS_SELECTOR) return true;
  return later.node.type === selector.node.type && laterStart <= start && laterEnd >= end;
}

function lastRun(node) {
  const { value: run, cached } = resultOf(node) ?? {};
  if (!run) return null;
  return element(
    "div.ap-stack.ap-rule.ap-last-run",
    {},
    element("h3.ap-heading", {}, "Last run"),
    callCounts({ ...run, notes: withoutForecast(run.notes ?? [], node) }),
    cached && note(FROM_CACHE),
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
