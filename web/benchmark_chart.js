// Draws a benchmark report: the backend to pick, then a bar of speed with the error beside it for each backend.

import { api } from "../../scripts/api.js";
import { bar, button, element, facts, fill, fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";

const REPORT_VERSION = 1;

const COLUMNS = {
  shapes: [
    ["Per call", "Time of one attention call", (row) => format.duration(row.seconds)],
    ["Error", "Relative error against a float32 reference", (row) => format.relativeError(row.error)],
  ],
  model: [
    ["Per step", "Time of one sampling step, after warm-up", (row) => format.duration(row.seconds)],
    ["Error", "How far the final latent is from sdpa's", (row) => format.relativeError(row.error)],
    ["Memory", "Peak GPU memory", (row) => format.memory(row.peak_bytes)],
    ["Attention", "The share of a step spent in attention", (row) => format.share(row.attention_share)],
  ],
};

export function benchmarkChart(report) {
  if (report.version > REPORT_VERSION) {
    return note("A newer Attention Pack made this report. Update the pack, or press Run to measure again.");
  }
  const unavailable = Object.keys(report.unavailable).length;
  return [
    verdict(report),
    caseTabs(report),
    report.notes.map(note),
    unavailable > 0 && fold(`${format.counted(unavailable, "backend")} could not run`, facts(report.unavailable)),
    fold("Machine", facts(report.machine)),
    footer(report),
  ];
}

function verdict({ winner, cases }) {
  if (!winner) return markedLine("bad", "No backend gave a correct result. Each row says why.");
  const gains = cases
    .map(({ rows }) => rows.find((row) => row.backend === winner)?.speedup)
    .filter(Number.isFinite)
    .sort((a, b) => a - b)
    .map(format.speedup);
  const range = [...new Set([gains[0], gains.at(-1)])].join(" to ");
  const why = winner === "sdpa" || !gains.length ? "" : `${range} the speed of sdpa`;
  return element(
    "div.ap-verdict",
    {},
    element("span", {}, "Pick ", element("strong", {}, winner)),
    element("span.ap-muted", {}, why),
  );
}

function caseTabs({ kind, cases }) {
  const shown = element("div.ap-stack");
  const tabs = cases.map(({ name, description }, index) => button(name, description, () => select(index)));
  function select(chosen) {
    tabs.forEach((tab, index) => (tab.ariaPressed = String(index === chosen)));
    fill(shown, note(cases[chosen].description), table(cases[chosen], COLUMNS[kind]));
  }
  if (cases.length > 0) select(0);
  return [cases.length > 1 && element("div.ap-tabs", {}, tabs), shown];
}

function table({ rows, winner }, columns) {
  const fastest = Math.min(...rows.map((row) => row.seconds).filter((seconds) => seconds > 0));
  const head = element(
    "tr",
    {},
    element("th", {}, "Backend"),
    element("th", { colSpan: 2, title: "A longer bar is faster" }, "Speed against sdpa"),
    columns.map(([label, title]) => element("th.ap-number", { title }, label)),
  );
  const body = rows.map((row) => {
    const cells = row.status === "ok" ? measuredCells(row, fastest, columns) : refusedCell(row, columns);
    const line = element("tr", {}, nameCell(row), cells);
    line.classList.toggle("ap-winner", row.backend === winner);
    line.classList.toggle("ap-quantized", row.precision !== "full");
    return line;
  });
  return element("table.ap-chart", {}, element("thead", {}, head), element("tbody", {}, body));
}

function nameCell({ backend, precision, fallbacks, ran }) {
  const others = (ran ?? []).filter((name) => name !== backend);
  return element(
    "th",
    { scope: "row" },
    backend,
    precision !== "full" && element("span.ap-tag", { title: "Quantised: trades some precision for speed" }, precision),
    others.length > 0 && element("div.ap-aside", {}, `ran ${ran.join(", ")}`),
    fallbacks > 0 && element("div.ap-aside.ap-warning-text", {}, `${format.counted(fallbacks, "call")} fell back`),
  );
}

function measuredCells(row, fastest, columns) {
  return [
    element("td.ap-bar-cell", {}, bar(fastest / row.seconds)),
    element("td.ap-number.ap-speedup", {}, format.speedup(row.speedup)),
    columns.map(([, , text]) => element("td.ap-number", {}, text(row))),
  ];
}

function refusedCell({ status, detail }, columns) {
  const tone = status === "unsupported" ? "muted" : "bad-text";
  const reason = element("div.ap-clamp", { title: detail }, element(`span.ap-${tone}`, {}, status), detail && `: ${detail}`);
  return element("td.ap-muted", { colSpan: 2 + columns.length }, reason);
}

function footer({ created, machine, files }) {
  const when = new Date(created).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const links = (files ?? []).map(({ filename, subfolder }) => {
    const href = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type: "output" })}`);
    return element("a", { href, download: filename, title: filename }, filename.endsWith(".md") ? "Markdown" : "JSON");
  });
  return element("div.ap-footer", {}, element("span", {}, [machine.GPU, when].filter(Boolean).join(" · ")), links);
}
