// The drawn graph: what is unfolded, what the colours show, and what clicks and keys do.

const FIRST_ITEMS = 60; // boxes open at first, level by level, while the picture has no more
const LEGIBLE = 0.9; // a scale at which names are easy to read
const ERROR_DECADES = 3; // below the largest error, over which the colour fades
const PAN_STEP = 80;

/** How an amount is had for some nodes, shown as a colour, and spelled. */
const MEASURES = {
  time: {
    of: (members) => timeOf(members).seconds,
    heat: (seconds, most) => seconds / most,
    format: formatSeconds,
  },
  error: {
    of: (members) => Math.sqrt(sum(members, (node) => (node.error ?? 0) ** 2)),
    heat: (error, most) => 1 + Math.log10(error / most) / ERROR_DECADES,
    format: formatError,
  },
  get accumulated() {
    return {
      ...this.error,
      of: (members) => members.findLast((node) => node.error !== undefined)?.accumulated ?? 0,
    };
  },
};

class Graph {
  #top; // the outermost box
  #leaves; // by vertex
  #scene;
  #width; // of the surface, when the picture was last placed in it
  #outlined; // the kernel that the scene was drawn for
  #showsIdle = vertices.length <= FIRST_ITEMS;
  #revealed = []; // boxes that opened only to show the selection
  #choices = []; // the nodes that the last step could have gone to

