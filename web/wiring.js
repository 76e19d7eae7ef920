// The workflow as a run will see it: subgraphs opened, and reroutes, primitives and bypassed nodes passed through.
// ComfyUI's own graphToPrompt knows the same, but asking it uploads files and draws random prompts.

import { checksum, linkInto } from "./node_inputs.js";

const MUTED = 2;
const BYPASSED = 4;
const MOST_HOPS = 200; // Bypassed nodes can be wired in a circle.

/** One node in one copy of its subgraph. Its `id` is the server's: "7", or "3:7" for node 7 inside subgraph node 3. */
class Place {
  #inputs;
  #mark;

  constructor(node, hosts, places) {
    this.node = node;
    this.id = idOf(node, hosts);
    this.hosts = hosts;
    this.places = places;
  }

  /** By name: a `source` place and its `slot`, or a `value` and whether that `changes` by itself with each run. */
  get inputs() {
    this.#inputs ??= new Map(
      this.node.inputs
        .map(({ name }) => [name, arriving(this.node, name, this.hosts, 0)])
        .map(([name, input]) => [name, input?.id ? { source: this.places.get(input.id), slot: input.slot } : input])
        .filter(([, input]) => input && (input.source || "value" in input)),
    );
    return this.#inputs;
  }

  /** A checksum of all that its output is made from. Ids are no part of it, and neither is a seed that moves on. */
  get mark() {
    if (this.#mark === undefined) {
      this.#mark = 0; // for a circle
      const described = ({ source, slot, value, changes }) => (source ? [source.mark, slot] : changes ? null : value);
      const inputs = [...this.inputs.keys()].sort().map((name) => [name, described(this.inputs.get(name))]);
      this.#mark = checksum(JSON.stringify([this.node.type, inputs]));
    }
    return this.#mark;
  }

  get users() {
    return [...this.places.values()].filter(({ inputs }) => [...inputs.values()].some(({ source }) => source === this));
  }

  /** Itself, and every place that it is made from. */
  get lineage() {
    const found = new Set([this]);
    for (const { inputs } of found) {
      for (const { source } of inputs.values()) if (source) found.add(source);
    }
    return found;
  }
}

/** By id, all that are neither muted nor bypassed. */
export function placesIn(root) {
  const places = new Map();
  const enter = (graph, hosts) => {
    for (const node of graph.nodes.filter(({ mode }) => mode !== MUTED && mode !== BYPASSED)) {
      if (!node.subgraph) places.set(idOf(node, hosts), new Place(node, hosts, places));
      else if (!hosts.includes(node)) enter(node.subgraph, [...hosts, node]);
    }
  };
  enter(root, []);
  return places;
}

const recent = new Map(); // by root graph. Nodes are redrawn together, and share it.

export function placesOf(node) {
  const root = node.graph.rootGraph;
  if (!recent.has(root)) {
    recent.set(root, placesIn(root));
    queueMicrotask(() => recent.delete(root));
  }
  return [...recent.get(root).values()].filter((place) => place.node === node);
}

function idOf(node, hosts) {
  return [...hosts, node].map(({ id }) => id).join(":");
}

function arriving(node, name, hosts, hops) {
  const link = linkInto(node, name);
  const own = setting(node.widgets?.find((widget) => widget.name === name));
  const linked = link && hops < MOST_HOPS ? across(link, node.graph, hosts, hops + 1) : null;
  return linked && own && link.originIsIoNode ? { ...linked, changes: linked.changes || own.changes } : linked ?? own;
}

function across(link, graph, hosts, hops) {
  if (link.originIsIoNode) return arriving(hosts.at(-1), graph.inputs[link.origin_slot].name, hosts.slice(0, -1), hops);
  const [origin, slot] = [graph.getNodeById(link.origin_id), link.origin_slot];
  if (!origin || origin.mode === MUTED) return null;
  if (origin.mode === BYPASSED || origin.type === "Reroute") {
    const fitting = [origin.inputs[slot], ...origin.inputs].find((input) => input?.type === origin.outputs[slot].type);
    const input = origin.type === "Reroute" ? origin.inputs[0] : fitting;
    return input ? arriving(origin, input.name, hosts, hops) : null;
  }
  if (origin.type === "PrimitiveNode") return setting(origin.widgets?.[0]);
  if (hops >= MOST_HOPS) return null;
  if (origin.subgraph) {
    const [inner] = origin.subgraph.outputs[slot]?.getLinks() ?? [];
    return inner ? across(inner, origin.subgraph, [...hosts, origin], hops + 1) : null;
  }
  const hidden = origin.isVirtualNode && origin.getInputLink(slot); // as from a Set node to a Get node
  return hidden ? across(hidden, graph, hosts, hops + 1) : { id: idOf(origin, hosts), slot };
}

function setting(widget) {
  if (!widget) return null;
  const control = widget.linkedWidgets?.find(({ options }) => options?.values?.includes?.("randomize"));
  const value = typeof widget.value === "object" ? null : widget.value;
  return { value, changes: Boolean(control) && control.value !== "fixed" };
}
