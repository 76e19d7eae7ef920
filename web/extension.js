// Registers Attention Pack with ComfyUI's frontend.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { setUpBenchmark } from "./benchmark_node.js";
import { setUpDoctor } from "./doctor_node.js";
import { element } from "./dom.js";
import { redrawDisplays } from "./node_display.js";
import { sidebarTab } from "./panel.js";
import { keepResult } from "./run_results.js";
import { addRuns, setUpSelector } from "./selector_node.js";
import { refreshMachine } from "./server.js";
import { toast } from "./toasts.js";
import { followTuner } from "./tuner.js";

// `output` is the key under which the node returns its report.
const NODES = new Map([
  ["AttentionPackSelector", { setUp: setUpSelector }],
  ["AttentionPackBenchmark", { setUp: setUpBenchmark, output: "attention_pack_benchmark" }],
  ["AttentionPackDoctor", { setUp: setUpDoctor, output: "attention_pack_doctor" }],
]);

const LISTENERS = {
  "attention_pack.guard"({ message }) {
    toast("warn", "Attention Pack guard", message);
    refreshMachine();
  },

  "attention_pack.ran"({ prompt_id, node_id, calls, notes }) {
    keepResult(prompt_id, node_id, "AttentionPackSelector", { calls, notes }, addRuns).then(redrawDisplays);
    refreshMachine();
  },

  executed({ prompt_id, node, display_node, output }) {
    for (const [nodeType, { output: key }] of NODES) {
      const report = output?.[key]?.at(-1);
      if (report) keepResult(prompt_id, display_node ?? node, nodeType, report).then(redrawDisplays);
    }
  },

  reconnected() {
    refreshMachine();
    followTuner();
  },
};

app.registerExtension({
  name: "AttentionPack",

  init() {
    const href = new URL("attention_pack.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
  },

  setup() {
    app.extensionManager.registerSidebarTab(sidebarTab);
    for (const [event, listener] of Object.entries(LISTENERS)) {
      api.addEventListener(event, ({ detail }) => listener(detail));
    }
  },

  nodeCreated(node) {
    NODES.get(node.comfyClass)?.setUp(node);
  },
});
