// Registers Attention Pack with ComfyUI's frontend.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { alwaysOnSetting, refreshAlwaysOnIfShown, showAlwaysOnRun } from "./always_on.js";
import { setUpBenchmark } from "./benchmark_node.js";
import { showBusy } from "./busy.js";
import { listNewCaptures, setUpCapture } from "./capture_node.js";
import { setUpDoctor } from "./doctor_node.js";
import { element } from "./dom.js";
import { recheckInputs } from "./input_problem.js";
import { followQueue } from "./jobs.js";
import { holdDisplaysWhileLoading, redrawDisplays } from "./node_display.js";
import { sidebarTab } from "./panel.js";
import { catchUp, keepResults } from "./run_results.js";
import { refreshSage, sageControls } from "./sage_switch.js";
import { setUpSelector } from "./selector_node.js";
import { refreshMachine } from "./server.js";
import { toast } from "./toasts.js";
import { followTuner } from "./tuner.js";

const SET_UPS = new Map([
  ["AttentionPackSelector", setUpSelector],
  ["AttentionPackVAESelector", setUpSelector],
  ["AttentionPackTextEncoderSelector", setUpSelector],
  ["AttentionPackBenchmark", setUpBenchmark],
  ["AttentionPackCapture", setUpCapture],
  ["AttentionPackDoctor", setUpDoctor],
]);

// The exceptions whose message is written for the user.
const OUR_ERRORS = /\.(system|attention_backends|nodes)\.[\w.]+\.(UserError|Refused|Mishandled|NoAttention)$/;

const LISTENERS = {
  "attention_pack.always_on": showAlwaysOnRun,

  "attention_pack.guard"({ message }) {
    toast("warn", "Attention Pack guard", message);
    refreshMachine();
  },

  "attention_pack.busy": ({ message }) => showBusy(message),

  "attention_pack.ran": refreshMachine,

  "attention_pack.captured"({ files }) {
    if (files.length > 0) listNewCaptures();
  },

  "attention_pack.results"(results) {
    keepResults(results).then(redrawDisplays);
    if (!results.ended) return;
    refreshAlwaysOnIfShown();
    refreshMachine();
    recheckInputs();
  },

  graphChanged: redrawDisplays, // An edit elsewhere can change what arrives over a link.

  execution_start: refreshAlwaysOnIfShown,

  execution_error({ exception_type, exception_message }) {
    // ComfyUI's own notice stays, but hides the reason.
    if (OUR_ERRORS.test(exception_type)) toast("error", "Attention Pack", exception_message.trim(), { brief: true });
  },

  reconnected() {
    showBusy(null);
    refreshMachine();
    refreshSettings();
    followTuner();
    showMissedResults();
  },
};

function refreshSettings() {
  refreshAlwaysOnIfShown();
  if (sageControls.isConnected) refreshSage();
}

function showMissedResults() {
  catchUp().then(redrawDisplays, redrawDisplays); // ComfyUI itself tells the user if it has lost its server.
}

app.registerExtension({
  name: "AttentionPack",
  settings: [alwaysOnSetting],

  init() {
    const href = new URL("attention_pack.css", import.meta.url).href;
    globalThis.document.head.append(element("link", { rel: "stylesheet", href }));
    holdDisplaysWhileLoading();
    followQueue();
  },

  setup() {
    app.extensionManager.registerSidebarTab(sidebarTab);
    for (const [event, listener] of Object.entries(LISTENERS)) {
      api.addEventListener(event, ({ detail }) => listener(detail));
    }
    addEventListener("focus", refreshSettings); // Another tab may have changed them.
    showMissedResults();
    api.addEventListener("status", showMissedResults, { once: true }); // The socket may not be open yet.
  },

  afterLoadGraph: redrawDisplays, // Newer frontends switch tabs without making the nodes anew.

  nodeCreated(node) {
    SET_UPS.get(node.comfyClass)?.(node);
  },
});
