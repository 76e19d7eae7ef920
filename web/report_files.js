// Downloads of a benchmark's report. A chart travels with its workflow, and its files stay behind.

import { api } from "../../scripts/api.js";
import { element } from "./dom.js";
import { toast } from "./toasts.js";

export function downloadLinks({ files, remarks: _remarks, inputs: _inputs, captures: _captures, ...report }) {
  const named = (suffix) => files?.find(({ filename }) => filename.endsWith(suffix));
  const [json, markdown] = [named(".json"), named(".md")];
  return [
    link("JSON", json?.filename ?? "benchmark.json", () => JSON.stringify(report, null, 2)),
    json && markdown && link("Markdown", markdown.filename, () => savedMarkdown(json, markdown, report)),
  ];
}

/** The output folder numbers its files, so a file of that name may be another report. */
async function savedMarkdown(json, markdown, { created, cases }) {
  const saved = await (await output(json)).json();
  if (saved.created !== created || JSON.stringify(saved.cases) !== JSON.stringify(cases)) {
    throw new Error(`${json.filename} in the output folder is another report.`);
  }
  return (await output(markdown)).blob();
}

async function output({ filename, subfolder }) {
  const query = new URLSearchParams({ filename, subfolder, type: "output" });
  const response = await api.fetchApi(`/view?${query}`, { cache: "no-store" });
  if (!response.ok) throw new Error(`${filename} is not in the output folder.`);
  return response;
}

function link(label, filename, read) {
  async function onclick() {
    try {
      const href = URL.createObjectURL(new Blob([await read()]));
      element("a", { href, download: filename }).click();
      URL.revokeObjectURL(href);
    } catch (error) {
      const detail = `${error.message} JSON has this chart's figures, and Run measures again.`;
      toast("error", `Could not download the ${label}`, detail, { brief: true });
    }
  }
  return element("button.ap-link", { type: "button", title: `Download ${filename}`, onclick }, label);
}
