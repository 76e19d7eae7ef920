// Starts, follows and cancels the tuner. It goes on being followed while the panel is closed.

import { bar, button, element, fill, fold, markedLine, note } from "./dom.js";
import * as format from "./format.js";
import { oneAtATime, refreshMachine, request } from "./server.js";
import { toast } from "./toasts.js";

const POLL_MS = 1000;
const ENDINGS = {
  done: { tone: "good", severity: "success", title: "Tuning is done" },
  "out of time": { tone: "warning", severity: "info", title: "Tuning ran out of time", resumes: true },
  cancelled: { tone: "off", severity: "info", title: "Tuning was stopped", resumes: true },
  failed: { tone: "bad", severity: "error", title: "Tuning failed" },
};

const ask = oneAtATime(request);
let job = { state: "idle" };
let nextPoll;

// The button is made once: replaced at each poll, it would lose the focus and drop a click.
const action = button("", "", () => send(job.state === "running" ? "tune/cancel" : "tune/start"));
const progress = element("div.ap-stack", { role: "status" });
export const tunerControls = element("div.ap-stack", {}, progress, element("div", {}, action));
draw();

export async function followTuner() {
  try {
    update(await ask("GET", "tune"));
  } catch {
    // ComfyUI itself tells the user if it has lost its server.
    clearTimeout(nextPoll);
    if (job.state === "running") nextPoll = setTimeout(followTuner, POLL_MS);
  }
}

async function send(route) {
  try {
    update(await ask("POST", route));
  } catch (error) {
    toast("warn", "Attention Pack tuner", error.message);
  }
}

function update(latest) {
  const ending = job.state === "running" && ENDINGS[latest.state];
  job = latest;
  draw();
  clearTimeout(nextPoll);
  if (job.state === "running") nextPoll = setTimeout(followTuner, POLL_MS);
  if (ending) {
    toast(ending.severity, ending.title, job.message);
    refreshMachine();
  }
}

function draw() {
  const running = job.state === "running";
  const ending = ENDINGS[job.state];
  action.textContent = running ? "Stop" : ending?.resumes ? "Resume tuning" : "Tune this GPU";
  action.classList.toggle("ap-primary", !running);
  if (running) {
    const spent = `${Math.round(job.elapsed)} of ${Math.round(job.budget)} s`;
    const tried = `${format.counted(job.tried, "candidate")} tried`;
    fill(progress, bar(job.fraction), element("div.ap-spread", {}, note(tried), note(spent)), note(job.message));
  } else if (ending) {
    const winners = job.winners.length > 0 && fold(format.counted(job.winners.length, "winner"), job.winners.map(note));
    fill(progress, markedLine(ending.tone, ending.title, note(job.message)), winners);
  } else {
    fill(progress, note("Takes about two minutes, and unloads the models first. Running a workflow stops it."));
  }
}
