// Which vertices are in the picture and which boxes are open. The one changes without the other.

const FIRST_ITEMS = 60; // boxes open at first, level by level, while the picture has no more

const boxesAround = (item) => (item?.parent ? [item.parent, ...boxesAround(item.parent)] : []);
const boxesIn = (box) => [box, ...box.children.filter(isBox).flatMap(boxesIn)];

/** The item itself, or the folded box that hides it. */
const drawn = (item) => boxesAround(item).findLast((box) => !box.isOpen) ?? item;

/** Opens the boxes that hide an item, and returns whether there were any. */
function unfoldTo(item) {
  const closed = boxesAround(item).filter((box) => !box.isOpen);
  for (const box of closed) box.isOpen = true;
  invalidate(closed[0]);
  return closed.length > 0;
}

/** The vertex that a selection is shown by: its node's, or else the first that does something. */
function vertexOf({ node, nodes: members }) {
  const own = members.map((each) => each.vertex).filter(Boolean);
  return node?.vertex ?? own.find((vertex) => !vertex.isIdle) ?? own[0];
}

class Nesting {
  top; // the outermost box
  showsIdle = vertices.length <= FIRST_ITEMS;
  #guest; // an idle vertex that is shown because it was selected
  #leaves; // by vertex
  #wasOpen = new Map(); // by module and then by vertex, since a module may have several boxes

  constructor() {
    this.#build();
    let count = this.top.children.length;
    for (let level = this.top.children.filter(isBox); level.length;) {
      count += sum(level, (box) => box.children.length - 1);
      if (count > FIRST_ITEMS && level.length > 1) break;
      for (const box of level) box.isOpen = true;
      level = level.flatMap((box) => box.children.filter(isBox));
    }
  }

  /** Adds the selection's vertex if it is hidden, and returns whether it was. */
  admit(selected) {
    const vertex = vertexOf(selected);
    if (!vertex || this.#leaves.has(vertex)) return false;
    this.#guest = vertex;
    this.#rebuild();
    return true;
  }

  toggleIdle(selected) {
    this.showsIdle = !this.showsIdle;
    this.#guest = vertexOf(selected);
    this.#rebuild();
  }

  /** The leaf of a selection's vertex, or the box of its module. */
  itemOf(selected) {
    const leaf = this.#leaves.get(vertexOf(selected));
    const isWithin = (box) =>
      box.parent && box.leaves.every((each) => each.path.includes(selected.module));
    return boxesAround(leaf).findLast(isWithin) ?? leaf;
  }

  /** What is now drawn for an item of an earlier picture, if anything is. */
  counterpart(item) {
    const { vertex } =
      (item?.leaves ?? [item]).find((each) => this.#leaves.has(each?.vertex)) ?? {};
    const leaf = this.#leaves.get(vertex);
    const isSame = (box) => isBox(item) && box.parent && box.module === item.module;
    return drawn(boxesAround(leaf).find(isSame) ?? leaf);
  }

  #build() {
    const isShown = (vertex) => this.showsIdle || !vertex.isIdle || vertex === this.#guest;
    this.top = Object.assign(nest(isShown), { isOpen: true });
    this.#leaves = new Map(
      this.top.leaves.filter((leaf) => leaf.vertex).map((leaf) => [leaf.vertex, leaf]),
    );
  }

  /** A box is as it last was. One that is new is open if it would hide what was there before. */
  #rebuild() {
    for (const { module, leaves, isOpen = false } of boxesIn(this.top).slice(1)) {
      if (!this.#wasOpen.has(module)) this.#wasOpen.set(module, new Map());
      for (const { vertex } of leaves) if (vertex) this.#wasOpen.get(module).set(vertex, isOpen);
    }
    const before = this.#leaves;
    this.#build();
    for (const box of boxesIn(this.top).slice(1)) {
      const own = box.leaves.map((leaf) => leaf.vertex);
      const kept = own.filter((vertex) => before.has(vertex));
      const states = (kept.length ? kept : own).map((x) => this.#wasOpen.get(box.module)?.get(x));
      box.isOpen = states.includes(true) || (kept.length > 0 && !states.includes(false));
    }
  }
}
