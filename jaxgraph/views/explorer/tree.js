// The module tree, with the search and the filter by fate that narrow it.

/** Every word must be in the id, the op type or the module, or be the name of a kernel. */
function matcher(query) {
  const tests = query
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean)
    .map((word) => {
      if (word.startsWith("op:")) return (node) => node.op.toLowerCase() === word.slice(3);
      const name = word.replace(/^%/, "");
      return (node) =>
        [node.id, node.op, node.module.path].some((text) => text.toLowerCase().includes(word)) ||
        node.kernels.some((kernel) => kernel.name.toLowerCase() === name);
    });
  return (node) => tests.every((test) => test(node));
}

class Tree {
  #fates = new Set(); // none stands for all
  #matches = new Set(nodes);
  #open = new Set();
  #cursor; // a module or a node

  /** `onFilter` is given a test of whether a node's fate is wanted. */
  constructor(onFilter) {
    this.search = byId("search");
    this.rows = new Rows(byId("tree"), {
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
    this.#cursor = selection.module ?? selection.nodes[0];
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
      else if (key === "ArrowLeft" && parent !== root) this.#pick(parent, true);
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
    const next = isModule(entry) ? Selection.ofModule(entry) : Selection.ofNode(entry);
    select(next, { from: this, isStep });
  }

  #toggle(module) {
    if (!this.#open.delete(module)) this.#open.add(module);
    this.#list();
  }

  #narrow() {
    const query = this.search.value.trim();
    this.#matches = new Set(nodes.filter(this.#isWanted).filter(matcher(query)));
    byId("found").textContent =
      query || this.#fates.size ? counted(this.#matches.size, "node") : "";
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
    const name = this.search.value.trim().replace(/^%/, "");
    const kernel = kernels.find((each) => each.name === name);
    if (kernel && !nodes.some((node) => node.id === name))
      return select(Selection.ofKernel(kernel));
    const matches = [...this.#matches];
    const position = matches.indexOf(selection.node);
    const first =
      step > 0 ? (matches.find((node) => node.id === name) ?? matches[0]) : matches.at(-1);
    const node = position < 0 ? first : matches.at((position + step) % matches.length);
    if (node) select(Selection.ofNode(node), { isStep: position >= 0 });
  }

  #list() {
    const items = [];
    const visit = (module, depth) => {
      for (const entry of module.entries) {
        const count = sum(entry.nodes ?? [entry], (node) => this.#matches.has(node));
        if (count) items.push({ entry, depth, count });
        if (count && this.#open.has(entry)) visit(entry, depth + 1);
      }
    };
    visit(root, 0);
    this.rows.setItems(items);
  }

  #build({ entry, depth, count }) {
    const row = isModule(entry) ? this.#moduleRow(entry, count) : this.#nodeRow(entry);
    row.style.paddingLeft = `${6 + 12 * depth}px`;
    return Object.assign(row, { role: "treeitem", ariaLevel: depth + 1 });
  }

  #moduleRow(module, count) {
    const time = profile && module.seconds ? `${formatSeconds(module.seconds)} · ` : "";
    const detail = element("span", "detail", time + counted(count, "node"));
    const row = element(
      "div",
      "row module",
      element("i", "caret"),
      element("span", "name", module.name),
      detail,
    );
    return Object.assign(row, { title: module.path, ariaExpanded: this.#open.has(module) });
  }

  #nodeRow(node) {
    const prefix = `${node.module.path}/`;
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
