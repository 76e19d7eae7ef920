// What the capture node saved in its last run, or why it saved nothing.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { FROM_CACHE } from "./call_counts.js";
import { fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";
import { inputProblem } from "./input_problem.js";
import { addDisplay, rereadWidgets, whenChanged } from "./node_display.js";
import { everyNode } from "./node_inputs.js";
import { resultOf } from "./run_results.js";
import { oneAtATime } from "./server.js";

const WIDTH = 340;
const BENCHMARK = "AttentionPackBenchmark";

export function setUpCapture(node) {
  const cached = () => Boolean(resultOf(node)?.cached) && note(FROM_CACHE);
  const saved = whenChanged(() => resultOf(node)?.value, view);
  addDisplay(node, WIDTH, inputProblem(node), saved, cached);
}

/** Only the benchmark's list is read again: refreshing every node's takes seconds. */
export const listNewCaptures = oneAtATime(async () => {
  const response = await api.fetchApi(`/object_info/${BENCHMARK}`);
  const { options } = (await response.json())[BENCHMARK].input.required.capture[1];
  const definition = globalThis.LiteGraph.registered_node_types[BENCHMARK].nodeData;
  definition.inputs.capture.options = options; // for nodes that are added later
  for (const node of everyNode(app.graph.rootGraph).filter(({ type }) => type === BENCHMARK)) {
    node.widgets.find(({ name }) => name === "capture").options.values = options;
    rereadWidgets(node);
  }
});

function view(result) {
  if (!result) return note("What a run saves appears here.");
  if (result.error) return markedLine("bad", result.error);
  const { folder, files, problem } = result;
  return [
    files.length > 0 && [
      markedLine("good", `Saved ${format.counted(files.length, "call")}`, note(folder)),
      fold("Files", files.map(note)),
    ],
    problem && markedLine("warning", problem),
  ];
}
