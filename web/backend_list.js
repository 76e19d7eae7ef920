// Which backends work on this machine, and why the others don't.

import { button, element, markedLine, note } from "./dom.js";
import { machine, refreshMachine, request } from "./server.js";
import { toast } from "./toasts.js";

/** What to show in place of the status while there is none. */
export function awaitingStatus() {
  if (!machine.error) return note("Checking the backends…");
  return [
    markedLine("bad", `Could not check the backends: ${machine.error}`),
    element("div", {}, button("Try again", "", refreshMachine)),
  ];
}

export function backendSummary({ backends, set_aside }) {
  const isOut = (name) => set_aside.some(({ backend, whole }) => whole && backend === name);
  const working = backends.filter(({ name, available }) => available && !isOut(name)).length;
  const aside = new Set(set_aside.map(({ backend }) => backend)).size;
  return `${working} of ${backends.length} backends work here${aside ? `, ${aside} set aside` : ""}`;
}

export function setAsideLines(status, name) {
  const messages = new Set(status.set_aside.filter(({ backend }) => backend === name).map(({ message }) => message));
  if (messages.size === 0) return null;
  const restore = button("Bring back", `Let ${name} run again. The guard goes on checking it.`, () => bringBack(name));
  return element("div.ap-stack", {}, [...messages].map(note), element("div", {}, restore));
}

export function backendList(status, { described }) {
  const workingFirst = [...status.backends].sort((a, b) => b.available - a.available);
  return workingFirst.map(({ name, description, precision, available, reason, detail, only_by_name: onlyByName }) => {
    const setAside = setAsideLines(status, name);
    const line = markedLine(
      setAside ? "warning" : available ? "good" : "off",
      element(available ? "strong" : "span", { title: description }, name),
      precision !== "full" && element("span.ap-tag", {}, precision),
      setAside && element("span.ap-warning-text", {}, " set aside"),
      available ? described && !setAside && note([description, detail].filter(Boolean).join(" · ")) : note(reason),
      available && onlyByName && note(`Runs only if you name it: ${onlyByName}.`),
      setAside,
    );
    line.dataset.backend = name;
    return line;
  });
}

async function bringBack(name) {
  try {
    await request("POST", `backends/${encodeURIComponent(name)}/restore`);
    await refreshMachine();
  } catch (error) {
    toast("error", `Could not bring ${name} back`, error.message);
  }
}
