// The errors and remarks that are laid over the graph, such as a comparison's.

function readFact([term, text, node, error]) {
  return { term, text, node: nodes[node], error: error === null ? undefined : Number(error) };
}

/** `of` gives the error of some nodes together, or undefined if none of them has one. */
function readMeasure({ name, remark, errors: numbered, total }) {
  const errors = new Map(numbered.map(([number, error]) => [nodes[number], Number(error)]));
  const of = (members) => {
    const own = members.filter((node) => errors.has(node)).map((node) => errors.get(node));
    if (total === "last" || !own.length) return own.at(-1);
    return Math.sqrt(sum(own, (error) => error ** 2));
  };
  return { name, remark, of };
}

const overlay = {
  measures: program.overlay?.measures.map(readMeasure) ?? [],
  facts: program.overlay?.facts.map(readFact) ?? [],
  nodeFacts: new Map(
    program.overlay?.nodeFacts.map(([number, facts]) => [nodes[number], facts.map(readFact)]),
  ),
};

const hasError = (members) => overlay.measures.some((measure) => measure.of(members) > 0);

/** Those of the nodes or modules that have an error, each with it, the largest first. */
function rankedByError(entries) {
  return entries
    .map((entry) => ({ entry, error: overlay.measures[0]?.of(entry.nodes ?? [entry]) }))
    .filter(({ error }) => error > 0)
    .sort((a, b) => b.error - a.error);
}

/** A module that has all of its parent's error would only repeat it. */
function rankedModules() {
  const ranked = rankedByError([...modules.values()]);
  const errors = new Map(ranked.map(({ entry, error }) => [entry, error]));
  return ranked.filter(({ entry, error }) => error !== errors.get(entry.parent));
}
