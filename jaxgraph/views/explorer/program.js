// The document as linked objects. Names are keys of Maps only, so that `__proto__` is a name too.

const program = JSON.parse(byId("document").textContent);
const { nodes, kernels, profile } = program;
const ruleSummaries = new Map(program.rules);
const totalSeconds = sum(kernels, (kernel) => kernel.seconds);

/** The nodes of a line or a kernel, and those of them that XLA did not record there. */
const links = program.links.map(([all, inferred]) => ({
  nodes: all.map((number) => nodes[number]),
  inferred: new Set(inferred.map((number) => nodes[number])),
}));

for (const node of nodes) node.children = [];
for (const node of nodes) {
  node.kernels = node.kernels.map((number) => kernels[number]);
  node.parent = nodes[node.parent];
  node.parent?.children.push(node);
}

for (const kernel of kernels) kernel.readers = [];
for (const kernel of kernels) {
  kernel.link = links[kernel.link];
  kernel.within = kernels[kernel.within];
  if (kernel.within) kernel.within.runsOthers = true;
  kernel.reads = kernel.reads.map((number) => kernels[number]);
  for (const other of kernel.reads) other.readers.push(kernel);
}

/** `writer` and `readers` are vertices: the nodes that the ONNX file itself has. */
const tensors = program.graph.tensors.map(([name, type, isWeight]) => ({
  name,
  type,
  isWeight,
  readers: [],
}));

// An input of a loop's body is at first its `start`, and later what is `carried` back to it.
for (const numbers of program.graph.feeds) {
  const [input, start, carried] = numbers.map((number) => tensors[number]);
  Object.assign(input, { start, carried, type: input.type || (carried?.type ?? "") });
}
const withStarts = (tensor) => (tensor ? [tensor, ...withStarts(tensor.start)] : []);

const vertices = program.graph.vertices;
for (const vertex of vertices) {
  for (const key of ["inputs", "gathers", "outputs"])
    vertex[key] = vertex[key].map((number) => tensors[number]);
  vertex.reads = unique([...vertex.inputs.flatMap(withStarts), ...vertex.gathers]);
  vertex.nodes = links[vertex.link].nodes;
  for (const node of vertex.nodes) node.vertex ??= vertex;
  for (const tensor of vertex.reads) tensor.readers.push(vertex);
  for (const tensor of vertex.outputs) tensor.writer = vertex;
}

/** The slowest first, or without a profile in XLA's order. */
const rankedKernels = kernels.toSorted((a, b) => b.seconds - a.seconds);

/** A kernel's name, the one in its own stage's HLO, and the one that a GPU launches it by. */
function namesOf({ name }) {
  const local = name.split("/").at(-1);
  return [name, local, local.replace(/[.-]/g, "_")];
}

const listings = new Map(program.panes.map((pane) => [pane.name, readListing(pane)]));

function readListing({
  name,
  title,
  texts,
  links: numbers,
  kernels: kernelRows,
  bodies,
  constants,
}) {
  const listing = { name, title, linesOf: new Map() };
  listing.lines = texts.map((text, row) => ({ listing, row, text, link: links[numbers[row]] }));
  for (const line of listing.lines) {
    for (const node of line.link.nodes) {
      listAt(listing.linesOf, node).push(line);
    }
  }
  for (const [row, number] of kernelRows) {
    kernels[number].line = Object.assign(listing.lines[row], { kernel: kernels[number] });
  }
  for (const [row, number] of bodies) kernels[number].body = listing.lines[row];
  for (const row of constants) listing.lines[row].isConstant = true;

  // An IR op becomes a run of lines. Only the first of them is given the names and the time.
  let previous;
  for (const line of listing.lines.filter((each) => each.link.nodes.length)) {
    const continues = line.link === previous?.link && line.row - previous.row < 4;
    line.isFirst = !continues || previous.isConstant || Boolean(line.kernel);
    previous = line;
  }
  return listing;
}

const BANDS = 6; // data-band in the styles

// As in Compiler Explorer, what belongs together has one colour: here, the nodes of one IR op.
let bandsUsed = 0;
for (const line of listings.get("ir").lines.filter((each) => !each.isConstant)) {
  const fresh = line.link.nodes.filter((node) => node.band === undefined);
  for (const node of fresh) node.band = bandsUsed % BANDS;
  if (fresh.length) bandsUsed++;
}

/** `entries` are its submodules and its own nodes, and `nodes` all below it, in model order. */
function makeModule(name, parent) {
  const path = parent?.path ? `${parent.path}/${name}` : name;
  const module = { name, path, parent, entries: [], nodes: [], kernels: [], seconds: 0 };
  parent?.entries.push(module);
  return module;
}

const DEEPEST_MODULE = 32;
const root = makeModule("");
const modules = new Map();

for (const node of nodes) {
  let module = root;
  root.nodes.push(node);
  for (const name of node.module.slice(0, DEEPEST_MODULE)) {
    const path = module.path ? `${module.path}/${name}` : name;
    if (!modules.has(path)) modules.set(path, makeModule(name, module));
    module = modules.get(path);
    module.nodes.push(node);
  }
  module.entries.push(node);
  node.module = module;
}

const isModule = (entry) => "entries" in entry;

/** Innermost first. */
function ancestors(module) {
  return module ? [module, ...ancestors(module.parent)] : [];
}

/** The innermost module that holds them all. */
function commonModule(someModules) {
  const paths = unique(someModules).map(ancestors);
  return paths[0]?.find((each) => paths.every((path) => path.includes(each))) ?? root;
}

// A kernel's time is never split: it goes to the innermost module that holds all of its nodes.
for (const kernel of kernels) {
  kernel.home = commonModule(kernel.link.nodes.map((node) => node.module));
  kernel.home.kernels.push(kernel);
  for (const module of ancestors(kernel.home)) module.seconds += kernel.seconds;
}

/** A call or a loop, with all that lies in it. */
function withDescendants(node) {
  return [node, ...node.children.flatMap(withDescendants)];
}

function kernelsOf(someNodes) {
  return unique(someNodes.flatMap((node) => node.kernels));
}

/** The time of their kernels, which is shared if other nodes are in those as well. */
function timeOf(someNodes) {
  const members = new Set(someNodes);
  const theirs = kernelsOf(someNodes);
  return {
    seconds: sum(theirs, (kernel) => kernel.seconds),
    isShared: theirs.some((kernel) => kernel.link.nodes.some((node) => !members.has(node))),
  };
}

const formatTime = ({ seconds, isShared }) => (isShared ? "≤" : "") + formatSeconds(seconds);
const formatShare = (seconds) => `${((100 * seconds) / (totalSeconds || 1)).toFixed(1)}%`;

/** The last parts of a long id, after the numbered modules that tell the layers apart. */
function abbreviated(id, length) {
  const parts = id.split("/").filter(Boolean);
  const isKept = (part, position) => position >= parts.length - length || /\d/.test(part);
  const shown = parts.map((part, position) => (isKept(part, position) ? part : "…"));
  return shown.filter((part, i) => part !== "…" || (i > 0 && shown[i - 1] !== "…")).join("/") || id;
}

// Each node gets as many parts as set it apart from the others.
for (let length = 2, alike = nodes; alike.length && length <= DEEPEST_MODULE; length++) {
  const groups = new Map();
  for (const node of alike)
    listAt(groups, (node.shortId = abbreviated(node.id, length))).push(node);
  alike = [...groups.values()].filter((group) => group.length > 1).flat();
}
