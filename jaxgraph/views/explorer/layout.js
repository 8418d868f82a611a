// Sugiyama's layered layout, one box at a time. An edge crosses a box's border at a port.

const GAP_X = 22;
const GAP_LANES = 9; // between two edges that pass a rank
const GAP_Y = 40;
const PADDING = 16;
const SWEEPS = 4;

/**
 * Gives an item `width`, `height` and `ports`: for each of its tensors, where it meets the border.
 * An open box also gets `edges`, and its children `x` and `y` within it.
 */
function layOut(item, sizeOf) {
  if (item.ports) return;
  const size = sizeOf(item);
  if (item.isOpen) {
    for (const child of item.children) layOut(child, sizeOf);
    layOutChildren(item, size);
    return;
  }
  Object.assign(item, size, { ports: new Map() });
  for (const side of [item.reads, item.writes]) {
    const step = Math.min(24, item.width / (side.length + 1));
    side.forEach((tensor, i) =>
      item.ports.set(tensor, item.width / 2 + (i - (side.length - 1) / 2) * step),
    );
  }
}

/** Forgets the layout of a box that has changed, and of those around it. */
function invalidate(box) {
  for (; box; box = box.parent) box.ports = undefined;
}

function layOutChildren(box, header) {
  const { ranks, links: hops, ports } = ranked(box);
  order(ranks);
  const inner = place(ranks);
  box.width = Math.max(inner + 2 * PADDING, header.width);
  let y = 0;
  ranks.forEach((rank, position) => {
    const height = position
      ? rank.reduce((most, cell) => Math.max(most, cell.item?.height ?? 0), 0)
      : header.height;
    for (const cell of rank) {
      Object.assign(cell, { x: cell.x + (box.width - inner) / 2, top: y, bottom: y + height });
      if (cell.item) Object.assign(cell.item, { x: cell.x, y });
    }
    box.height = y;
    y += height + (position && position < ranks.length - 2 ? GAP_Y : GAP_Y / 2);
  });
  box.ports = new Map(ports.map((cell) => [cell.tensor, cell.x]));
  box.edges = hops.map(({ tensor, from, to }) => ({
    tensor,
    from: from.item,
    to: to.item,
    start: from.top + (from.item?.height ?? 0),
    points: [portX(from, tensor), from.bottom, portX(to, tensor), to.top],
  }));
}

const portX = (cell, tensor) => cell.x + (cell.item?.ports.get(tensor) ?? 0);

/** Cells in ranks, linked only to the next rank. A long edge is a lane of cells without an item. */
function ranked(box) {
  const cell = (rank, content) => ({ rank, ...content, above: [], below: [], x: 0 });
  const entries = box.reads.map((tensor) => cell(0, { tensor }));
  const writers = new Map(entries.map((each) => [each.tensor, each]));
  const readers = new Map();
  const cells = box.children.map((item) => {
    const made = cell(1, { item });
    for (const tensor of item.reads) {
      made.rank = Math.max(made.rank, writers.get(tensor).rank + 1);
      listAt(readers, tensor).push(made);
    }
    for (const tensor of item.writes) writers.set(tensor, made);
    return made;
  });
  const last = cells.reduce((most, each) => Math.max(most, each.rank), 0) + 1;
  const exits = box.writes.map((tensor) => cell(last, { tensor }));
  for (const each of exits) listAt(readers, each.tensor).push(each);
  // A side branch sinks to its readers, where that makes no edge longer on the whole.
  for (const each of cells.toReversed()) {
    const { reads, writes } = each.item;
    const isShared = reads.some((tensor) => readers.get(tensor).length > 1);
    if (isShared || reads.length > writes.length) continue;
    const below = writes.flatMap((tensor) => readers.get(tensor)).filter((reader) => reader.item);
    if (below.length)
      each.rank = below.reduce((least, reader) => Math.min(least, reader.rank), last) - 1;
  }

  const ranks = Array.from({ length: last + 1 }, () => []);
  for (const each of [...entries, ...cells, ...exits]) ranks[each.rank].push(each);
  const hops = [];
  const link = (tensor, from, to) => {
    const hop = { tensor, from, to };
    for (const list of [hops, from.below, to.above]) list.push(hop);
    return to;
  };
  for (const [tensor, targets] of readers) {
    let from = writers.get(tensor);
    for (const target of targets.toSorted((a, b) => a.rank - b.rank)) {
      while (from.rank < target.rank - 1) {
        from = link(tensor, from, cell(from.rank + 1, { tensor }));
        ranks[from.rank].push(from);
      }
      link(tensor, from, target);
    }
  }
  return { ranks, links: hops, ports: [...entries, ...exits] };
}

/** Calls `visit` with each rank, and the side and the end of the links that lead to the last one. */
function sweep(ranks, visit) {
  for (let round = 0; round < SWEEPS; round++) {
    for (const rank of ranks.toReversed()) visit(rank, "below", "to");
    for (const rank of ranks) visit(rank, "above", "from");
  }
}

/** Fewer crossings, by the barycentres of each cell's neighbours. */
function order(ranks) {
  const number = (rank) => rank.forEach((cell, i) => (cell.position = i / rank.length));
  ranks.forEach(number);
  sweep(ranks, (rank, side, end) => {
    const at = ({ [end]: other, tensor }) =>
      other.position + portX(other, tensor) / (other.item?.width ?? 1) / ranks[other.rank].length;
    for (const cell of rank)
      cell.centre = cell[side].length ? sum(cell[side], at) / cell[side].length : cell.position;
    number(rank.sort((a, b) => a.centre - b.centre));
  });
}

/** Sets each cell's `x`, so that edges are as upright as the order lets them be. Returns the width. */
function place(ranks) {
  for (const rank of ranks) pack(rank, () => [0, 1]);
  sweep(ranks, (rank, side, end) =>
    pack(rank, (cell) => {
      const hops = cell[side];
      if (!hops.length) return [cell.x, 0.01];
      // An edge between two items counts most, so that the model's spine is straight.
      const weight = (hop) => (!hop[end].item === !cell.item ? 8 : 1);
      const total = sum(hops, weight);
      const shift = sum(
        hops,
        (hop) => weight(hop) * (portX(hop[end], hop.tensor) - portX(cell, hop.tensor)),
      );
      return [cell.x + shift / total, total];
    }),
  );
  const cells = ranks.flat();
  const left = cells.reduce((least, cell) => Math.min(least, cell.x), Infinity);
  for (const cell of cells) cell.x -= left;
  return cells.reduce((most, cell) => Math.max(most, cell.x + (cell.item?.width ?? 0)), 0);
}

/** The least-squares places that keep a rank's order and gaps: pooling of adjacent violators. */
function pack(rank, wishOf) {
  const pools = [];
  let offset = 0;
  rank.forEach((cell, i) => {
    const before = rank[i - 1];
    if (before)
      offset += (before.item?.width ?? 0) + (before.item || cell.item ? GAP_X : GAP_LANES);
    const [x, weight] = wishOf(cell);
    const pool = { start: i, weight, moment: weight * (x - (cell.offset = offset)) };
    while (pools.length && pools.at(-1).moment / pools.at(-1).weight > pool.moment / pool.weight) {
      const { start, weight: more, moment } = pools.pop();
      Object.assign(pool, { start, weight: pool.weight + more, moment: pool.moment + moment });
    }
    pools.push(pool);
  });
  pools.forEach(({ start, weight, moment }, i) => {
    for (const cell of rank.slice(start, pools[i + 1]?.start))
      cell.x = cell.offset + moment / weight;
  });
}
