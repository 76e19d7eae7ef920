// What the pack's nodes reported. Each result carries the marks of the inputs that made it, and shows on the node that
// has those inputs now. The browser tab keeps them and not the workflow, so that they outlast undo and a reload, while
// a shared file never claims that something ran on its reader's machine.

import { app } from "../../scripts/app.js";
import { closeJob, findJob, openJobs, pathOf } from "./jobs.js";
import { oneAtATime, request } from "./server.js";
import { tabList } from "./tab_list.js";
import { placesOf } from "./wiring.js";

const results = tabList("attention_pack.results.v2", 100);

/** Takes all that the server has to say of a job so far, in place of what it said before. */
export const keepResults = oneAtATime(async ({ prompt_id: jobId, revision, ended, nodes }) => {
  const job = await findJob(jobId);
  if (!job || revision < job.revision) return;
  job.revision = revision;
  const fresh = Object.entries(nodes).map(([id, { value, made_by: makers, cached }]) => ({
    job: { id: jobId, path: pathOf(job) },
    id,
    mark: job.marks[id],
    makers: makers.map((maker) => ({ mark: job.marks[maker], linked: job.feeds[id]?.includes(maker) })),
    inputs: job.inputs[id],
    value,
    cached,
  }));
  const outdated = (old) => old.job.id === jobId || fresh.some((each) => origin(each) === origin(old));
  const taken = results.items.filter((old) => old.job.id === jobId && old.taken).map(({ id }) => id);
  for (const result of fresh) result.taken = taken.includes(result.id);
  results.store([...results.items.filter((old) => !outdated(old)), ...fresh]);
  if (ended) closeJob(jobId);
});

/** After a reload or a lost connection. Jobs run in order, but for those that were put first. */
export async function catchUp() {
  for (const { id } of openJobs()) await keepResults(await request("GET", `results/${encodeURIComponent(id)}`));
}

/** The latest that holds for the node as it is: its `value`, and whether that came from ComfyUI's cache. */
export function resultOf(node) {
  const places = results.items.length > 0 ? placesOf(node) : [];
  const holding = results.items.filter((result) => places.some((place) => holdsFor(result, place)));
  const last = holding.findLast(({ job }) => pathOf(job) === activePath()) ?? holding.at(-1); // Copies may differ in seed.
  const latest = holding.filter(({ job }) => job.id === last.job.id); // Twin nodes each have their own.
  return latest.find((result) => places.some(({ id }) => id === result.id)) ?? latest[0];
}

/** A benchmark's new report, once. It goes to the file that was queued, even if the node has been edited since. */
export function takeReport(node) {
  const path = activePath();
  const waiting = results.items.filter((each) => each.inputs && !each.taken && !each.value.error && pathOf(each.job) === path);
  const isOwn = ({ id, mark }) => placesOf(node).some((place) => place.id === id || place.mark === mark);
  const own = waiting.filter(isOwn);
  if (own.length === 0) return null;
  for (const result of own) result.taken = true;
  results.store(results.items);
  return { ...own.at(-1).value, inputs: own.at(-1).inputs };
}

addEventListener("pagehide", () => {
  results.store(results.items.map((result) => ({ ...result, job: { ...result.job, path: pathOf(result.job) } })));
});

function activePath() {
  return app.extensionManager.workflow.activeWorkflow?.path;
}

function origin({ job, id, mark, makers }) {
  return JSON.stringify([pathOf(job), id, mark, makers]);
}

/** A selector's result tells of the samplers that it fed, so they must be the same too. Some packs link nodes only in the prompt. */
function holdsFor({ mark, makers }, place) {
  if (mark !== place.mark) return false;
  const places = [...place.places.values()];
  const isThere = (maker) => places.some((each) => each.mark === maker.mark && (!maker.linked || each.lineage.has(place)));
  return makers.every(isThere);
}