  constructor(section) {
    this.section = section;
    const part = (selector) => section.querySelector(selector);
    Object.assign(this, {
      surface: part("svg"),
      colour: part("select"),
      key: part("output"),
      idle: part(".idle"),
    });
    this.viewport = new Viewport(this.surface);
    this.surface.onclick = (event) => this.viewport.wasDragged || this.#click(event);
    this.colour.onchange = () => this.#paint();
    this.idle.onclick = () => {
      this.#showsIdle = !this.#showsIdle;
      this.#build();
      this.#light();
    };
    part(".fit").onclick = () => this.viewport.fit(this.#top);
    part(".save").onclick = () => this.#save();
    this.#build();
    // A notebook may load the frame before it has a size.
    new ResizeObserver(() => {
      if (this.#width) this.viewport.pan((this.surface.clientWidth - this.#width) / 2, 0);
      else this.restore();
      this.#width = this.surface.clientWidth;
    }).observe(this.surface);
  }

  update(isOrigin) {
    const picked = selection.node?.vertex;
    if (picked && !this.#leaves.has(picked)) {
      this.#showsIdle = true;
      this.#build();
    }
    if (this.#unfoldToSelection(isOrigin) || this.#outlined !== selection.kernel) this.#draw();
    this.#light();
    if (!isOrigin) this.#bringUp();
  }

  restore() {
    this.#width = this.surface.clientWidth;
    this.viewport.fit(this.#top, LEGIBLE);
    this.#bringUp();
  }

  press(key, { shiftKey }) {
    const [dx, dy] =
      {
        ArrowLeft: [-1, 0],
        ArrowRight: [1, 0],
        ArrowUp: [0, -1],
        k: [0, -1],
        ArrowDown: [0, 1],
        j: [0, 1],
      }[key] ?? [];
    const item = this.#selectedItem();
    if (dx !== undefined && shiftKey) this.viewport.pan(-dx * PAN_STEP, -dy * PAN_STEP);
    else if (dx)
      this.#stepTo(
        this.#choices.at((this.#choices.indexOf(selection.node) + dx) % this.#choices.length),
      );
    else if (dy) this.#walk(dy);
    else if ("+=-".includes(key)) this.viewport.zoom(key === "-" ? 0.8 : 1.25);
    else if (key === "f") this.viewport.fit(this.#top);
    else if (key === "Enter" && item && isBox(item)) this.#toggle(item);
    else if (key === "Backspace" && item?.parent.parent) {
      this.#toggle(item.parent);
      this.#pick(item.parent, true);
    } else return false;
    return true;
  }

  #build() {
    this.idle.ariaPressed = this.#showsIdle;
    this.#top = Object.assign(
      nest((vertex) => this.#showsIdle || !vertex.isIdle),
      { isOpen: true },
    );
    this.#leaves = new Map(
      this.#top.leaves.filter((leaf) => leaf.vertex).map((leaf) => [leaf.vertex, leaf]),
    );
    let count = this.#top.children.length;
    for (let level = this.#top.children.filter(isBox); level.length;) {
      count += sum(level, (box) => box.children.length - 1);
      if (count > FIRST_ITEMS && level.length > 1) break;
      for (const box of level) box.isOpen = true;
      level = level.flatMap((box) => box.children.filter(isBox));
    }
    this.#revealed = [];
    this.#unfoldToSelection(false);
    this.#draw();
    this.restore();
  }

  /** The leaf of the selection's heaviest node, or the box of its module. */
  #selectedItem() {
    const vertex = selection.nodes.find((node) => this.#leaves.has(node.vertex))?.vertex;
    const leaf = this.#leaves.get(vertex);
    if (!leaf || !selection.module) return leaf;
    const isWithin = (item) => item.leaves.every((each) => each.path.includes(selection.module));
    let item = leaf;
    while (item.parent.parent && isWithin(item.parent)) item = item.parent;
    return item;
  }

  /** Whether that changed anything. Boxes that an earlier selection opened fold again. */
  #unfoldToSelection(keepsOthers) {
    const needed = [];
    for (let box = this.#selectedItem()?.parent; box; box = box.parent) needed.push(box);
    const stale =
      keepsOthers || !needed.length ? [] : this.#revealed.filter((box) => !needed.includes(box));
    const closed = needed.filter((box) => !box.isOpen);
    this.#revealed = [...this.#revealed.filter((box) => !stale.includes(box)), ...closed];
    for (const box of [...stale, ...closed]) {
      box.isOpen = closed.includes(box);
      invalidate(box);
    }
    return stale.length + closed.length > 0;
  }

  #draw() {
    this.#outlined = selection.kernel;
    this.#scene = new Scene(this.#top, selection.kernel);
    this.surface.replaceChildren(this.#scene.element);
    this.viewport.pan(0, 0);
    this.#paint();
  }

  #bringUp() {
    const item = this.#selectedItem();
    if (!this.#scene.items.has(item)) return;
    if (this.viewport.scale < LEGIBLE * 0.8) this.viewport.zoom(LEGIBLE / this.viewport.scale);
    this.viewport.reveal(item);
  }

  /** The box's corner stays under the pointer. */
  #toggle(box) {
    const { left, top } = box;
    box.isOpen = !box.isOpen;
    this.#revealed = this.#revealed.filter((each) => each !== box);
    invalidate(box);
    this.#draw();
    this.#light();
    const { scale } = this.viewport;
    this.viewport.pan((left - box.left) * scale, (top - box.top) * scale);
  }

  #light() {
    const touched = new Set(
      selection.node?.vertex
        ? [...selection.node.vertex.reads, ...selection.node.vertex.outputs]
        : [],
    );
    const current = this.#selectedItem();
    for (const [item, made] of this.#scene.items) {
      const isLit = !item.isOpen || item === current;
      made.dataset.tie = isLit ? selection.tieTo({ nodes: item.nodes, inferred: new Set() }) : "";
    }
    for (const [tensor, made] of this.#scene.edges)
      made.classList.toggle("lit", touched.has(tensor));
    for (const [kernel, made] of this.#scene.outlines)
      made.classList.toggle("lit", kernel === selection.kernel);
  }

  #paint() {
    const measure = MEASURES[this.colour.value];
    const closed = [...this.#scene.items].filter(([item]) => !item.isOpen && item.nodes.length);
    const amounts = closed.map(([item]) => measure?.of(item.nodes) ?? 0);
    const most = amounts.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
    closed.forEach(([item, made], i) => {
      made.dataset.colour = measure ? "heat" : isBox(item) ? "" : item.nodes[0].fate;
      made.style.setProperty(
        "--heat",
        amounts[i] && clamp(measure.heat(amounts[i], most || 1), 0, 1),
      );
    });
    this.key.textContent = most ? `The deepest colour is ${measure.format(most)}` : "";
  }

  #click(event) {
    const { item, tensor, kernel } =
      this.#scene.subjects.get(event.target.closest(".vertex, .box, .edge, .outline")) ?? {};
    const isFolding = item && isBox(item) && (event.target.closest(".fold") || event.detail === 2);
    if (isFolding) this.#toggle(item);
    else if (kernel) select(Selection.ofKernel(kernel), { from: this });
    else if (tensor ?? item?.tensor) this.#stepTo(nodesAt(tensor ?? item.tensor)[0], false);
    else if (item) this.#pick(item, false);
  }

  #pick(item, isStep) {
    if (!item.nodes.length) return;
    let next = isBox(item) ? new Selection(item.nodes) : Selection.ofNode(item.nodes[0]);
    if (isBox(item) && item.module) next = Selection.ofModule(item.module);
    select(next, { from: this, isStep });
  }

  /** To the first producer or consumer. Without a selection, to an end of the graph. */
  #walk(direction) {
    const own = new Set(selection.nodes.map((node) => node.vertex).filter(Boolean));
    const from = selection.node?.vertex ? [selection.node.vertex] : [...own];
    const next = (vertex) =>
      direction > 0
        ? vertex.outputs.flatMap((tensor) => tensor.readers)
        : vertex.reads.map((tensor) => tensor.writer);
    const ends = [...this.#leaves.keys()].slice(...(direction > 0 ? [0, 1] : [-1]));
    const found = from.length
      ? unique(from.flatMap(next)).filter((each) => !from.includes(each))
      : ends;
    const choices = found
      .filter((vertex) => this.#leaves.has(vertex))
      .flatMap((vertex) => vertex.nodes.slice(0, 1));
    if (choices.length) this.#stepTo((this.#choices = choices)[0]);
  }

  #stepTo(node, isStep = true) {
    if (!node) return;
    select(Selection.ofNode(node), { from: this, isStep });
    this.#bringUp();
  }

  #save() {
    const background = getComputedStyle(this.surface).backgroundColor;
    const href = URL.createObjectURL(standalone(this.#scene, this.#top, background));
    Object.assign(element("a"), {
      href,
      download: `${program.title.replace(/\.onnx$/, "")}.svg`,
    }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
