// The always-on setting, in ComfyUI's settings and in the panel. ComfyUI stores it, and the server reads it from there.

import { app } from "../../scripts/app.js";
import { callCounts } from "./call_counts.js";
import { button, element, fill, markedLine, note } from "./dom.js";
import { machine, request } from "./server.js";
import { toast } from "./toasts.js";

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

// The menu is made once: replaced, it would close under the pointer.
const menu = element("select.ap-select", { ariaLabel: "Backend for every workflow", onchange: () => choose(menu.value) });
const details = element("div.ap-stack", { role: "status" });
export const alwaysOnControls = element("div.ap-stack.ap-always-on", {}, menu, details);

export const alwaysOnSetting = {
  id: ID,
  category: ["Attention Pack", "Always on", "Backend"],
  name: "Attention backend for every workflow",
  tooltip: "Covers models, VAEs and text encoders, with no node. A selector in the workflow wins over it.",
  type: "combo",
  defaultValue: OFF,
  options: () => [OFF, ...(state?.choices ?? [])],
  // This is called as the page loads too, and before ComfyUI has stored a change.
  onChange: () => setTimeout(refreshAlwaysOn, state ? 500 : 0),
};

export async function refreshAlwaysOn() {
  const reading = ++latestReading;
  runSinceAsking = null;
  try {
    const latest = await request("GET", "always_on");
    if (reading < latestReading) return;
    state = { ...latest, last_run: runSinceAsking ?? latest.last_run };
    fill(menu, [OFF, ...state.choices].map((name) => element("option", { value: name }, name)));
    drawAlwaysOn();
  } catch (error) {
    fill(details, markedLine("bad", `Could not read the setting: ${error.message}`));
  }
}

export function showAlwaysOnRun(run) {
  runSinceAsking = run;
  if (!state) return;
  state.last_run = run;
  drawAlwaysOn();
}

async function choose(backend) {
  try {
    await app.extensionManager.setting.set(ID, backend);
  } catch (error) {
    toast("error", "Could not change Always on", error.message);
  }
  await refreshAlwaysOn();
}

export function drawAlwaysOn() {
  if (!state) return;
  const { backend, locked, problem, last_run: run } = state;
  menu.value = backend ?? OFF;
  menu.disabled = Boolean(locked);
  fill(details, problem && markedLine("bad", problem), backend ? inForce(backend) : !locked && offer(), locked && note(locked));
  if (run) details.append(lastRun(run));
}

function offer() {
  const turnOn = button("Turn on with auto", "Use the fastest full-precision backend for each call", () => choose("auto"));
  turnOn.classList.add("ap-primary");
  return [note("Speed up every workflow, with no node and no restart."), element("div", {}, turnOn)];
}

function inForce(backend) {
  const found = machine.status?.backends.find(({ name }) => name === backend);
  if (found && !found.available) {
    return markedLine("warning", `${backend} cannot run here`, note(found.reason), note("Another backend takes its calls."));
  }
  const scope = note("VAEs and text encoders stay at full precision. A selector in the workflow wins over this.");
  return markedLine("good", "On for every workflow", scope);
}

function lastRun({ backend, parts }) {
  const ran = [...PARTS].filter(([part]) => parts[part]);
  return element(
    "div.ap-stack.ap-rule",
    {},
    element("h3.ap-heading", {}, "Last run"),
    note(`With Always on set to ${backend}.`),
    ran.map(([part, title]) => element("div.ap-stack.ap-part", {}, element("span.ap-muted", {}, title), callCounts(parts[part]))),
  );
}
