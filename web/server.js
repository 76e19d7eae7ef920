// Calls the pack's routes, and holds the machine's status for every view that shows it.

import { api } from "../../scripts/api.js";
import { toast } from "./toasts.js";

export async function request(method, route, body) {
  const response = await api.fetchApi(`/attention_pack/${route}`, { method, body });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `ComfyUI answered ${response.status}. Its log says why.`);
}

/** Straight to the server. The page's own store would skip a value that it believes to be set. */
export async function storeSetting(id, value) {
  try {
    const response = await api.storeSetting(id, value);
    if (!response.ok) throw new Error(`ComfyUI answered ${response.status}. Its log says why.`);
  } catch (error) {
    toast("error", "Could not save the setting", error.message);
  }
}

/** Makes each call of `ask` wait for the one before, so that an old answer cannot arrive after a newer one. */
export function oneAtATime(ask) {
  let previous = Promise.resolve();
  return (...args) => {
    const answer = previous.then(() => ask(...args));
    previous = answer.catch(() => {});
    return answer;
  };
}

/** `status` is null until it has first been read, and `error` says why the last reading failed. */
export const machine = { status: null, error: null };

const watchers = new Set();
let latestReading = 0;

/** Calls `watcher` whenever the status has been read. `reread` reads it now, even if it is known. */
export function watchMachine(watcher, { reread = false } = {}) {
  watchers.add(watcher);
  if (reread || latestReading === 0) refreshMachine();
}

export function unwatchMachine(watcher) {
  watchers.delete(watcher);
}

/** Does nothing while no view shows the status, so that workflows without the pack's nodes load no Triton. */
export async function refreshMachine() {
  if (watchers.size === 0) {
    latestReading = 0;
    return;
  }
  const reading = ++latestReading;
  const result = await request("GET", "status").then(
    (status) => ({ status, error: null }),
    (error) => ({ error: error.message }),
  );
  if (reading < latestReading) return;
  Object.assign(machine, result);
  for (const watcher of watchers) watcher();
}
