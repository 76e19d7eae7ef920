// What the capture node saved in its last run, or why it saved nothing.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";
import { inputProblem } from "./input_problem.js";
import { addDisplay, whenChanged } from "./node_display.js";
import { everyNode } from "./node_inputs.js";
import { didNotRunAgain, resultOf } from "./run_results.js";
import { oneAtATime } from "./server.js";

const WIDTH = 340;
const BENCHMARK = "AttentionPackBenchmark";

export function setUpCapture(node) {
  const cached = () => Boolean(didNotRunAgain(node)) && note("Nothing changed, so the last run did not sample again.");
  const saved = whenChanged(() => node.mode === globalThis.LiteGraph.ALWAYS && resultOf(node), view);
  addDisplay(node, WIDTH, inputProblem(node), saved, cached);
}

/** One model can feed several samplers, and each reports its own files. */
export function addCaptures(first, second) {
  return { ...second, files: [...first.files, ...second.files], problem: second.problem ?? first.problem };
}

/** Only the benchmark's list is read again: refreshing every node's takes seconds. */
export const listNewCaptures = oneAtATime(async () => {
  const response = await api.fetchApi(`/object_info/${BENCHMARK}`);
  const { options } = (await response.json())[BENCHMARK].input.required.capture[1];
  const definition = globalThis.LiteGraph.registered_node_types[BENCHMARK].nodeData;
  definition.inputs.capture.options = options; // for nodes that are added later
  for (const node of everyNode(app.graph.rootGraph).filter(({ type }) => type === BENCHMARK)) {
    node.widgets.find(({ name }) => name === "capture").options.values = options;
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
