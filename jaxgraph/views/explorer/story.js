// What became of the selection: its fate, its rules, and each kernel with its neighbours.

/** The first `limit` items, and a button for more. */
function some(items, limit, render) {
  const shown = items.slice(0, limit).map(render);
  if (items.length <= limit) return shown;
  const expand = () => {
    more.replaceWith(...some(items.slice(limit), 200, render));
    story.surface.focus();
  };
  const more = button("more", expand, `${items.length - limit} more`);
  return [...shown, more];
}

/** A path that breaks after its slashes. */
const breakable = (path) => path.split(/(?<=\/)/).map((part) => [part, element("wbr")]);
const section = (title, items) => items.length > 0 && [element("h3", "", title), items];
const fact = (term, ...details) => [element("dt", "", term), element("dd", "", details)];
const timeWithShare = (time) => `${formatTime(time)} · ${formatShare(time.seconds)}`;

function nodeChip(node, isInferred) {
  const pick = () => select(Selection.ofNode(node));
  const name = element("span", "", (isInferred ? "~" : "") + node.shortId);
  const chip = button(
    `chip${isInferred ? " guessed" : ""}`,
    pick,
    element("i", `dot ${node.fate}`),
    name,
  );
  chip.classList.toggle("current", node === selection.node);
  return titled(chip, `${node.id} (${node.op}${isInferred ? ", inferred" : ""})`);
}

function moduleChip(module) {
  const pick = () => select(Selection.ofModule(module));
  return titled(
    button("chip", pick, element("span", "", abbreviated(module.path, 2))),
    module.path,
  );
}

/** Any of a text, a node and an error from the overlay. */
function figureLine({ text, node, module, error }) {
  return element(
    "div",
    "ranked",
    text && element("span", "text", text),
    node && nodeChip(node),
    module && moduleChip(module),
    error !== undefined && element("span", "detail", formatError(error)),
  );
}

/** What the overlay says of the selection. */
function overlayFacts({ node, nodes: members }) {
  const errors = overlay.measures
    .filter((measure) => measure.of(members) !== undefined)
    .map(({ of, remark }, i) => fact(i ? "" : "error", `${formatError(of(members))} ${remark}`));
  const others = overlay.nodeFacts.get(node) ?? [];
  const facts = [...errors, ...others.map((each) => fact(each.term, figureLine(each)))];
  return facts.length > 0 && element("dl", "", facts);
}

function overlayOverview() {
  const rankings = [
    ["Nodes that add most error", "node", rankedByError(nodes)],
    ["Modules that add most error", "module", rankedModules()],
  ];
  return [
    [...Map.groupBy(overlay.facts, (each) => each.term)].map(([term, facts]) =>
      section(term, some(facts, 3, figureLine)),
    ),
    rankings.map(([title, kind, ranked]) =>
      section(
        title,
        some(ranked, 5, ({ entry, error }) => figureLine({ [kind]: entry, error })),
      ),
    ),
  ];
}

function kernelLink(kernel) {
  const link = button("link", () => select(Selection.ofKernel(kernel)), kernel.name);
  return titled(
    link,
    kernel.link.nodes
      .slice(0, 30)
      .map((node) => node.id)
      .join("\n"),
  );
}

function kernelCard(kernel) {
  const { link, reads, readers, seconds, calls, flops, bytes, within, body } = kernel;
  const isInferred = kernel !== selection.kernel && selection.tieTo(link) === "inferred";
  const hlo = panes.find((pane) => pane.listing === body?.listing);
  const cost = [flops && formatFlops(flops), bytes && formatBytes(bytes)].filter(Boolean);
  const chips = some(link.nodes, 8, (node) => nodeChip(node, link.inferred.has(node)));
  return element(
    "article",
    `kernel${isInferred ? " guessed" : ""}`,
    element(
      "header",
      "",
      kernelLink(kernel),
      element("span", "detail", kernel.kind + (isInferred ? ", inferred" : "")),
      body &&
        titled(
          button("link body", () => hlo.bringUp(body), "body"),
          "Show its computation",
        ),
    ),
    element(
      "dl",
      "",
      profile &&
        fact(
          "time",
          calls ? timeWithShare(kernel) : "did not run",
          calls > 1 && ` in ${calls} calls`,
        ),
      cost.length > 0 && fact("work", cost.join(" · ")),
      chips.length > 0 && fact("holds", chips),
      within && fact("runs in", kernelLink(within)),
      reads.length > 0 && fact("reads", some(reads, 3, kernelLink)),
      readers.length > 0 && fact("feeds", some(readers, 3, kernelLink)),
    ),
  );
}

/** A tensor, with the nodes at its other end. */
function tensorLine({ name, type, isWeight }, others) {
  const chips = some(
    others.filter(Boolean).flatMap((vertex) => vertex.nodes.slice(0, 1)),
    4,
    (node) => nodeChip(node),
  );
  const detail = element("span", "detail", ` ${type}${isWeight ? " constant" : ""} `);
  return element("div", "tensor", element("code", "", breakable(name)), detail, chips);
}

