// The drawn graph: what is selected and unfolded, and what clicks and keys do.
// After a fold, a key or a resize the selection is in view, and no other box has opened or closed.

const PAN_STEP = 80;
const ZOOM_STEP = 1.25;
const ARROWS = new Map([
  ["ArrowLeft", [-1, 0]],
  ["ArrowRight", [1, 0]],
  ["ArrowUp", [0, -1]],
  ["k", [0, -1]],
  ["ArrowDown", [0, 1]],
  ["j", [0, 1]],
]);

class Graph {
  #nesting = new Nesting();
  #scene;
  #width; // of the surface, when the picture was last placed in it
  #cursor; // the drawn item that stands for the selection
  #step; // the last one by an arrow: where it came `from`, and the `choices` that it had
  #clicked; // the box that a second click would fold or unfold

  constructor(section) {
    this.section = section;
    const part = (selector) => section.querySelector(selector);
    Object.assign(this, {
      surface: part("svg"),
      colour: part("select"),
      key: part("output"),
      idle: part(".idle"),
    });
    this.viewport = new Viewport(this.surface, (left) => this.#scene.pinTitles(left));
    this.surface.onclick = (event) => this.viewport.wasDragged || this.#click(event);
    this.colour.onchange = () => this.#paint();
    for (const [selector, act] of Object.entries({
      ".idle": () => this.#toggleIdle(),
      ".save": () => this.#save(),
      ".smaller": () => this.viewport.zoomAt(1 / ZOOM_STEP, this.#cursor),
      ".larger": () => this.viewport.zoomAt(ZOOM_STEP, this.#cursor),
      ".fit": () => this.viewport.fit(this.#nesting.top),
    })) {
      part(selector).onclick = () => {
        act();
        this.surface.focus();
      };
    }
    this.#draw();
    this.restore();
    new ResizeObserver(() => this.restore()).observe(this.surface);
  }

  update(isOrigin) {
    let hasChanged = this.#scene.chosen !== selection.kernel;
    if (!isOrigin) {
      this.#step = undefined;
      hasChanged = this.#nesting.admit(selection) || hasChanged;
      this.#cursor = this.#nesting.itemOf(selection);
      hasChanged = unfoldTo(this.#cursor) || hasChanged;
    }
    if (hasChanged) this.#draw();
    this.#light();
    if (!isOrigin) this.#goToCursor();
  }

  /** After a resize. The pane has no size while it is hidden, or before a notebook shows it. */
  restore() {
    const { clientWidth, clientHeight } = this.surface;
    if (!clientWidth || !clientHeight) return;
    const { top } = this.#nesting;
    if (this.#width) this.viewport.pan((clientWidth - this.#width) / 2, 0);
    else this.viewport.open(top, this.#scene.stops);
    this.#width = clientWidth;
    this.viewport.nudge(top);
    this.#keepInView();
  }

  press(key, { shiftKey }) {
    const [dx, dy] = ARROWS.get(key) ?? [];
    const item = this.#cursor;
    if (ARROWS.has(key) && shiftKey) {
      this.viewport.pan(-dx * PAN_STEP, -dy * PAN_STEP);
      return true;
    }
    if (dx) this.#stepAside(dx);
    else if (dy) this.#walk(dy);
    else if (key === "+" || key === "=") this.viewport.zoomAt(ZOOM_STEP, item);
    else if (key === "-") this.viewport.zoomAt(1 / ZOOM_STEP, item);
    else if (key === "f") this.viewport.fit(this.#nesting.top);
    else if (key === "Enter" && item && isBox(item)) this.#toggle(item);
    else if (key === "Backspace" && item?.parent.parent) this.#toggle(item.parent);
    else return false;
    this.#keepInView();
    return true;
  }

  #draw() {
    this.idle.ariaPressed = this.#nesting.showsIdle;
    this.#scene = new Scene(this.#nesting.top, selection.kernel);
    this.surface.replaceChildren(this.#scene.element);
    this.viewport.pan(0, 0);
    this.#paint();
  }

  #paint() {
    this.key.textContent = this.key.title = paint(this.#scene, this.colour.value);
  }

  #light() {
    const vertex = selection.node?.vertex;
    const touched = new Set(vertex ? [...vertex.reads, ...vertex.outputs] : []);
    for (const [item, made] of this.#scene.items) {
      const isLit = !item.isOpen || item === this.#cursor;
      made.dataset.tie = isLit ? selection.tieTo({ nodes: item.nodes, inferred: new Set() }) : "";
      made.classList.toggle("cursor", item === this.#cursor);
    }
    for (const [tensor, made] of this.#scene.edges)
      made.classList.toggle("lit", touched.has(tensor));
    for (const [kernel, made] of this.#scene.outlines)
      made.classList.toggle("lit", kernel === selection.kernel);
  }

  /** An open box shows its beginning, and as much of the rest as there is room for. */
  #showCursor() {
    const item = this.#cursor;
    if (!item || !this.surface.clientWidth) return;
    if (!item.isOpen) return this.viewport.reveal(item);
    this.viewport.nudge(item);
    this.viewport.nudge(headOf(item));
  }

  #goToCursor() {
    if (this.#cursor) this.viewport.makeLegible(this.#cursor);
    this.#showCursor();
  }

  /** The reader may be anywhere within an open box. */
  #keepInView() {
    if (!this.#cursor?.isOpen || !this.viewport.sightOf(this.#cursor)) this.#showCursor();
  }

  #inSight() {
    return this.#scene.stops.filter((item) => this.viewport.sightOf(item));
  }

  /** The box becomes the selection, and the middle of its top stays where it is. */
  #toggle(box) {
    const before = { ...box };
    box.isOpen = !box.isOpen;
    invalidate(box);
    this.#draw();
    this.viewport.follow(before, box);
    this.#pick(box, { isStep: true });
    this.#showCursor();
  }

  /** The selection stays where it is, or else something that is in sight. */
  #toggleIdle() {
    const nesting = this.#nesting;
    const anchors = [this.#cursor, ...this.#inSight()];
    nesting.toggleIdle(selection);
    this.#cursor = nesting.counterpart(this.#cursor) ?? drawn(nesting.itemOf(selection));
    this.#step = undefined;
    this.#draw();
    this.#light();
    const anchor = anchors.find((item) => nesting.counterpart(item));
    if (anchor) this.viewport.follow(anchor, nesting.counterpart(anchor));
    else this.viewport.open(nesting.top, this.#scene.stops);
    this.#keepInView();
  }

  /** The first click may have changed the picture, so a second one is never taken by itself. */
  #click(event) {
    const earlier = this.#clicked;
    this.#clicked = undefined;
    if (event.detail > 1) return earlier && this.#toggle(earlier);
    const { item, tensor, kernel } =
      this.#scene.subjects.get(event.target.closest(".vertex, .box, .ground, .edge, .outline")) ??
      {};
    if (event.target.closest(".fold")) this.#toggle(item);
    else if (kernel) this.#pickKernel(kernel);
    else if (tensor ?? item?.tensor) this.#pickEnd(tensor?.carried ?? tensor ?? item.tensor);
    else if (item) {
      this.#pick(item);
      if (isBox(item)) this.#clicked = item;
    }
  }

  #pick(item, { isStep, step } = {}) {
    if (!item?.nodes.length) return;
    let next = isBox(item) ? new Selection(item.nodes) : Selection.ofNode(item.nodes[0]);
    if (isBox(item) && item.module) next = Selection.ofModule(item.module);
    this.#cursor = item;
    this.#step = step;
    select(next, { from: this, isStep });
  }

  #pickKernel(kernel) {
    const holds = (item) => kernelsOf(item.nodes).includes(kernel);
    this.#cursor = this.#inSight().find(holds) ?? this.#scene.stops.find(holds);
    this.#step = undefined;
    select(Selection.ofKernel(kernel), { from: this });
  }

  /** What makes a tensor, or else the first of its readers. */
  #pickEnd(tensor) {
    this.#pick(
      this.#scene.stopsAt("writes", [tensor])[0] ?? this.#scene.stopsAt("reads", [tensor])[0],
    );
    this.#showCursor();
  }

  /** To the nearest producer or consumer, or back to where the last step came from. */
  #walk(direction) {
    const from = this.#cursor;
    let choices;
    if (!from) choices = this.#inSight().length ? this.#inSight() : this.#scene.stops;
    else if (direction < 0) choices = this.#scene.stopsAt("writes", from.reads);
    else choices = from.isOpen ? firstRank(from) : this.#scene.stopsAt("reads", from.writes);
    if (direction < 0) choices = choices.toSorted((a, b) => b.top - a.top);
    const next = choices.includes(this.#step?.from) ? this.#step.from : choices[0];
    this.#stepTo(next, { from, choices });
  }

  #stepAside(direction) {
    const choices = this.#step?.choices;
    if (!choices) return;
    const position = choices.indexOf(this.#cursor) + direction;
    this.#stepTo(choices.at(position % choices.length), this.#step);
  }

  #stepTo(item, step) {
    this.#pick(item, { isStep: true, step });
    this.#goToCursor();
  }

  #save() {
    const background = getComputedStyle(this.surface).backgroundColor;
    const href = URL.createObjectURL(standalone(this.#scene, this.#nesting.top, background));
    Object.assign(element("a"), { href, download: `${program.stem}.svg` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}

/** The topmost items of an open box, other than inputs. */
function firstRank(box) {
  const items = box.children.filter((item) => item.nodes.length);
  const top = Math.min(...items.map((item) => item.top));
  return items.filter((item) => item.top === top);
}

/** The rectangle from the top of an open box to the first node or folded box in it. */
function headOf(box) {
  let first = box;
  while (first.isOpen && firstRank(first).length) [first] = firstRank(first);
  const { left, top, width, height } = first;
  return { left, width, top: box.top, height: top + height - box.top };
}
