// The switch that offers the pack's kernels under the name sageattention. It shows what the server says.

import { element, fill, markedLine, note } from "./dom.js";
import { oneAtATime, request, storeSetting } from "./server.js";

const ID = "AttentionPack.Sage";

const box = element("input", { type: "checkbox", onchange: () => storeSetting(ID, box.checked).then(refreshSage) });
const details = element("div.ap-stack", { role: "status" });
const label = element("label.ap-switch", {}, box, "Offer the pack's kernels as SageAttention");
export const sageControls = element("div.ap-stack.ap-sage", {}, label, details);

export const refreshSage = oneAtATime(async () => {
  try {
    const state = await request("GET", "sage");
    Object.assign(box, { checked: state.on && !state.installed, disabled: state.installed || Boolean(state.locked) });
    fill(details, standing(state), !state.installed && state.locked && note(state.locked));
  } catch (error) {
    fill(details, markedLine("bad", `Could not read the setting: ${error.message}`));
  }
});

function standing({ on, installed, awaits_restart: awaitsRestart }) {
  if (installed) return note("The real sageattention package is installed, and nodes get that.");
  if (!on) return note("For workflows and nodes that need the sageattention package, which is not installed.");
  if (!awaitsRestart) return markedLine("good", "Nodes that ask for SageAttention get the pack's kernels");
  const why = "Patch Sage Attention works now. WanVideoWrapper and others look for the package only as ComfyUI starts.";
  return markedLine("warning", "Restart ComfyUI to reach every node", note(why));
}
