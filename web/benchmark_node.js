// The benchmark node's chart. The report moves into the node's properties, so that it is saved with the workflow.

import { app } from "../../scripts/app.js";
import { benchmarkChart } from "./benchmark_chart.js";
import { markedLine, note } from "./dom.js";
import { checkOf, inputProblem } from "./input_problem.js";
import { addDisplay, whenChanged } from "./node_display.js";
import { inputMarks } from "./node_inputs.js";
import { resultOf, takeReport } from "./run_results.js";

const PROPERTY = "attention_pack_benchmark";
const WIDTH = 560;
const inputsWhenOpened = new Map(); // by report, for those that hold none

export function setUpBenchmark(node) {
  const chart = whenChanged(() => node.properties[PROPERTY], view);
  addDisplay(node, WIDTH, inputProblem(node), () => takeResult(node), () => standing(node), chart);
}

/** A report goes into the workflow, and a failure is only shown. */
function takeResult(node) {
  const report = takeReport(node);
  if (report && JSON.stringify(report) !== JSON.stringify(node.properties[PROPERTY])) {
    app.canvas.emitBeforeChange();
    node.properties[PROPERTY] = report;
    app.canvas.emitAfterChange();
  }
  const error = resultOf(node)?.value.error;
  return Boolean(error) && markedLine("bad", error, note("That ended the last run."));
}

/** What the reader must know before trusting the chart. */
function standing(node) {
  const report = node.properties[PROPERTY];
  if (!report?.created) return null;
  const changed = changedInputs(node, report);
  const { captures } = checkOf(node);
  if (changed.length === 0 && captures && report.captures && captures !== report.captures) changed.push("its capture files");
  if (changed.length > 0) {
    return markedLine("warning", `Out of date: ${changed.join(", ")} changed since. Press Run to measure again.`);
  }
  const { cached, value } = resultOf(node) ?? {};
  const isKept = Boolean(cached) && value.created === report.created;
  return isKept && note("Nothing changed, so ComfyUI kept this result. Change seed to measure again.");
}

function changedInputs(node, { created, inputs }) {
  const now = inputMarks(node);
  const key = `${node.graph.id}/${node.id}/${created}`;
  if (!inputs && !inputsWhenOpened.has(key)) inputsWhenOpened.set(key, now);
  const then = inputs ?? inputsWhenOpened.get(key);
  return Object.keys({ ...then, ...now }).filter((name) => then[name] !== now[name]);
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
