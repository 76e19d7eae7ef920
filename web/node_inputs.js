// What a node's inputs will be in the next run, as far as the graph tells.

const PRIMITIVE = /^Primitive(Node|Boolean|Int|Float|String|StringMultiline)$/;

export function everyNode(root) {
  return [root, ...root.subgraphs.values()].flatMap((graph) => graph.nodes);
}

/** Follows primitives, reroutes and promotion out of a subgraph. null: only the run can tell. */
export function inputValue(node, name, seen = new Set()) {
  const link = linkInto(node, name);
  if (!link) return node.widgets?.find((widget) => widget.name === name)?.value ?? null;
  if (seen.has(link)) return null;
  const follow = (source, input) => inputValue(source, input, new Set([...seen, link]));
  if (link.originIsIoNode) {
    const values = new Set(hostInputs(node, link).map(([host, input]) => follow(host, input)));
    return values.size === 1 ? [...values][0] : null; // Copies of a subgraph may disagree.
  }
  const origin = node.graph.getNodeById(link.origin_id);
  if (origin?.type === "Reroute") return follow(origin, origin.inputs[0].name);
  return PRIMITIVE.test(origin?.type) ? follow(origin, "value") : null;
}

/** Each input that is set or linked, by name. */
export function inputValues(node) {
  const given = node.inputs.filter(({ name, widget }) => widget || linkInto(node, name));
  return Object.fromEntries(given.map(({ name }) => [name, inputValue(node, name)]));
}

/** The same, where a value that only the run can tell is a checksum of the settings that it is made from. */
export function inputMarks(node) {
  const mark = (name) => `#${checksum(JSON.stringify([...sources(node, name)].map(settings)))}`;
  return Object.fromEntries(Object.entries(inputValues(node)).map(([name, value]) => [name, value ?? mark(name)]));
}

export function linkInto(node, name) {
  const slot = node.findInputSlot(name);
  // A subgraph's node gives this method another meaning.
  return slot >= 0 && node.graph ? globalThis.LGraphNode.prototype.getInputLink.call(node, slot) : null;
}

function hostInputs({ graph }, link) {
  const hosts = everyNode(graph.rootGraph).filter((node) => node.subgraph === graph);
  return hosts.map((host) => [host, graph.inputs[link.origin_slot].name]);
}

function sources(node, name, found = new Set()) {
  const link = linkInto(node, name);
  if (link?.originIsIoNode) {
    for (const [host, input] of hostInputs(node, link)) sources(host, input, found);
  }
  const origin = link && node.graph.getNodeById(link.origin_id);
  for (const source of origin ? [origin, ...(origin.subgraph?.nodes ?? [])] : []) {
    if (found.has(source)) continue;
    found.add(source);
    for (const input of source.inputs) sources(source, input.name, found);
  }
  return found;
}

function settings({ type, subgraph, mode, widgets }) {
  const sent = (widgets ?? []).filter((widget) => widget.serialize !== false && widget.options?.serialize !== false);
  return [subgraph ? "" : type, mode, sent.map(({ value }) => (typeof value === "object" ? null : value))];
}

export function checksum(text) {
  return [...text].reduce((sum, letter) => (Math.imul(sum, 31) + letter.codePointAt(0)) >>> 0, 0);
}
