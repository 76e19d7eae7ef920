// The benchmark node's chart. The report moves into the node's properties, so that it is saved with the workflow.

import { app } from "../../scripts/app.js";
import { benchmarkChart } from "./benchmark_chart.js";
import { note } from "./dom.js";
import { addDisplay, whenChanged } from "./node_display.js";
import { forgetResult, resultOf } from "./run_results.js";

const PROPERTY = "attention_pack_benchmark";
const WIDTH = 560;

export function setUpBenchmark(node) {
  addDisplay(node, WIDTH, whenChanged(() => latestReport(node), view));
}

function latestReport(node) {
  const fresh = resultOf(node);
  if (fresh) {
    forgetResult(node);
    app.canvas.emitBeforeChange();
    node.properties[PROPERTY] = fresh;
    app.canvas.emitAfterChange();
  }
  return node.properties[PROPERTY];
}

function view(report) {
  if (!report) return note("Press Run. The chart of speed and error appears here.");
  try {
    return benchmarkChart(report);
  } catch {
    // A workflow file can hold anything, and must still open.
    return note("The report saved in this workflow is damaged. Press Run to measure again.");
  }
}
