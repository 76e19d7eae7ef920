// Builds the pack's elements. Strings always become text nodes, so no message or saved workflow can inject markup.

/** `spec` is a tag and its classes, as in "div.ap-row". Children that are null, false or "" are left out. */
export function element(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const result = Object.assign(globalThis.document.createElement(tag), properties);
  result.classList.add(...classes);
  return fill(result, ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return parent;
}

export function button(label, title, onclick) {
  return element("button.ap-button", { type: "button", title, onclick }, label);
}

// A backtick inside a word is PowerShell's escape, and stays.
export const QUOTED_CODE = /(?<=^|[\s(])`(.+?)`(?=$|[\s.,;:)])/g;

/** A message, with what it has between backticks set as code. */
export function prose(text) {
  if (typeof text !== "string") return text;
  return text.split(QUOTED_CODE).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
}

export function note(text) {
  return element("p.ap-note", {}, prose(text));
}

/** A line with a mark before it. `tone` is "good", "warning", "bad" or "off"; each has its own shape as well as colour. */
export function markedLine(tone, ...children) {
  return element(`div.ap-marked.ap-${tone}`, {}, element("div", {}, children.map(prose)));
}

/** A bar filled to `fraction` of its track. */
export function bar(fraction) {
  const filled = element("div.ap-bar-fill");
  filled.style.width = `${100 * Math.min(Math.max(fraction, 0), 1)}%`;
  return element("div.ap-bar", {}, filled);
}

export function fold(summary, ...children) {
  return element("details.ap-fold", {}, element("summary", {}, summary), element("div.ap-stack", {}, ...children));
}

/** A two-column list from an object of label and text. */
export function facts(entries) {
  const rows = Object.entries(entries).map(([label, text]) => [element("dt", {}, label), element("dd", {}, prose(text))]);
  return element("dl.ap-facts", {}, rows);
}
