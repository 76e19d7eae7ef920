// The sidebar panel: the two settings, the GPU, the tuning state and the backends.

import { alwaysOnControls, drawAlwaysOn, refreshAlwaysOn } from "./always_on.js";
import { awaitingStatus, backendList, backendSummary } from "./backend_list.js";
import { element, facts, fill, fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";
import { refreshSage, sageControls } from "./sage_switch.js";
import { machine, unwatchMachine, watchMachine } from "./server.js";
import { followTuner, tunerControls } from "./tuner.js";

const machineSections = element("div.ap-sections");
const panel = element(
  "div.ap-root.ap-panel",
  {},
  element("h2", {}, "Attention Pack"),
  section("Always on", alwaysOnControls),
  section("SageAttention", sageControls),
  machineSections,
);

export const sidebarTab = {
  id: "attention-pack",
  type: "custom",
  icon: "pi pi-gauge",
  title: "Attention Pack",
  label: "Attention",
  tooltip: "Attention Pack: GPU, backends and tuning",
  render(parent) {
    if (panel.parentElement === parent) return; // ComfyUI calls this whenever it redraws the sidebar.
    parent.replaceChildren(panel);
    watchMachine(draw, { reread: true });
    draw();
    followTuner();
    refreshAlwaysOn();
    refreshSage();
  },
  destroy() {
    unwatchMachine(draw);
    panel.remove();
  },
};

function draw() {
  const { status } = machine;
  const sections = status && [
    section("GPU", gpuFacts(status)),
    section("Tuning", tuningState(status.tuning), tunerControls),
    section(backendSummary(status), backendList(status, { described: true })),
    ...(status.other_gpus ?? []).map(otherGpu),
  ];
  drawAlwaysOn();
  fill(machineSections, sections ?? element("section.ap-stack", {}, awaitingStatus()));
}

function section(heading, ...children) {
  return element("section.ap-stack", {}, element("h3.ap-heading", {}, heading), children);
}

function otherGpu(status) {
  const backends = fold(backendSummary(status), backendList(status, { described: false }));
  return section(`GPU ${status.device}`, gpuFacts(status), tuningState(status.tuning), backends);
}

function gpuFacts({ gpu, software }) {
  const versions = { PyTorch: software.torch, Triton: software.triton || "not installed" };
  if (gpu.vendor === "none") return [element("strong", {}, "No NVIDIA or AMD GPU is in use"), facts(versions)];
  const card = { Architecture: `${gpu.arch} (${gpu.family} config)`, Driver: software.driver };
  return [element("strong", {}, gpu.name), facts({ ...card, ...versions })];
}

function tuningState({ source, tuned_shapes, tuned_tiles, raced_shapes, kept_trials, unfinished, when }) {
  if ((unfinished || tuned_shapes === 0) && (kept_trials > 0 || tuned_tiles > 0)) {
    const kept = `${format.counted(kept_trials, "trial")} kept, ${format.counted(tuned_tiles, "tile")} chosen.`;
    return markedLine("warning", "Partly tuned", note(`${kept} The tuner goes on from there.`));
  }
  if (source === "tuner") {
    const day = when ? ` on ${new Date(when).toLocaleDateString(undefined, { dateStyle: "medium" })}` : "";
    const found = `${format.counted(tuned_shapes, "shape")} timed, ${format.counted(tuned_tiles, "tile")} chosen.`;
    return markedLine("good", `Tuned${day}`, note(found));
  }
  const basis = {
    shipped: "auto goes by the measurements that ship for this architecture.",
    race: `auto has raced the backends on ${format.counted(raced_shapes, "shape")} of your runs.`,
    none: "auto will race the backends on the first call of each shape.",
  };
  return markedLine("off", "Not tuned yet", note(basis[source]));
}
