// The always-on setting, in ComfyUI's settings and in the panel. Both show what the server says, and not the page's own
// copy of the settings, which knows nothing of other tabs or of ATTENTION_PACK_DEFAULT.

import { setAsideLines } from "./backend_list.js";
import { callCounts, FROM_CACHE } from "./call_counts.js";
import { button, element, fill, markedLine, note } from "./dom.js";
import { machine, request, storeSetting } from "./server.js";

const ID = "AttentionPack.AlwaysOn";
const OFF = "off";
const PARTS = new Map([
  ["text encoder", "Text encoder"],
  ["model", "Model"],
  ["VAE", "VAE"],
]);

let state = null;
let latestReading = 0;
let runSinceAsking = null; // A run's events can overtake the answer to a reading.

// The menus are made once: replaced, they would close under the pointer.
const menus = [backendMenu(), backendMenu()];
const details = element("div.ap-stack", { role: "status" });
const lock = note("");
const inSettings = element("div.ap-root.ap-stack.ap-setting", {}, menus[1], lock);
export const alwaysOnControls = element("div.ap-stack.ap-always-on", {}, menus[0], details);

export const alwaysOnSetting = {
  id: ID,
  category: ["Attention Pack", "Always on", "Backend"],
  name: "Attention backend for every workflow",
  tooltip: "Covers models, VAEs, text encoders and other packs' samplers. A selector in the workflow wins over it.",
  defaultValue: OFF,
  type() {
    refreshAlwaysOn();
    return inSettings;
  },
};

export async function refreshAlwaysOn() {
  const reading = ++latestReading;
  runSinceAsking = null;
  try {
    const latest = await request("GET", "always_on");
    if (reading < latestReading) return;
    const options = () => [OFF, ...latest.choices].map((name) => element("option", { value: name }, name));
    if (!state) for (const menu of menus) fill(menu, options());
    state = { ...latest, last_run: runSinceAsking ?? latest.last_run };
    drawAlwaysOn();
  } catch (error) {
    fill(details, markedLine("bad", `Could not read the setting: ${error.message}`));
  }
}

export function refreshAlwaysOnIfShown() {
  if (menus.some((menu) => menu.isConnected)) refreshAlwaysOn();
}

export function showAlwaysOnRun(run) {
  runSinceAsking = run;
  if (!state) return;
  state.last_run = run;
  drawAlwaysOn();
}

function backendMenu() {
  const onchange = ({ target }) => choose(target.value);
  return element("select.ap-select", { ariaLabel: "Backend for every workflow", onchange });
}

function choose(backend) {
  storeSetting(ID, backend).then(refreshAlwaysOn);
}

export function drawAlwaysOn() {
  if (!state) return;
  const { backend, locked, problem, last_run: run } = state;
  for (const menu of menus) Object.assign(menu, { value: backend ?? OFF, disabled: Boolean(locked) });
  fill(lock, locked);
  fill(details, problem && markedLine("bad", problem), backend ? inForce(backend) : !locked && offer(), locked && note(locked));
  if (run) details.append(lastRun(run));
}

function offer() {
  if (!state.quantized_by) {
    const title = "Use the fastest full-precision backend for each call";
    return [note("Speed up every workflow, with no node and no restart."), choice("Turn on with auto", title, "auto")];
  }
  return [
    note("ComfyUI was started with INT8 attention. This races it against the other backends, and guards it."),
    choice("Turn on with auto_quantized", "Use the fastest backend for each call, INT8 included", "auto_quantized"),
  ];
}

function choice(label, title, backend) {
  const chosen = button(label, title, () => choose(backend));
  chosen.classList.add("ap-primary");
  return element("div", {}, chosen);
}

function inForce(backend) {
  const found = machine.status?.backends.find(({ name }) => name === backend);
  if (found && !found.available) {
    return markedLine("warning", `${backend} cannot run here`, note(found.reason), note("Another backend takes its calls."));
  }
  const setAside = found && setAsideLines(machine.status, backend);
  if (setAside) return markedLine("warning", `${backend} was set aside`, setAside);
  if (state.quantized_by && found?.precision === "full") {
    const why = note(`ComfyUI was started with INT8 attention, and ${backend} replaces that with full precision.`);
    const better = !state.locked && choice("Use auto_quantized", "Let the INT8 backends compete", "auto_quantized");
    return [markedLine("warning", "On, and may be slower than off", why), better];
  }
  const scope = note("VAEs and text encoders stay at full precision. A selector in the workflow wins over this.");
  return markedLine("good", "On for every workflow", scope);
}

function lastRun({ backend, parts }) {
  const ran = Object.entries(parts).map(([name, part]) => {
    const title = element("span.ap-muted", {}, PARTS.get(name) ?? name);
    return element("div.ap-stack.ap-part", {}, title, callCounts(part));
  });
  const nothing = "No attention call came to it. The workflow made none, or its selectors or its nodes' own kernels took them.";
  return element(
    "div.ap-stack.ap-rule",
    {},
    element("h3.ap-heading", {}, state.running ? "This run" : "Last run"),
    note(`With Always on set to ${backend}.`),
    ran.length > 0 ? ran : !state.running && note(nothing),
    ran.length > 0 && Object.values(parts).every(({ cached }) => cached) && note(FROM_CACHE),
  );
}
