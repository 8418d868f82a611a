// The module tree, with the search and the filter by fate that narrow it.

const isKernel = (entry) => "flops" in entry;

function selectionOf(entry) {
  if (isKernel(entry)) return Selection.ofKernel(entry);
  return isModule(entry) ? Selection.ofModule(entry) : Selection.ofNode(entry);
}

class Tree {
  #fates = new Set(); // none stands for all
  #matches = new Set(nodes);
  #found; // by the search
  #isNewQuery;
  #open = new Set();
  #cursor; // a module, a node or a kernel that was found

  /** `onFilter` is given a test of whether a node's fate is wanted. */
  constructor(onFilter) {
    this.search = byId("search");
    this.surface = byId("tree");
    this.rows = new Rows(this.surface, {
      build: (item) => this.#build(item),
      decorate: (row, { entry }) => {
        row.dataset.tie = selection.tieTo({ nodes: [entry], inferred: new Set() });
        row.classList.toggle("cursor", entry === this.#cursor);
      },
      click: ({ entry }, event) => {
        const isCaret = event.target.matches(".caret");
        if (isModule(entry) && (isCaret || entry === this.#cursor || !this.#open.has(entry))) {
          this.#toggle(entry);
        }
        if (!isCaret) this.#pick(entry);
      },
    });
    this.search.oninput = () => this.#narrow();
    this.search.onkeydown = (event) => {
      const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.#stepThroughMatches(step);
    };
    for (const fate of program.fates) this.#addChip(fate, onFilter);
    this.#narrow();
  }

  focusSearch() {
    this.search.focus();
    this.search.select();
  }

  clearSearch() {
    this.search.value = "";
    this.#narrow();
  }

  update(isOrigin) {
    if (isOrigin) return this.rows.reveal(this.#position());
    const kernel = this.#found.kernels.find((each) => each === selection.kernel);
    this.#cursor = kernel ?? selection.module ?? selection.nodes[0];
    const home = selection.module?.parent ?? selection.nodes[0]?.module;
    for (const module of ancestors(home)) this.#open.add(module);
    this.#list();
    this.rows.reveal(this.#position(), this.#position() - Math.floor(this.rows.pageSize / 2));
  }

  press(key) {
    const entry = this.#cursor;
    const isOpen = this.#open.has(entry);
    if (entry && (key === "ArrowLeft" || key === "ArrowRight")) {
      const parent = isModule(entry) ? entry.parent : entry.module;
      if (isModule(entry) && isOpen === (key === "ArrowLeft")) this.#toggle(entry);
      else if (key === "ArrowLeft" && parent && parent !== root) this.#pick(parent, true);
      return true;
    }
    const item = this.rows.itemAfterKey(key, this.rows.items[this.#position()]);
    if (item) this.#pick(item.entry, true);
    return Boolean(item);
  }

  #isWanted = (node) => !this.#fates.size || this.#fates.has(node.fate);
  #position = () => this.rows.items.findIndex((item) => item.entry === this.#cursor);

  #addChip(fate, onFilter) {
    const count = nodes.filter((node) => node.fate === fate).length;
    const toggle = () => {
      if (!this.#fates.delete(fate)) this.#fates.add(fate);
      chip.ariaPressed = this.#fates.has(fate);
      this.#narrow();
      onFilter(this.#isWanted);
    };
    const chip = button(
      "chip",
      toggle,
      element("i", `dot ${fate}`),
      `${fate} `,
      element("b", "", `${count}`),
    );
    chip.ariaPressed = false;
    if (count) byId("fates").append(chip);
  }

  #pick(entry, isStep) {
    this.#cursor = entry;
    select(selectionOf(entry), { from: this, isStep });
  }

  #toggle(module) {
    if (!this.#open.delete(module)) this.#open.add(module);
    this.#list();
  }

  #narrow() {
    const query = this.search.value.trim();
    this.#found = search(query);
    this.#isNewQuery = true;
    this.#matches = new Set(this.#found.nodes.filter(this.#isWanted));
    const { length } = this.#found.kernels;
    const counts =
      counted(this.#matches.size, "node") + (length ? `, ${counted(length, "kernel")}` : "");
    byId("found").textContent = query || this.#fates.size ? counts : "";
    this.#open = new Set(query || this.#matches.size <= 40 ? modules.values() : []);
    // A lone module says nothing until it is open.
    for (let module = root; module;) {
      this.#open.add(module);
      const inner = module.entries.filter(isModule);
      module = inner.length === 1 && inner[0];
    }
    this.rows.viewport.scrollTop = 0;
    this.update(false);
  }

  #stepThroughMatches(step) {
    const matches = unique([...this.#found.exact, ...this.#matches, ...this.#found.kernels]);
    const current = selection.kernel ?? selection.node ?? selection.module;
    const position = this.#isNewQuery ? -1 : matches.indexOf(current);
    const entry = matches.at(position < 0 ? Math.min(step, 0) : (position + step) % matches.length);
    this.#isNewQuery = false;
    if (entry) select(selectionOf(entry), { isStep: position >= 0 });
  }

  /** Nodes and kernels that the query names in full come first, outside their modules. */
  #list() {
    const first = new Set(
      this.#found.exact.filter((entry) => isKernel(entry) || this.#matches.has(entry)),
    );
    const isListed = (node) => this.#matches.has(node) && !first.has(node);
    const items = [...first].map((entry) => ({ entry, depth: 0 }));
    const visit = (module, depth) => {
      for (const entry of module.entries) {
        const count = sum(entry.nodes ?? [entry], isListed);
        if (count) items.push({ entry, depth, count });
        if (count && this.#open.has(entry)) visit(entry, depth + 1);
      }
    };
    visit(root, 0);
    for (const entry of this.#found.kernels) if (!first.has(entry)) items.push({ entry, depth: 0 });
    this.rows.setItems(items);
  }

  #build({ entry, depth, count }) {
    let row;
    if (isKernel(entry)) row = this.#kernelRow(entry);
    else row = isModule(entry) ? this.#moduleRow(entry, count) : this.#nodeRow(entry, depth);
    row.style.paddingLeft = `${6 + 12 * depth}px`;
    return Object.assign(row, { role: "treeitem", ariaLevel: depth + 1 });
  }

  #moduleRow(module, count) {
    const time = profile && module.seconds ? `${formatSeconds(module.seconds)} own · ` : "";
    const detail = element("span", "detail", time + counted(count, "node"));
    if (time) detail.title = "Its own time is that of the kernels that hold only its nodes";
    const row = element(
      "div",
      "row module",
      element("i", "caret"),
      element("span", "name", module.name),
      detail,
    );
    return Object.assign(row, { title: module.path, ariaExpanded: this.#open.has(module) });
  }

  #kernelRow({ name, kind, link }) {
    const detail = element("span", "detail", link.nodes[0]?.shortId ?? kind);
    return titled(element("div", "row found-kernel", element("code", "name", name), detail), name);
  }

  #nodeRow(node, depth) {
    const prefix = depth ? `${node.module.path}/` : "/";
    const id = node.id.replace(/^\//, "");
    const name = element(
      "span",
      "name",
      (id.startsWith(prefix) && id.slice(prefix.length)) || node.id,
    );
    const row = element(
      "div",
      "row",
      element("i", `dot ${node.fate}`),
      name,
      element("span", "detail", node.op),
    );
    return titled(row, `${node.id}: ${node.fate}`);
  }
}
