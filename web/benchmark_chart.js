// Draws a benchmark report: the backend to pick, then a bar of speed with the error beside it for each backend.

import { callerName } from "./call_counts.js";
import { bar, button, element, facts, fill, fold, markedLine, note, prose } from "./dom.js";
import * as format from "./format.js";
import { downloadLinks } from "./report_files.js";

const REPORT_VERSION = 1;
const PRECISIONS = ["full", "int8", "fp8"];
const AS_CONNECTED = "comfyui";

// A row's field, its label and tooltip, and its format.
const COLUMNS = {
  shapes: [
    ["seconds", "Per call", "Time of one attention call", format.duration],
    ["error", "Error", "Relative error against a float32 reference", format.relativeError],
    ["peak_bytes", "Memory", "Peak GPU memory of one call, beyond its inputs", format.memory],
  ],
  model: [
    ["seconds", "Per step", "Time of one sampling step, after warm-up", format.duration],
    ["error", "Error", "How far the final latent is from sdpa's", format.relativeError],
    ["peak_bytes", "Memory", "Peak GPU memory", format.memory],
    ["attention_share", "Attention", "The share of a step spent in attention", format.share],
  ],
};

export function benchmarkChart(report) {
  if (report.version > REPORT_VERSION) {
    return note("A newer Attention Pack made this report. Update the pack, or press Run to measure again.");
  }
  const unavailable = Object.keys(report.unavailable).length;
  return [
    verdict(report),
    report.remarks?.map(note),
    caseTabs(report),
    report.notes.filter((text) => !text.startsWith(`${AS_CONNECTED} is `)).map(note), // Its row is named in words.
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
  const why = [
    cases.length > 1 && `best across ${cases.length} shapes`,
    winner !== "sdpa" && range && `${range} the speed of sdpa`,
  ];
  return element(
    "div.ap-verdict",
    {},
    element("span", {}, "Pick ", element("strong", {}, winner)),
    element("span.ap-muted", {}, why.filter(Boolean).join(", ")),
  );
}

function caseTabs({ kind, cases, winner, lowest_precision, remarks }) {
  const shown = element("div.ap-stack");
  const tabs = cases.map(({ name, description }, index) => button(name, description, () => select(index)));
  function select(chosen) {
    tabs.forEach((tab, index) => (tab.ariaPressed = String(index === chosen)));
    const { description, rows } = cases[chosen];
    fill(shown, note(description), table(rows, winner, COLUMNS[kind]), !remarks && passedOver(rows, lowest_precision));
  }
  if (cases.length > 0) select(0);
  return [cases.length > 1 && element("div.ap-tabs", {}, tabs), shown];
}

/** Why the longest bar is not the winner's, for a saved report that has no remarks. */
function passedOver(rows, lowestPrecision) {
  const fastest = rows.find((row) => row.rank === 1);
  if (fastest?.backend === AS_CONNECTED) return note("The model is fastest as it is connected, with no selector added.");
  if (PRECISIONS.indexOf(fastest?.precision) <= PRECISIONS.indexOf(lowestPrecision)) return null;
  return note(`${fastest.backend} is fastest, but cannot win while lowest_precision is ${lowestPrecision}.`);
}

function table(rows, winner, allColumns) {
  const columns = allColumns.filter(([field]) => rows.some((row) => Number.isFinite(row[field])));
  const fastest = Math.min(...rows.map((row) => row.seconds).filter((seconds) => seconds > 0));
  const head = element(
    "tr",
    {},
    element("th", {}, "Backend"),
    element("th", { colSpan: 2, title: "A longer bar is faster" }, "Speed against sdpa"),
    columns.map(([, label, title]) => element("th.ap-number", { title }, label)),
  );
  const body = rows.map((row) => {
    const cells = row.status === "ok" ? measuredCells(row, fastest, columns) : refusedCell(row, columns);
    const line = element("tr", {}, nameCell(row), cells);
    line.dataset.backend = row.backend;
    line.classList.toggle("ap-winner", row.backend === winner);
    line.classList.toggle("ap-quantized", row.precision !== "full");
    return line;
  });
  return element("table.ap-chart", {}, element("thead", {}, head), element("tbody", {}, body));
}

function nameCell({ backend, precision, fallbacks, ran, tile, detail }) {
  const others = (ran ?? []).filter((name) => name !== backend);
  return element(
    "th",
    { scope: "row", title: [tile, detail].filter(Boolean).join("\n") },
    backend === AS_CONNECTED ? "As connected" : backend,
    precision !== "full" && element("span.ap-tag", { title: "Trades some precision for speed" }, precision),
    others.length > 0 && element("div.ap-aside", {}, `ran ${ran.map(callerName).join(", ")}`),
    fallbacks > 0 && element("div.ap-aside.ap-warning-text", {}, `${format.counted(fallbacks, "call")} fell back`),
  );
}

function measuredCells(row, fastest, columns) {
  return [
    element("td.ap-bar-cell", {}, bar(fastest / row.seconds)),
    element("td.ap-number.ap-speedup", {}, format.speedup(row.speedup)),
    columns.map(([field, , , text]) => element("td.ap-number", {}, text(row[field]))),
  ];
}

function refusedCell({ status, detail }, columns) {
  const tone = status === "unsupported" ? "muted" : "bad-text";
  const reason = element("div.ap-clamp", { title: detail }, element(`span.ap-${tone}`, {}, status), detail && prose(`: ${detail}`));
  return element("td.ap-muted", { colSpan: 2 + columns.length }, reason);
}

function footer(report) {
  const { created, machine } = report;
  const when = new Date(created).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const gpu = machine.GPU === "none" ? "No GPU" : machine.GPU;
  return element("div.ap-footer", {}, element("span", {}, `${gpu} · ${when}`), downloadLinks(report));
}
