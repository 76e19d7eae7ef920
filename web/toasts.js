import { app } from "../../scripts/app.js";
import { QUOTED_CODE } from "./dom.js";

const BRIEF_MS = 8000;

/** Warnings and errors stay until they are closed: a long run often ends with nobody at the screen. */
export function toast(severity, summary, detail, { brief = severity !== "warn" && severity !== "error" } = {}) {
  const life = brief ? BRIEF_MS : undefined;
  app.extensionManager.toast.add({ severity, summary, detail: detail?.replace(QUOTED_CODE, "“$1”"), life });
}
