// Builds the pack's elements. Strings always become text nodes, so no message or saved workflow can inject markup.

/** `spec` is a tag and its classes, as in "div.ap-row". Children that are null, false or "" are left out. */
export function element(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const result = Object.assign(document.createElement(tag), properties);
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

export function note(text) {
  return element("p.ap-note", {}, text);
}

/** A line with a mark before it. `tone` is "good", "warning", "bad" or "off"; each has its own shape as well as colour. */
export function markedLine(tone, ...children) {
  return element(`div.ap-marked.ap-${tone}`, {}, element("div", {}, ...children));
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
  const rows = Object.entries(entries).map(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
  return element("dl.ap-facts", {}, rows);
}
