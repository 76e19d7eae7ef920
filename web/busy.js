// Says what holds up a run, such as a kernel that compiles.

import { element, fill, markedLine } from "./dom.js";

const banner = element("div.ap-root.ap-frame.ap-card.ap-busy", { role: "status" });

/** With no message it goes away. */
export function showBusy(message) {
  if (!message) return banner.remove();
  globalThis.document.body.append(fill(banner, markedLine("off", element("strong", {}, "Attention Pack: "), message)));
}
