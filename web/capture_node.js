// What the capture node saved in its last run, or why it saved nothing.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";
import { addDisplay, whenChanged } from "./node_display.js";
import { resultOf } from "./run_results.js";

const WIDTH = 340;
const BENCHMARK = "AttentionPackBenchmark";

export function setUpCapture(node) {
  addDisplay(node, WIDTH, whenChanged(() => resultOf(node), view));
}

/** One model can feed several samplers, and each reports its own files. */
export function addCaptures(first, second) {
  return { ...second, files: [...first.files, ...second.files], problem: second.problem ?? first.problem };
}

/** Only the benchmark's list is read again: refreshing every node's takes seconds. */
export async function listNewCaptures() {
  const response = await api.fetchApi(`/object_info/${BENCHMARK}`);
  const { options } = (await response.json())[BENCHMARK].input.required.capture[1];
  const definition = globalThis.LiteGraph.registered_node_types[BENCHMARK].nodeData;
  definition.inputs.capture.options = options; // for nodes that are added later
  const root = app.graph.rootGraph;
  for (const node of [root, ...root.subgraphs.values()].flatMap((graph) => graph.findNodesByType(BENCHMARK))) {
    node.widgets.find(({ name }) => name === "capture").options.values = options;
  }
}

function view(result) {
  if (!result) return note("What a run saves appears here.");
  const { folder, files, problem } = result;
  return [
    files.length > 0 && [
      markedLine("good", `Saved ${format.counted(files.length, "call")}`, note(folder)),
      fold("Files", files.map(note)),
    ],
    problem && markedLine("warning", problem),
  ];
}
