// A read-only area at the foot of a node, as tall as its content in both node renderers.

import { app } from "../../scripts/app.js";
import { element, fill } from "./dom.js";

const MARGIN = 10;
const redraws = new Set();
let loading = false;

// Nodes 2.0 takes the wheel on its way down, before any element of ours could.
addEventListener(
  "wheel",
  (event) => {
    const list = event.target.closest?.(".ap-scroll");
    if (list && list.scrollHeight > list.clientHeight && !event.ctrlKey) event.stopPropagation();
  },
  { capture: true, passive: true },
);

/**
 * Adds the area to a new node, and returns the function that redraws it.
 * Each of `parts` gives some content, or undefined to leave what is there, with its open folds and chosen tab.
 */
export function addDisplay(node, width, ...parts) {
  const holders = parts.map(() => element("div.ap-contents"));
  const content = element("div.ap-card.ap-stack", {}, holders);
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
  storeOneHeight(node);

  // The canvas renderer cannot see the content, so it has to be told. The Vue renderer only ever grows a node.
  const onCanvas = () => frame.closest(".dom-widget") !== null;
  const fit = () => {
    if (!content.offsetHeight) return; // hidden, or off screen
    // Newer Vue nodes take up a new least height only as they are drawn again, so they are measured a frame later.
    const awaitsDrawing = !onCanvas() && height !== content.offsetHeight;
    height = content.offsetHeight;
    if (awaitsDrawing) globalThis.requestAnimationFrame(fit);
    node.setSize([node.size[0], onCanvas() ? node.computeSize()[1] : awaitsDrawing ? 0 : drawnHeight(frame)]);
    node.setDirtyCanvas(true, true);
  };
  const observer = new globalThis.ResizeObserver(() => globalThis.requestAnimationFrame(fit));

  frame.addEventListener("wheel", (event) => {
    if (!onCanvas()) return;
    event.preventDefault(); // Zoom goes on working with the pointer over the area.
    app.canvas.canvas.dispatchEvent(new globalThis.WheelEvent("wheel", event));
  });

  // Deferred, since a node that is being loaded has neither its values nor its place in the graph yet.
  const redraw = () =>
    queueMicrotask(() => {
      if (loading || !node.graph) return;
      parts.forEach((part, index) => {
        const children = part();
        if (children !== undefined) fill(holders[index], children);
      });
      replaceLeftover(node, frame);
      globalThis.requestAnimationFrame(fit);
    });
  after(node, "onConfigure", redraw);
  after(node, "onConnectionsChange", redraw);
  after(node, "toggleAdvanced", redraw);
  for (const input of node.widgets) after(input, "callback", redraw);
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

/** What the body of a Vue node measures when nothing stretches it. Fit View and groups go by the node's size. */
function drawnHeight(frame) {
  const drawn = frame.closest(".lg-node");
  if (!drawn) return 0;
  const stretched = drawn.style.getPropertyValue("--node-height");
  drawn.style.setProperty("--node-height", "0px");
  const height = drawn.offsetHeight - globalThis.LiteGraph.NODE_TITLE_HEIGHT;
  drawn.style.setProperty("--node-height", stretched);
  return height;
}

/** The height follows the content. Were it stored, each change of the content would count as an edit. */
function storeOneHeight(node) {
  let stored;
  after(node, "onConfigure", ({ size }) => (stored = size?.[1]));
  after(node, "onSerialize", (data) => (data.size = [data.size[0], (stored ??= data.size[1])]));
}

/** Undo makes every node anew, while Nodes 2.0 may go on showing the element of the one before. */
function replaceLeftover(node, frame) {
  if (node.graph !== app.canvas.graph) return;
  const id = globalThis.CSS.escape(node.id);
  const shown = globalThis.document.querySelector(`.lg-node[data-node-id="${id}"] .ap-frame`);
  if (shown && shown !== frame) shown.replaceWith(frame);
}

/** In older frontends, Nodes 2.0 reads the widgets again only when their list changes. */
export function rereadWidgets(node) {
  node.widgets.push(node.widgets.pop());
}

export function redrawDisplays() {
  for (const redraw of redraws) redraw();
}

/** While a workflow loads, ComfyUI still names the one before as active, whose results must not be drawn. */
export function holdDisplaysWhileLoading() {
  const load = app.loadGraphData;
  app.loadGraphData = async function (...args) {
    loading = true;
    try {
      return await load.apply(this, args);
    } finally {
      loading = false;
      redrawDisplays();
    }
  };
}

/** A part for addDisplay that calls `view(read())` only when what is read has changed. */
export function whenChanged(read, view) {
  let shown = Symbol("nothing yet");
  return () => {
    const latest = read();
    if (latest === shown) return undefined;
    shown = latest;
    return view(latest);
  };
}

/** A part that keeps its elements while they look the same: a button that is replaced drops the click on it. */
export function whenDifferent(part) {
  let shown = [];
  return () => {
    const latest = [part()].flat(Infinity).filter(Boolean);
    if (latest.length === shown.length && latest.every((each, index) => each.isEqualNode(shown[index]))) return undefined;
    return (shown = latest);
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
