// Which open workflow each job was queued from. Copies of a file share their workflow id, so the id cannot tell.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { everyNode, inputMarks } from "./node_inputs.js";
import { tabList } from "./tab_list.js";

const BENCHMARK = "AttentionPackBenchmark";
const jobs = tabList("attention_pack.jobs.v1", 200);
const workflows = new Map(); // by job, since saving or renaming changes a workflow's path
let queueing = Promise.resolve();

export function followQueue() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const workflow = app.extensionManager.workflow.activeWorkflow;
    const root = app.graph.rootGraph;
    const benchmarks = everyNode(root).filter(({ type }) => type === BENCHMARK);
    const inputs = Object.fromEntries(benchmarks.map((node) => [placeOf(node), inputMarks(node)]));
    const job = { workflowId: root.id, path: workflow?.path, inputs };
    const answer = queuePrompt.apply(this, args);
    const kept = answer.then(({ prompt_id: id }) => {
      workflows.set(id, workflow);
      jobs.store([...jobs.items, { id, ...job }]);
    });
    queueing = Promise.allSettled([queueing, kept]);
    return answer;
  };
  addEventListener("pagehide", () => jobs.store(jobs.items.map((job) => ({ ...job, path: pathOf(job.id) }))));
}

/** Undefined for a job that a script queued. */
export async function workflowIdOf(jobId) {
  await queueing; // A job's first events can overtake the answer to its request.
  if (find(jobId)) return find(jobId).workflowId;
  try {
    const response = await api.fetchApi(`/jobs/${encodeURIComponent(jobId)}`);
    if (response.ok) return (await response.json()).workflow_id;
  } catch {
    // Without the server's word, the workflow on screen is the best guess.
  }
  return app.graph.rootGraph.id;
}

/** Undefined for a job that this tab did not queue. */
export function pathOf(jobId) {
  return workflows.get(jobId)?.path ?? find(jobId)?.path;
}

export function queuedInputs(jobId, node) {
  return find(jobId)?.inputs[placeOf(node)];
}

function find(jobId) {
  return jobs.items.find(({ id }) => id === jobId);
}

function placeOf({ graph, id }) {
  return `${graph.isRootGraph ? "" : graph.id}/${id}`;
}