const writersOf = (tensor) => [...withStarts(tensor), tensor.carried].map((each) => each?.writer);

function signature({ attributes, inputs, outputs }) {
  const facts = attributes.map(([name, value]) => fact(name, value));
  return [
    section("Attributes", facts.length ? [element("dl", "attributes", facts)] : []),
    section(
      "Inputs",
      some(inputs, 8, (tensor) => tensorLine(tensor, writersOf(tensor))),
    ),
    section(
      "Outputs",
      some(outputs, 8, (tensor) => tensorLine(tensor, tensor.readers)),
    ),
  ];
}

function nodeHeading(node) {
  const { module, parent } = node;
  return [
    element("h2", "", breakable(node.id)),
    element(
      "dl",
      "",
      fact("op", node.op),
      fact("fate", element("i", `dot ${node.fate}`), node.fate, node.reason && `: ${node.reason}`),
      module !== root &&
        fact(
          "module",
          button("link", () => select(Selection.ofModule(module)), breakable(module.path)),
        ),
      parent && fact("inside", nodeChip(parent)),
    ),
  ];
}

function heading({ node, module, kernel, line, nodes: members }) {
  if (node) return nodeHeading(node);
  if (kernel) return element("h2", "", kernel.name);
  if (module) return element("h2", "", breakable(module.path));
  if (!line) return element("h2", "", "A part of the graph");
  return [
    element("h2", "", `${line.listing.title}, line ${line.row + 1}`),
    !members.length && element("p", "detail", "No ONNX node is linked to this line."),
  ];
}

function selectionStory() {
  const { node, module, kernel, line, members } = selection;
  const others = kernel ? [] : selection.nodes.filter((each) => each !== node);
  const rules = unique(selection.nodes.flatMap((each) => each.rules));
  const declines = [...new Map(selection.nodes.flatMap((each) => each.declines))];
  const theirs = kernel
    ? [kernel]
    : kernelsOf(selection.nodes).sort((a, b) => b.seconds - a.seconds);
  const time = !kernel && timeOf(selection.nodes);
  const rule = (name, remark) =>
    element("li", "", element("code", "", name), element("span", "detail", remark));
  const list = (tag, items) => (items.length ? [element(tag, "", items)] : []);
  return [
    heading(selection),
    overlayFacts(selection),
    time.seconds > 0 &&
      element(
        "dl",
        "",
        fact("time", timeWithShare(time), time.isShared && ", shared with other nodes"),
        module && fact("own", timeWithShare(module), ", in kernels that hold only its nodes"),
      ),
    node?.vertex && signature(node.vertex),
    section(
      counted(others.length, "node"),
      some(others, 10, (each) => nodeChip(each, members.get(each))),
    ),
    section(
      "Rules",
      list(
        "ol",
        rules.map((name) => rule(name, ruleSummaries.get(name))),
      ),
    ),
    section(kernel ? "Kernel" : counted(theirs.length, "kernel"), some(theirs, 6, kernelCard)),
    section(
      "Rules that declined",
      list(
        "ul",
        declines.map(([name, reason]) => rule(name, reason)),
      ),
    ),
    line &&
      section(
        "Line",
        [element("pre", "", line.text.trim())].filter(() => line.text),
      ),
  ];
}

function overview() {
  const slowest = rankedKernels.filter((kernel) => kernel.seconds);
  return [
    selection.missing &&
      element("p", "warning", `This report has nothing called ${selection.missing}.`),
    program.overlay
      ? overlayOverview()
      : element(
          "p",
          "detail",
          "Click a node of the graph or a line of a pane, and its counterparts light up in the others.",
        ),
    profile &&
      element(
        "dl",
        "",
        fact("kernels", formatSeconds(totalSeconds)),
        fact(
          "wall",
          `${formatSeconds(profile.wallSeconds)}, the mean of ${counted(profile.runs, "run")}`,
        ),
      ),
    section("Slowest kernels", some(slowest, 5, kernelCard)),
  ];
}

const story = {
  surface: byId("story"),
  /** The browser's own scrolling is an animation, which a busy page may drop. */
  press(key) {
    const { clientHeight, scrollHeight, scrollTop } = this.surface;
    const rows = rowsOfKey(key, clientHeight / ROW_HEIGHT - 1);
    if (rows) this.surface.scrollTop = clamp(scrollTop + rows * ROW_HEIGHT, 0, scrollHeight);
    return Boolean(rows);
  },
  update() {
    const isEmpty = !selection.nodes.length && !selection.line && !selection.kernel;
    const hadFocus = this.surface.contains(document.activeElement);
    this.surface.replaceChildren(element("div", "", isEmpty ? overview() : selectionStory()));
    this.surface.scrollTop = 0;
    if (hadFocus) this.surface.focus();
  },
};
