// What a query finds. All of its words must be in one node's text, one tensor's name or one kernel's.

/** The node that makes a tensor. A weight or an input has none, and stands for its readers. */
const nodesAt = ({ writer, readers }) =>
  (writer ? [writer] : readers).flatMap((vertex) => vertex.nodes);

/** `exact` has the nodes and the kernels that the query names in full. */
function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return { nodes, kernels: [], exact: [] };
  const ops = words.filter((word) => word.startsWith("op:")).map((word) => word.slice(3));
  const parts = words
    .filter((word) => !word.startsWith("op:"))
    .map((word) => word.replace(/^%/, ""));
  const hasAll = (...texts) =>
    parts.every((part) => texts.some((text) => text.toLowerCase().includes(part)));

  const called = kernelsCalled(query);
  const named = [
    ...nodes.filter((node) => node.id === query),
    ...tensors.filter((tensor) => tensor.name === query).flatMap(nodesAt),
  ];
  const indirect = new Set([
    ...called.flatMap((kernel) => kernel.link.nodes),
    ...tensors.filter((tensor) => hasAll(tensor.name)).flatMap(nodesAt),
  ]);
  const matches = (node) =>
    ops.every((op) => node.op.toLowerCase() === op) &&
    (indirect.has(node) || hasAll(node.id, node.op, node.module.path));
  return {
    nodes: nodes.filter((node) => named.includes(node) || matches(node)),
    kernels: unique([
      ...called,
      ...kernels.filter((kernel) => !ops.length && hasAll(...namesOf(kernel))),
    ]),
    exact: unique([...named, ...called]),
  };
}
