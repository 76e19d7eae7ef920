// A read-only area at the foot of a node, as tall as its content in both node renderers.

import { app } from "../../scripts/app.js";
import { element, fill } from "./dom.js";

const MARGIN = 10;
const redraws = new Set();

/**
 * Adds the area to a new node, and returns the function that redraws it.
 * `draw()` gives the content, or undefined to leave what is there, with its open folds and chosen tab.
 */
export function addDisplay(node, width, draw) {
  const content = element("div.ap-card.ap-stack");
  const frame = element("div.ap-root.ap-frame", {}, content);
  let height = 0;

  const widget = node.addDOMWidget("attention_pack_display", "attention_pack_display", frame, {
    margin: MARGIN,
    hideOnZoom: false,
    hideInPanel: true, // ComfyUI's parameter panel would shrink it to the panel's width.
    serialize: false, // Keeps it out of the prompt,
    getMinHeight: () => height + 2 * MARGIN,
  });
  widget.serialize = false; // and out of the workflow's widget values.
  node.setSize([Math.max(node.size[0], width), node.size[1]]);

  // The canvas renderer cannot see the content, so it has to be told. The Vue renderer lays it out itself.
  const onCanvas = () => frame.closest(".dom-widget") !== null;
  const observer = new ResizeObserver(() => {
    if (!content.offsetHeight) return; // hidden, or off screen
    const shrinkage = Math.max(height - content.offsetHeight, 0);
    height = content.offsetHeight;
    if (!onCanvas()) return;
    node.setSize([node.size[0], Math.max(node.computeSize()[1], node.size[1] - shrinkage)]);
    node.setDirtyCanvas(true, true);
  });

  frame.addEventListener("wheel", (event) => {
    const list = event.target.closest(".ap-scroll");
    if (list && list.scrollHeight > list.clientHeight && !event.ctrlKey) {
      event.stopPropagation();
    } else if (onCanvas()) {
      event.preventDefault(); // Zoom goes on working with the pointer over the area.
      app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
    }
  });

  // Deferred, since a node that is being loaded has neither its values nor its place in the graph yet.
  const redraw = () =>
    queueMicrotask(() => {
      const children = draw();
      if (children !== undefined) fill(content, children);
    });
  after(node, "onConfigure", redraw);
  after(node, "onAdded", () => {
    observer.observe(content);
    redraws.add(redraw);
    redraw();
  });
  after(node, "onRemoved", () => {
    observer.disconnect();
    redraws.delete(redraw);
  });
  return redraw;
}

export function redrawDisplays() {
  for (const redraw of redraws) redraw();
}

/** A `draw` for addDisplay that calls `view(read())` only when what is read has changed. */
export function whenChanged(read, view) {
  let shown = Symbol("nothing yet");
  return () => {
    const latest = read();
    if (latest === shown) return undefined;
    shown = latest;
    return view(latest);
  };
}

/** Runs `callback` after one of the node's own callbacks, which other extensions may have set too. */
export function after(node, name, callback) {
  const previous = node[name];
  node[name] = function (...args) {
    const result = previous?.apply(this, args);
    callback(...args);
    return result;
  };
}
