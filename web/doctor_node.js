// The doctor's report: faults first, each with the commands that fix it.

import { copyButton } from "./clipboard.js";
import { element, facts, fold, markedLine, note, prose } from "./dom.js";
import * as format from "./format.js";
import { addDisplay, whenChanged } from "./node_display.js";
import { resultOf } from "./run_results.js";

const WIDTH = 520;
const FINDING_TONES = { error: "bad", warning: "warning", note: "off" };
const BACKEND_TONES = { works: "good", unavailable: "off", failed: "bad" };

export function setUpDoctor(node) {
  addDisplay(node, WIDTH, whenChanged(() => resultOf(node)?.value, view));
}

function view(report) {
  if (!report) return note("Press Run. The report on this machine appears here.");
  if (report.error) return markedLine("bad", report.error);
  const { findings, backends, text } = report;
  const working = backends.filter(({ status }) => status === "works").length;
  return [
    element("div.ap-spread", {}, verdict(findings), copyButton("Copy report", text)),
    element(
      "div.ap-stack.ap-scroll",
      {},
      findings.map(finding),
      element("div.ap-rule", {}, facts(report.facts)),
      backends.length > 0 && fold(`${working} of ${backends.length} backends passed a real call`, backends.map(proof)),
    ),
  ];
}

function verdict(findings) {
  const counts = Object.entries({ error: "fault", warning: "warning" })
    .map(([severity, noun]) => [findings.filter((found) => found.severity === severity).length, noun])
    .filter(([number]) => number > 0)
    .map(([number, noun]) => format.counted(number, noun));
  return element("strong.ap-verdict", {}, counts.join(", ") || "No faults found");
}

function finding({ severity, title, evidence, cause, fix, commands }) {
  const body = element(
    "div.ap-stack",
    {},
    element("div", {}, element("strong", {}, prose(title)), evidence && element("p.ap-note.ap-lines", {}, evidence)),
    cause && element("p", {}, prose(cause)),
    fix && element("p", {}, prose(fix)),
    commands.map((command) => element("div.ap-command", {}, element("code", {}, command), copyButton("Copy", command))),
  );
  return markedLine(FINDING_TONES[severity], body);
}

function proof({ name, status, detail }) {
  return markedLine(BACKEND_TONES[status], name, note(detail));
}
