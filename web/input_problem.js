// What is wrong with a node's inputs, in the words that a run would stop with.

import { markedLine } from "./dom.js";
import { redrawDisplays } from "./node_display.js";
import { inputValues } from "./node_inputs.js";
import { resultOf } from "./run_results.js";
import { request } from "./server.js";

/** A part for addDisplay. */
export function inputProblem(node) {
  let asked;
  let problem = null;

  async function ask(inputs) {
    const answer = await request("POST", `check/${node.comfyClass}`, inputs).catch(() => ({})); // The run will tell.
    if (inputs !== asked || !answer.problem) return;
    problem = answer.problem;
    redrawDisplays();
  }

  return () => {
    const inputs = JSON.stringify(inputValues(node));
    if (inputs !== asked) {
      [asked, problem] = [inputs, null];
      ask(inputs);
    }
    return Boolean(problem) && problem !== resultOf(node)?.error && markedLine("bad", problem);
  };
}
