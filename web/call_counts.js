// How many attention calls each backend took in a run, and the notes on them.

import { bar, element, markedLine, note } from "./dom.js";
import * as format from "./format.js";

const CALLERS = new Map([
  ["comfyui", "ComfyUI's own attention"],
  ["another node", "Another node's attention"],
  ["checkpoint", "The checkpoint's own choice"],
]);

export const FROM_CACHE = "ComfyUI had this result in its cache, and did not run it again.";

export function callerName(backend) {
  return CALLERS.get(backend) ?? backend;
}

export function callCounts({ calls = {}, notes = [], finished, error, sparse = [], receipt }) {
  const counts = Object.entries(calls).sort(([, a], [, b]) => b - a);
  const total = counts.reduce((sum, [, number]) => sum + number, 0);
  const lines = counts.map(([backend, number]) =>
    element(
      "div",
      {},
      element(
        "div.ap-spread",
        {},
        element("strong", {}, callerName(backend)),
        element("span.ap-number", {}, format.counted(number, "call")),
      ),
      bar(number / total),
    ),
  );
  const ending = error ? markedLine("bad", error) : finished === false && markedLine("warning", "Stopped before its end");
  const sparsities = sparse.map(({ text }) => element("div.ap-sparse", {}, text));
  return [ending, lines, sparsities, notes.map(note), receipt && element("div.ap-receipt", {}, receipt.text)];
}
