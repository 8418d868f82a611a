// Nests the graph's vertices in boxes that fold: one for each module, and more for very long ones.

const MOST_CHILDREN = 400; // a box with more is cut into runs
const RUN = 100;
const MOST_TERMINALS = 8; // more inputs and outputs, such as a cache's, stay with their modules

const isBox = (item) => "children" in item;

// An idle vertex does nothing in a run: it was folded, is dead, or only passes on such results.
// One at which an error arises is always drawn.
for (const vertex of vertices) {
  const isGone = ({ fate }) => fate === "folded" || fate === "dead";
  const isStatic = ({ isWeight, writer }) => isWeight || writer?.isIdle;
  const passesOn = (node) =>
    ["view", "removed"].includes(node.fate) && vertex.reads.every(isStatic);
  vertex.isIdle =
    vertex.nodes.length > 0 &&
    vertex.nodes.every((node) => isGone(node) || passesOn(node)) &&
    !hasError(vertex.nodes);
}

// Exporters leave hundreds of constants outside any module. Those are drawn with their readers.
for (const vertex of vertices.toReversed()) {
  vertex.home = vertex.nodes[0]?.module ?? root;
  if (!vertex.isIdle || vertex.home !== root) continue;
  const readers = vertex.outputs.flatMap((tensor) => tensor.readers);
  vertex.home = commonModule(readers.map((reader) => reader.home ?? root));
}

/** The outermost box. Its leaves are the vertices that `isShown`, and the model's inputs and outputs. */
function nest(isShown) {
  const homeOf = (vertex) => vertex?.home ?? root;
  const [inputs, outputs] = [program.graph.inputs, program.graph.outputs].map((numbers) =>
    numbers.map((number) => tensors[number]),
  );
  const isCrowded = inputs.length + outputs.length > MOST_TERMINALS;
  const terminal = (tensor, neighbours, reads, writes) => {
    const module = isCrowded && neighbours.length === 1 ? homeOf(neighbours[0]) : root;
    return { tensor, module, reads, writes, nodes: [] };
  };
  const leaves = [
    ...inputs.map((tensor) => terminal(tensor, tensor.readers, [], [tensor])),
    ...vertices.filter(isShown).map((vertex) => ({
      vertex,
      module: vertex.home,
      reads: vertex.reads,
      writes: vertex.outputs,
      nodes: vertex.nodes,
    })),
    ...outputs.map((tensor) => terminal(tensor, [tensor.writer], [tensor], [])),
  ];
  // Only tensors with both ends in the picture are edges.
  const written = new Set();
  const readCounts = new Map();
  for (const leaf of leaves) {
    leaf.path = ancestors(leaf.module).reverse();
    leaf.reads = leaf.reads.filter((tensor) => written.has(tensor));
    for (const tensor of leaf.reads) readCounts.set(tensor, (readCounts.get(tensor) ?? 0) + 1);
    for (const tensor of leaf.writes) written.add(tensor);
  }
  for (const leaf of leaves) leaf.writes = leaf.writes.filter((tensor) => readCounts.has(tensor));

  function box(name, module, children) {
    const own = children.flatMap((child) => child.leaves ?? [child]);
    const left = new Map(
      own.flatMap((leaf) => leaf.writes.map((each) => [each, readCounts.get(each)])),
    );
    const reads = own.flatMap((leaf) => leaf.reads);
    for (const tensor of reads) if (left.has(tensor)) left.set(tensor, left.get(tensor) - 1);
    const made = {
      name,
      module,
      children,
      leaves: own,
      nodes: own.flatMap((leaf) => leaf.nodes),
      reads: unique(reads.filter((tensor) => !left.has(tensor))),
      writes: [...left.keys()].filter((tensor) => left.get(tensor)),
    };
    for (const child of children) child.parent = made;
    return made;
  }

  /** A module with one child has no box of its own. */
  function boxOf(own, depth) {
    let children = partition(own, depth + 1).map((part) =>
      part.length > 1 ? boxOf(part, depth + 1) : part[0],
    );
    const module = own[0]?.path[depth] ?? root;
    if (depth && children.length === 1) {
      return Object.assign(children[0], { name: `${module.name}/${children[0].name}` });
    }
    while (children.length > MOST_CHILDREN) {
      const runs = Array.from({ length: Math.ceil(children.length / RUN) }, (_, i) =>
        children.slice(i * RUN, (i + 1) * RUN),
      );
      children = runs.map((run, i) => box(`part ${i + 1} of ${runs.length}`, undefined, run));
    }
    return box(module.name, module, children);
  }

  return boxOf(leaves, 0);
}

/**
 * Groups leaves by their module at `depth`, in an order in which the data only flows forward.
 * A module that the data leaves and enters again gets a second group.
 */
function partition(leaves, depth) {
  const groups = [];
  const latest = new Map(); // by module
  const writers = new Map(); // by tensor
  for (const leaf of leaves) {
    const sources = new Set(leaf.reads.map((tensor) => writers.get(tensor)).filter(Boolean));
    let group = latest.get(leaf.path[depth]);
    if (!group || reachesAny(group, sources)) {
      groups.push((group = { leaves: [], next: new Set(), waits: 0 }));
      if (leaf.path[depth]) latest.set(leaf.path[depth], group);
    }
    group.leaves.push(leaf);
    for (const source of sources) if (source !== group) source.next.add(group);
    for (const tensor of leaf.writes) writers.set(tensor, group);
  }
  for (const group of groups) for (const next of group.next) next.waits++;
  const ordered = [];
  const passed = new Set();
  for (const group of groups) {
    passed.add(group);
    const ready = group.waits ? [] : [group];
    for (const each of ready) {
      ordered.push(each.leaves);
      for (const next of each.next) if (!--next.waits && passed.has(next)) ready.push(next);
    }
  }
  return ordered;
}

function reachesAny(group, targets) {
  const reached = new Set(group.next);
  for (const each of reached) {
    if (targets.has(each)) return true;
    for (const next of each.next) reached.add(next);
  }
  return false;
}
