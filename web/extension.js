// Registers Attention Pack with ComfyUI's frontend.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { alwaysOnSetting, showAlwaysOnRun } from "./always_on.js";
import { setUpBenchmark } from "./benchmark_node.js";
import { addCaptures, listNewCaptures, setUpCapture } from "./capture_node.js";
import { setUpDoctor } from "./doctor_node.js";
import { element } from "./dom.js";
import { followQueue } from "./jobs.js";
import { holdDisplaysWhileLoading, redrawDisplays } from "./node_display.js";
import { sidebarTab } from "./panel.js";
import { endJob, keepCached, keepResult } from "./run_results.js";
import { addRuns, setUpSelector } from "./selector_node.js";
import { refreshMachine } from "./server.js";
import { toast } from "./toasts.js";
import { followTuner } from "./tuner.js";

// `output` is the key under which the node returns its report.
const NODES = new Map([
  ["AttentionPackSelector", { setUp: setUpSelector }],
  ["AttentionPackVAESelector", { setUp: setUpSelector }],
  ["AttentionPackTextEncoderSelector", { setUp: setUpSelector }],
  ["AttentionPackBenchmark", { setUp: setUpBenchmark, output: "attention_pack_benchmark" }],
  ["AttentionPackCapture", { setUp: setUpCapture }],
  ["AttentionPackDoctor", { setUp: setUpDoctor, output: "attention_pack_doctor" }],
]);

const SELECTORS = new Map([
  ["VAE", "AttentionPackVAESelector"],
  ["text encoder", "AttentionPackTextEncoderSelector"],
]);

// The exceptions whose message is written for the user.
const OUR_ERRORS = /\.(system\.errors|attention_backends\.[\w.]+|nodes\.benchmark_model)\.(UserError|Refused|NoAttention)$/;

const LISTENERS = {
  "attention_pack.always_on": showAlwaysOnRun,

  "attention_pack.guard"({ message }) {
    toast("warn", "Attention Pack guard", message);
    refreshMachine();
  },

  "attention_pack.ran"({ prompt_id, node_id, part, ...run }) {
    const nodeType = SELECTORS.get(part) ?? "AttentionPackSelector";
    keepResult(prompt_id, node_id, nodeType, run, addRuns).then(redrawDisplays);
    refreshMachine();
  },

  "attention_pack.captured"({ prompt_id, node_id, ...result }) {
    keepResult(prompt_id, node_id, "AttentionPackCapture", result, addCaptures).then(redrawDisplays);
    if (result.files.length > 0) listNewCaptures();
  },

  graphChanged: redrawDisplays, // An edit elsewhere can change what arrives over a link.

  execution_cached: ({ prompt_id, nodes }) => keepCached(prompt_id, nodes).then(redrawDisplays),

  execution_success: ({ prompt_id }) => endJob(prompt_id).then(redrawDisplays),

  execution_interrupted({ prompt_id, node_id, node_type }) {
    if (node_type === "AttentionPackBenchmark") showFailure(prompt_id, node_id, node_type, "The benchmark was cancelled.");
  },

  execution_error({ prompt_id, node_id, node_type, exception_type, exception_message }) {
    const error = exception_message.trim();
    // ComfyUI's own notice stays, but hides the reason.
    if (OUR_ERRORS.test(exception_type)) toast("error", "Attention Pack", error, { brief: true });
    if (NODES.has(node_type)) showFailure(prompt_id, node_id, node_type, error);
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

function showFailure(jobId, executionId, nodeType, error) {
  keepResult(jobId, executionId, nodeType, { error }).then(redrawDisplays);
}

app.registerExtension({
  name: "AttentionPack",
  settings: [alwaysOnSetting],

  init() {
    const href = new URL("attention_pack.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
    holdDisplaysWhileLoading();
    followQueue();
  },

  setup() {
    app.extensionManager.registerSidebarTab(sidebarTab);
    for (const [event, listener] of Object.entries(LISTENERS)) {
      api.addEventListener(event, ({ detail }) => listener(detail));
    }
  },

  afterLoadGraph: redrawDisplays, // Newer frontends switch tabs without making the nodes anew.

  nodeCreated(node) {
    NODES.get(node.comfyClass)?.setUp(node);
  },
});
