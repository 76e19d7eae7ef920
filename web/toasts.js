import { app } from "../../scripts/app.js";

const BRIEF_MS = 8000;

/** Warnings and errors stay until they are closed: a long run often ends with nobody at the screen. */
export function toast(severity, summary, detail) {
  const life = severity === "warn" || severity === "error" ? undefined : BRIEF_MS;
  app.extensionManager.toast.add({ severity, summary, detail, life });
}
