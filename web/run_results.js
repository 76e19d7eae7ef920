// What each node reported in its last run. It is kept by the browser tab and not by the workflow, so that it outlasts
// undo and a reload, while a shared file never claims that something ran on its reader's machine.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STORAGE_KEY = "attention_pack.results.v1";
const MOST_KEPT = 50;

let results = readStored();
let arrivals = Promise.resolve();

/**
 * Files a result under the workflow that was queued, which may no longer be the one on screen.
 * `combine(earlier, value)` joins two results of one node in one job.
 */
export function keepResult(jobId, executionId, nodeType, value, combine = () => value) {
  const lookUp = workflowOf(jobId);
  arrivals = arrivals.then(async () => {
    const entry = { workflowId: await lookUp, executionId: String(executionId), nodeType, jobId, value };
    if (!entry.workflowId) return; // A script queued it, so its node ids are not ours.
    const earlier = results.find((kept) => place(kept) === place(entry));
    if (earlier?.jobId === jobId) entry.value = combine(earlier.value, value);
    store([...results.filter((kept) => kept !== earlier), entry].slice(-MOST_KEPT));
  });
  return arrivals;
}

export function resultOf(node) {
  return results.findLast((entry) => belongsTo(entry, node))?.value;
}

export function forgetResult(node) {
  store(results.filter((entry) => !belongsTo(entry, node)));
}

function place({ workflowId, executionId, nodeType }) {
  return `${workflowId}/${executionId}/${nodeType}`;
}

/** An execution id is "7", or "3:7" for node 7 inside subgraph node 3. */
function belongsTo({ workflowId, executionId, nodeType }, node) {
  const root = node.graph?.rootGraph;
  if (root?.id !== workflowId || node.comfyClass !== nodeType) return false;
  const path = executionId.split(":");
  const last = path.pop();
  const graph = path.reduce((parent, step) => parent?.getNodeById(step)?.subgraph, root);
  return graph === node.graph && last === String(node.id);
}

async function workflowOf(jobId) {
  try {
    const response = await api.fetchApi(`/jobs/${encodeURIComponent(jobId)}`);
    if (response.ok) return (await response.json()).workflow_id;
  } catch {
    // Without the server's word, the workflow on screen is the best guess.
  }
  return app.graph.rootGraph.id;
}

function readStored() {
  try {
    return [...JSON.parse(sessionStorage.getItem(STORAGE_KEY))];
  } catch {
    return [];
  }
}

function store(entries) {
  results = entries;
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(entries));
  } catch {
    // Storage is full or switched off: the results last until the page is reloaded.
  }
}
