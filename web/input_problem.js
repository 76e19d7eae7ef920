// What is wrong with a node's inputs, in the words that a run would stop with.

import { markedLine } from "./dom.js";
import { redrawDisplays } from "./node_display.js";
import { inputValues } from "./node_inputs.js";
import { resultOf } from "./run_results.js";
import { request } from "./server.js";

const answers = new WeakMap(); // by node
let round = 0;

/** A part for addDisplay. */
export function inputProblem(node) {
  let asked;

  async function ask(question, inputs) {
    const answer = await request("POST", `check/${node.comfyClass}`, inputs).catch(() => ({})); // The run will tell.
    if (question !== asked) return;
    answers.set(node, { inputs, ...answer });
    redrawDisplays();
  }

  return () => {
    const inputs = JSON.stringify(inputValues(node));
    if (`${round} ${inputs}` !== asked) ask((asked = `${round} ${inputs}`), inputs);
    const { problem } = checkOf(node);
    return Boolean(problem) && problem !== resultOf(node)?.value.error && markedLine("bad", problem);
  };
}

/** The server's word on the node's inputs as they are, which is empty until it has answered. */
export function checkOf(node) {
  const answer = answers.get(node);
  return answer?.inputs === JSON.stringify(inputValues(node)) ? answer : {};
}

/** A run may have written the files that an input names. */
export function recheckInputs() {
  round += 1;
  redrawDisplays();
}
