// What is selected, and its spelling in the URL. Views only meet through `select`.

/** `members` maps each node to whether its link to what was picked is inferred. */
class Selection {
  constructor(someNodes = [], picked = {}, inferred = new Set()) {
    this.members = new Map(someNodes.map((node) => [node, inferred.has(node)]));
    this.nodes = [...this.members.keys()];
    Object.assign(this, picked); // a node, a module, a kernel or a line
  }

  static ofNode(node, line) {
    return new Selection(withDescendants(node), { node, line });
  }

  static ofModule(module) {
    const idle = (node) => Number(node.fate !== "computed");
    return new Selection(
      module.nodes.toSorted((a, b) => idle(a) - idle(b)),
      { module },
    );
  }

  static ofKernel(kernel) {
    return new Selection(kernel.link.nodes, { kernel, line: kernel.line }, kernel.link.inferred);
  }

  static ofLine(line) {
    const { nodes: own, inferred } = line.link;
    if (line.kernel) return Selection.ofKernel(line.kernel);
    if (line.listing.name === "onnx" && own.length) {
      const family = withDescendants(own[0]);
      if (own.every((node) => family.includes(node))) return Selection.ofNode(own[0], line);
    }
    return new Selection(own, { line }, inferred);
  }

  static ofHash(hash) {
    const asked = new URLSearchParams(hash.slice(1));
    const [pane, number] = (asked.get("line") ?? "").split(":");
    const named = (key, find) => asked.has(key) && find(asked.get(key))[0];
    const node = named("node", nodesCalled);
    const kernel = named("kernel", kernelsCalled);
    const module = named("module", modulesCalled);
    const line = listings.get(pane)?.lines[number - 1];
    if (node) return Selection.ofNode(node);
    if (kernel) return Selection.ofKernel(kernel);
    if (module) return Selection.ofModule(module);
    if (line) return Selection.ofLine(line);
    return new Selection([], { missing: [...asked.values()][0] });
  }

  get hash() {
    const spell = (key, name) => `#${key}=${encodeURIComponent(name).replaceAll("%2F", "/")}`;
    if (this.node) return spell("node", this.node.id);
    if (this.kernel) return spell("kernel", this.kernel.name);
    if (this.module) return spell("module", this.module.path);
    return this.line ? `#line=${this.line.listing.name}:${this.line.row + 1}` : "#";
  }

  /** "recorded" if one node ties the link to the selection with no inference at either end. */
  tieTo(link) {
    const shared = link.nodes.filter((node) => this.members.has(node));
    if (!shared.length) return "";
    const isRecorded = (node) => !link.inferred.has(node) && !this.members.get(node);
    return shared.some(isRecorded) ? "recorded" : "inferred";
  }
}

// A frame in a notebook has no address of its own.
const hasAddress = location.protocol !== "about:";
const views = [];
let selection = new Selection();

/** `from` is the view that asked, which keeps its place. A run of steps by key is one entry of the history. */
function select(next, { from, isStep } = {}) {
  show(next, from);
  if (!hasAddress || next.hash === (location.hash || "#")) return;
  try {
    const method = isStep && history.state?.isStep ? "replaceState" : "pushState";
    history[method]({ isStep }, "", next.hash);
  } catch {
    // Safari limits how often the history may change, and a held key passes that.
  }
}

function show(next, from) {
  selection = next;
  for (const view of views) view.update(view === from);
}
