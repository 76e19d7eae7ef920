// Keeps a selector's rarer inputs out of sight until the user asks for them, or they are in use.

import { button, element } from "./dom.js";
import { rereadWidgets } from "./node_display.js";
import { inputValue, linkInto } from "./node_inputs.js";

const SPARSE = "sparse_triton";

/** A part for addDisplay: the button for classic nodes. Nodes 2.0 has its own. */
export function advancedInputs(node) {
  const rare = node.widgets.filter(({ name }) => name !== "backend");
  const defaults = new Map(rare.map((widget) => [widget, widget.value]));
  const heldBack = new Set(rare);
  for (const widget of rare) setAdvanced(widget, true);

  // The canvas would leave an empty row for each.
  const layoutWidgets = node.getLayoutWidgets;
  node.getLayoutWidgets = () => layoutWidgets.call(node).filter((widget) => node.showAdvanced || !heldBack.has(widget));

  const inUse = (widget) =>
    widget.value !== defaults.get(widget) ||
    linkInto(node, widget.name) ||
    (widget.name === "max_error" && ["backend", "cross_backend"].some((name) => inputValue(node, name) === SPARSE));

  const toggle = button("", "", () => node.toggleAdvanced());
  const holder = element("div.ap-classic-only", {}, toggle);
  return () => {
    for (const widget of [...heldBack].filter(inUse)) {
      heldBack.delete(widget);
      setAdvanced(widget, false);
      rereadWidgets(node);
    }
    toggle.textContent = node.showAdvanced ? "Fewer inputs" : "More inputs";
    return heldBack.size > 0 && holder;
  };
}

function setAdvanced(widget, advanced) {
  widget.options.advanced = advanced; // for Nodes 2.0
  widget.advanced = advanced;
}
