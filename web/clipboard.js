import { button, element } from "./dom.js";

const CONFIRM_MS = 2000;

export function copyButton(label, text) {
  const control = button(label, "Copy to the clipboard", async () => {
    control.textContent = (await copy(text)) ? "Copied" : "Could not copy";
    setTimeout(() => (control.textContent = label), CONFIRM_MS);
  });
  return control;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A ComfyUI on another machine is served over plain HTTP, where pages get no clipboard API.
    const holder = element("textarea.ap-offscreen", { value: text });
    holder.addEventListener("copy", (event) => event.stopPropagation()); // ComfyUI would copy the selected nodes.
    globalThis.document.body.append(holder);
    holder.select();
    const copied = globalThis.document.execCommand("copy");
    holder.remove();
    return copied;
  }
}
