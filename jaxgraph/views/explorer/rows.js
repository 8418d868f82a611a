// A scrolling list that only has elements for the rows in sight.

const ROW_HEIGHT = 20; // --row in the styles
const SPARE_ROWS = 8;

class Rows {
  items = [];
  #drawn = new Map();
  #sheet = element("div", "sheet");

  /** `build` makes an item's element. `decorate` sets what changes with the selection. */
  constructor(viewport, { build, decorate, click }) {
    Object.assign(this, { viewport, build, decorate });
    viewport.append(this.#sheet);
    viewport.addEventListener("scroll", () => this.draw());
    let pressed;
    viewport.addEventListener("mousedown", (event) => (pressed = event));
    viewport.addEventListener("click", (event) => {
      const item = this.itemAt(event);
      // A drag over the text is for copying it.
      const isDrag = pressed && Math.hypot(event.x - pressed.x, event.y - pressed.y) > 6;
      if (item && !isDrag) click(item, event);
    });
    new ResizeObserver(() => this.draw()).observe(viewport);
  }

  get pageSize() {
    return Math.max(1, Math.floor(this.viewport.clientHeight / ROW_HEIGHT));
  }

  itemAt(event) {
    return this.items[event.target.closest(".row")?.dataset.position];
  }

  setItems(items) {
    this.items = items;
    this.#drawn.clear();
    this.#sheet.replaceChildren();
    this.#sheet.style.height = `${items.length * ROW_HEIGHT}px`;
    this.draw();
  }

  draw() {
    const top = Math.floor(this.viewport.scrollTop / ROW_HEIGHT);
    const start = Math.max(0, top - SPARE_ROWS);
    const end = Math.min(this.items.length, top + this.pageSize + SPARE_ROWS);
    for (const [position, row] of this.#drawn) {
      if (position >= start && position < end) continue;
      row.remove();
      this.#drawn.delete(position);
    }
    let following = null; // the elements stay in order, for copying and for screen readers
    for (let position = end - 1; position >= start; position--) {
      if (!this.#drawn.has(position)) this.#add(position, following);
      following = this.#drawn.get(position);
      this.decorate(following, this.items[position]);
    }
  }

  #add(position, following) {
    const row = this.build(this.items[position]);
    row.dataset.position = position;
    row.style.top = `${position * ROW_HEIGHT}px`;
    this.#drawn.set(position, this.#sheet.insertBefore(row, following));
  }

  /** If the row is out of sight, scrolls so that `top` comes first, or else as little as it can. */
  reveal(position, top) {
    const { scrollTop, clientHeight } = this.viewport;
    const highest = position * ROW_HEIGHT;
    const lowest = highest + ROW_HEIGHT - clientHeight;
    const margin = top === undefined ? 0 : 2 * ROW_HEIGHT; // more of a run may follow
    if (position >= 0 && (scrollTop > highest || scrollTop < lowest + margin)) {
      const wanted = top === undefined ? scrollTop : top * ROW_HEIGHT;
      this.viewport.scrollTop = clamp(wanted, lowest, highest);
    }
    this.draw();
  }

  /** The item that a key leads to from `item`, if it is a key that moves. */
  itemAfterKey(key, item) {
    const step = rowsOfKey(key, this.pageSize - 1);
    if (step === undefined) return undefined;
    const position = this.items.indexOf(item);
    const from = position < 0 ? Math.ceil(this.viewport.scrollTop / ROW_HEIGHT) - 1 : position;
    return this.items[clamp(from + step, 0, this.items.length - 1)];
  }
}

/** How far down a key moves, if it is one that does. */
function rowsOfKey(key, page) {
  const steps = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page };
  return { ...steps, End: Infinity, Home: -Infinity }[key];
}
