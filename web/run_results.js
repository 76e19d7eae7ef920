// What each node reported in its last run. It is kept by the browser tab and not by the workflow, so that it outlasts
// undo and a reload, while a shared file never claims that something ran on its reader's machine.

import { app } from "../../scripts/app.js";
import { pathOf, queuedInputs, workflowIdOf } from "./jobs.js";
import { oneAtATime } from "./server.js";
import { tabList } from "./tab_list.js";

const results = tabList("attention_pack.results.v1", 50);
let cached = { ids: [] }; // the nodes that the latest job took from ComfyUI's cache

/**
 * Files a result under the workflow that was queued, which may no longer be the one on screen.
 * `combine(earlier, value)` joins two results of one node in one job.
 */
export function keepResult(jobId, executionId, nodeType, value, combine = () => value) {
  return inTurn(jobId, (workflowId) => {
    const entry = { workflowId, executionId: String(executionId), nodeType, jobId, value };
    const earlier = results.items.find((kept) => place(kept) === place(entry));
    if (earlier?.jobId === jobId) entry.value = combine(earlier.value, value);
    results.store([...results.items.filter((kept) => kept !== earlier), entry]);
  });
}

export function keepCached(jobId, executionIds) {
  return inTurn(jobId, (workflowId) => (cached = { jobId, workflowId, ids: executionIds }));
}

export function endJob(jobId) {
  return inTurn(jobId, () => (cached.ended ||= cached.jobId === jobId));
}

export function resultOf(node) {
  return entryOf(node)?.value;
}

/** The node's inputs when its result was asked for. */
export function inputsOfResult(node) {
  return queuedInputs(entryOf(node)?.jobId, node);
}

export function forgetResult(node) {
  results.store(results.items.filter((entry) => !belongsTo(entry, node)));
}

export function wasCached(node) {
  return cached.ids.some((executionId) => belongsTo({ ...cached, executionId, nodeType: node.comfyClass }, node));
}

/** A node that patches a model reports whenever the model runs, even if the node itself was cached. */
export function didNotRunAgain(node) {
  return cached.ended && wasCached(node) && entryOf(node)?.jobId !== cached.jobId;
}

const keepOnceKnown = oneAtATime(async (lookUp, keep) => {
  const workflowId = await lookUp;
  if (workflowId) keep(workflowId); // Otherwise a script queued it, and its node ids are not ours.
});

function inTurn(jobId, keep) {
  return keepOnceKnown(workflowIdOf(jobId), keep);
}

function entryOf(node) {
  return results.items.findLast((entry) => belongsTo(entry, node));
}

function place({ jobId, workflowId, executionId, nodeType }) {
  return `${pathOf(jobId)}/${workflowId}/${executionId}/${nodeType}`;
}

/** An execution id is "7", or "3:7" for node 7 inside subgraph node 3. */
function belongsTo({ jobId, workflowId, executionId, nodeType }, node) {
  const root = node.graph?.rootGraph;
  if (root?.id !== workflowId || node.comfyClass !== nodeType) return false;
  const file = pathOf(jobId);
  if (file && file !== app.extensionManager.workflow.activeWorkflow?.path) return false;
  const path = executionId.split(":");
  const last = path.pop();
  const graph = path.reduce((parent, step) => parent?.getNodeById(step)?.subgraph, root);
  return graph === node.graph && last === String(node.id);
}
