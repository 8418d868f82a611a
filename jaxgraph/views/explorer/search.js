// What a query finds. All of its words must be in one node's text, one tensor's name or one kernel's.

/** The node that makes a tensor. A weight or an input has none, and stands for its readers. */
const nodesAt = ({ writer, readers }) =>
  (writer ? [writer] : readers).flatMap((vertex) => vertex.nodes);

/** Those that have a name in full, in any letter case. The very same spelling comes first. */
function called(name, entries, namesOfEntry) {
  const bare = (text) => text.replace(/^[%/]/, "").toLowerCase();
  const wanted = bare(name);
  const found = entries.filter((entry) =>
    namesOfEntry(entry).some((each) => bare(each) === wanted),
  );
  const spelling = (entry) => [...namesOfEntry(entry), name].indexOf(name);
  return found.sort((a, b) => spelling(a) - spelling(b));
}

const nodesCalled = (name) => called(name, nodes, (node) => [node.id]);
const kernelsCalled = (name) => called(name, kernels, namesOf);
const modulesCalled = (name) => called(name, [...modules.values()], (module) => [module.path]);

/** `exact` has the nodes, the kernels and the modules that the query names in full. */
function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return { nodes, kernels: [], exact: [] };
  const ops = words.filter((word) => word.startsWith("op:")).map((word) => word.slice(3));
  const parts = words
    .filter((word) => !word.startsWith("op:"))
    .map((word) => word.replace(/^%/, ""));
  const hasAll = (...texts) =>
    parts.every((part) => texts.some((text) => text.toLowerCase().includes(part)));

  const namedKernels = kernelsCalled(query);
  const namedNodes = new Set([
    ...nodesCalled(query),
    ...called(query, tensors, (tensor) => [tensor.name]).flatMap(nodesAt),
  ]);
  const indirect = new Set([
    ...namedKernels.flatMap((kernel) => kernel.link.nodes),
    ...tensors.filter((tensor) => hasAll(tensor.name)).flatMap(nodesAt),
  ]);
  const matches = (node) =>
    ops.every((op) => node.op.toLowerCase() === op) &&
    (indirect.has(node) || hasAll(node.id, node.op, node.module.path));
  const found = nodes.filter((node) => namedNodes.has(node) || matches(node));
  return {
    // For "mul", a `Mul` comes before a `MatMul`.
    nodes: unique([...called(query, found, (node) => [node.id.split("/").at(-1)]), ...found]),
    kernels: unique([
      ...namedKernels,
      ...kernels.filter((kernel) => !ops.length && hasAll(...namesOf(kernel))),
    ]),
    exact: [...namedNodes, ...namedKernels, ...modulesCalled(query)],
  };
}
