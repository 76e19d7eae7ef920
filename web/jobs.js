// The jobs that this browser tab has queued and that have not ended, each with the inputs that it was given.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { inputMarks } from "./node_inputs.js";
import { tabList } from "./tab_list.js";
import { placesIn } from "./wiring.js";

const PREFIX = "AttentionPack";
const BENCHMARK = "AttentionPackBenchmark";
const jobs = tabList("attention_pack.jobs.v2", 1000);
const workflows = new Map(); // by job, since saving or renaming changes a workflow's path
let queueing = Promise.resolve();

export function followQueue() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const workflow = app.extensionManager.workflow.activeWorkflow;
    const places = [...placesIn(app.graph.rootGraph).values()];
    const ours = places.filter(({ node }) => node.type?.startsWith(PREFIX));
    if (ours.length === 0) return queuePrompt.apply(this, args);
    const fedBy = (place) => places.filter(({ lineage }) => lineage.has(place)).map(({ id }) => id);
    const benchmarks = ours.filter(({ node }) => node.type === BENCHMARK);
    const job = {
      path: workflow?.path,
      marks: Object.fromEntries(places.map(({ id, mark }) => [id, mark])),
      feeds: Object.fromEntries(ours.map((place) => [place.id, fedBy(place)])),
      inputs: Object.fromEntries(benchmarks.map(({ id, node }) => [id, inputMarks(node)])),
    };
    const answer = queuePrompt.apply(this, args);
    const kept = answer.then(({ prompt_id: id }) => {
      workflows.set(id, workflow);
      jobs.store([...jobs.items, { id, ...job }]);
    });
    queueing = Promise.allSettled([queueing, kept]);
    return answer;
  };
  addEventListener("pagehide", () => jobs.store(jobs.items.map((job) => ({ ...job, path: pathOf(job) }))));
}

/** Undefined for a job that has ended, or that something else queued. */
export async function findJob(id) {
  await queueing; // A job's first events can overtake the answer to its request.
  return jobs.items.find((job) => job.id === id);
}

export function openJobs() {
  return jobs.items;
}

export function closeJob(id) {
  jobs.store(jobs.items.filter((job) => job.id !== id));
}

/** Of the workflow that was queued. Copies of a file share their workflow id, so that cannot tell. */
export function pathOf({ id, path }) {
  return workflows.get(id)?.path ?? path;
}
