// The laid-out boxes as SVG: modules' grounds, then kernels' outlines, edges, items and types.

const LONGEST_LABEL = 30;
const SHAPE_LINES = [17, 29]; // where a type may stand under its writer; else only in the tooltip
const FONTS = { title: "600 12px system-ui, sans-serif", faint: "10px system-ui, sans-serif" };

const swatch = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

function widthOf(text, style) {
  swatch.font = FONTS[style];
  return Math.ceil(swatch.measureText(text).width);
}

const cropped = (text) =>
  text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text;

/** How many nodes a box has, and why that is fewer than its module has in the tree. */
function countOf({ module, nodes: members }) {
  const [own, all] = [new Set(members), module?.nodes ?? members];
  const missing = all.filter((node) => !own.has(node));
  if (!missing.length) return [counted(all.length, "node")];
  const idle = sum(missing, (node) => Boolean(node.vertex?.isIdle));
  const reasons = [
    idle && `${idle} folded or dead`,
    missing.length > idle && `${missing.length - idle} drawn elsewhere`,
  ];
  const count = `${(all.length - missing.length).toLocaleString("en")} of ${counted(all.length, "node")}`;
  return [count, `Not in this box: ${reasons.filter(Boolean).join(", ")}`];
}

/** An item's title, the line under it, and maybe a tooltip for that line. */
function captionOf(item) {
  if (isBox(item)) return [cropped(item.name), ...countOf(item)];
  if (item.tensor) return [cropped(item.tensor.name), item.tensor.type];
  const id = item.nodes[0]?.id.replace(/^\//, "") ?? "";
  const prefix = `${(item.parent.module ?? item.parent.parent.module ?? root).path}/`;
  return [cropped(item.vertex.op), cropped(id.startsWith(prefix) ? id.slice(prefix.length) : id)];
}

const nameOf = (item) =>
  item.tensor?.name ?? (isBox(item) ? (item.module?.path ?? item.name) : item.nodes[0]?.id);

const tooltip = (text) => shape("title", {}, text);

function foldButton(isOpen) {
  return shape(
    "g",
    { class: "fold" },
    shape("rect", { x: 5, y: 4, width: 15, height: 15, rx: 3 }),
    shape("text", { x: 12.5, y: 15.5, "text-anchor": "middle" }, isOpen ? "−" : "+"),
  );
}

function sizeOf(item) {
  const [title, detail] = captionOf(item);
  const text = Math.max(widthOf(title, "title"), item.isOpen ? 0 : widthOf(detail, "faint"));
  return { width: Math.max(72, text + (isBox(item) ? 36 : 20)), height: item.isOpen ? 18 : 34 };
}

/** Rectangles that must not overlap, kept by bands of height so that a test looks at few. */
class Occupancy {
  #bands = new Map();

  #around({ top, height }) {
    return unique([top, top + height].map((y) => listAt(this.#bands, Math.floor(y / 64))));
  }

  /** Adds a rectangle that is lower than a band, unless its place is taken. Returns which it was. */
  claim(a) {
    const overlaps = (b) =>
      a.left < b.left + b.width &&
      b.left < a.left + a.width &&
      a.top < b.top + b.height &&
      b.top < a.top + a.height;
    if (this.#around(a).some((band) => band.some(overlaps))) return false;
    for (const band of this.#around(a)) band.push(a);
    return true;
  }
}

/** A node may be in several kernels. It is drawn in the one that it leads, or else in the largest. */
function mainKernel(leaf) {
  const leads = (kernel) => Number(leaf.nodes.includes(kernel.link.nodes[0]));
  const own = kernelsOf(leaf.nodes).filter((kernel) => !kernel.runsOthers);
  return own.sort((a, b) => b.flops - a.flops || leads(b) - leads(a))[0];
}

class Scene {
  items = new Map(); // to their elements
  edges = new Map(); // tensors to their elements
  outlines = new Map(); // kernels to their elements
  subjects = new Map(); // elements to what a click on them selects
  #layers = Array.from({ length: 5 }, () => shape("g", {}));
  #paths = new Map(); // by tensor
  #titles = []; // of the open boxes
  #taken = new Occupancy();

  /** `chosen` is a kernel that is outlined around all of its nodes. */
  constructor(top, chosen) {
    layOut(top, sizeOf);
    this.chosen = chosen;
    this.element = shape("g", {}, this.#layers);
    this.#addChildren(Object.assign(top, { left: 0, top: 0 }));
    /** The nodes and the folded boxes, from the top down. */
    this.stops = [...this.items.keys()]
      .filter((item) => !item.isOpen && item.nodes.length)
      .sort((a, b) => a.top - b.top);
    for (const [tensor, hops] of this.#paths) this.#addEdge(tensor, hops);
    this.#addTypes();
    for (const tensor of tensors) if (tensor.carried) this.#addBackEdge(tensor);
    const members = new Map();
    for (const leaf of [...this.items.keys()].filter((item) => item.vertex)) {
      const kernel = kernelsOf(leaf.nodes).includes(chosen) ? chosen : mainKernel(leaf);
      if (kernel) listAt(members, kernel).push(leaf);
    }
    for (const [kernel, leaves] of members) this.#addOutline(kernel, leaves);
  }

  /** The stops whose `side`, "reads" or "writes", has one of the tensors. */
  stopsAt(side, someTensors) {
    const wanted = new Set(someTensors);
    return this.stops.filter((item) => item[side].some((tensor) => wanted.has(tensor)));
  }

  /** Slides each open box's title along its top, to stay right of `left`. */
  pinTitles(left) {
    for (const { box, caption, room } of this.#titles)
      caption.setAttribute("transform", `translate(${clamp(left - box.left, 0, room)})`);
  }

  #addChildren(box) {
    for (const item of box.children) {
      Object.assign(item, { left: box.left + item.x, top: box.top + item.y });
      this.#addItem(item);
      if (item.isOpen) this.#addChildren(item);
    }
    for (const { tensor, from, to, start, points } of box.edges) {
      const [x0, y0, x1, y1] = points.map((each, i) =>
        Math.round(each + (i % 2 ? box.top : box.left)),
      );
      const middle = (y0 + y1) / 2;
      const path = `M${x0} ${box.top + start}V${y0}C${x0} ${middle} ${x1} ${middle} ${x1} ${y1}`;
      const head = to && !to.isOpen ? "m-3 -5l3 5l3 -5" : "";
      listAt(this.#paths, tensor).push({ from, to, path, head, x: x0, y: box.top + start });
    }
  }

  #addItem(item) {
    const { left, top, width, height, isOpen } = item;
    const [title, detail, remark] = captionOf(item);
    const [x, anchor] = isBox(item) ? [26, "start"] : [width / 2, "middle"];
    const text = (className, y, ...content) =>
      shape("text", { class: className, x, y, "text-anchor": anchor }, content);
    let kind = item.tensor ? "vertex terminal" : "vertex";
    if (isBox(item)) kind = isOpen ? "box" : "box closed";
    const fold = isBox(item) && foldButton(isOpen);
    const caption = isOpen
      ? shape("g", { class: "pinned" }, fold, text("title haloed", 15, title))
      : [text("title", 15, title), text("faint", 28, detail, remark && tooltip(remark)), fold];
    const made = shape(
      "g",
      { class: kind, transform: `translate(${left} ${top})` },
      tooltip(nameOf(item)),
      shape("rect", { width, height, rx: item.tensor ? 16 : 5 }),
      caption,
    );
    this.#layers[3].append(made);
    this.#taken.claim(isOpen ? { left, top, width, height: 20 } : item);
    this.items.set(item, made);
    this.subjects.set(made, { item });
    if (!isOpen) return;
    // Only its ground lies behind the edges and outlines, which would else cover its button.
    const ground = shape("rect", { class: "ground", x: left, y: top, width, height, rx: 5 });
    this.#layers[0].append(ground);
    this.subjects.set(ground, { item });
    this.#titles.push({ box: item, caption, room: width - sizeOf(item).width });
  }

  #addEdge(tensor, hops, className = "edge") {
    const d = hops.map(({ path, head }) => path + head).join("");
    const made = shape(
      "g",
      { class: className },
      tooltip(`${tensor.name}\n${tensor.type}`),
      shape("path", { d }),
    );
    this.#layers[2].append(made);
    this.edges.set(tensor, made);
    this.subjects.set(made, { tensor });
  }

  /** Each under its writer. The rightmost has the first line, so that edges cross few. */
  #addTypes() {
    const starts = [...this.#paths]
      .map(([{ type }, hops]) => ({ type, ...hops.find((hop) => hop.from && !hop.from.isOpen) }))
      .filter(({ from }) => !from.tensor);
    for (const { type, x, y } of starts.sort((a, b) => a.y - b.y || b.x - a.x)) {
      const place = { left: x + 9, width: widthOf(type, "faint") + 4, height: 12 };
      const line = SHAPE_LINES.find((dy) => this.#taken.claim({ ...place, top: y + dy - 9 }));
      if (!line) continue;
      this.#layers[4].append(
        shape("text", { class: "faint haloed", x: place.left, y: y + line }, type),
      );
    }
  }

  /** From what a loop's body carries over, round the left, to those that read it the next time. */
  #addBackEdge(input) {
    const holding = (vertex) => this.stops.find((item) => item.nodes.includes(vertex?.nodes[0]));
    const from = holding(input.carried.writer);
    const readers = from ? unique(input.readers.map(holding)) : [];
    const hops = readers
      .filter((to) => to && (to !== from || !isBox(to)))
      .map((to) => {
        const [x, y0, y1] = [Math.min(from.left, to.left) - 36, from.top + 24, to.top + 10];
        const path = `M${from.left} ${y0}C${x} ${y0} ${x} ${y1} ${to.left} ${y1}`;
        return { path, head: "m-5 -3l5 3l-5 3" };
      });
    if (hops.length) this.#addEdge(input, hops, "edge back");
  }

  /** Around the nodes, and along each edge that stays among them. */
  #addOutline(kernel, leaves) {
    const written = new Set(leaves.flatMap((leaf) => leaf.writes));
    const staysInside = (tensor) =>
      written.has(tensor) &&
      this.#paths.get(tensor).every(({ to }) => !to || to.isOpen || leaves.includes(to));
    const joins = ({ from, to }) => leaves.includes(from) && leaves.includes(to);
    const hops = unique(leaves.flatMap((leaf) => leaf.reads)).flatMap((tensor) =>
      this.#paths.get(tensor).filter(staysInside(tensor) ? Boolean : joins),
    );
    const frames = leaves.map(
      ({ left, top, width, height }) => `M${left} ${top}h${width}v${height}h${-width}z`,
    );
    const d = [...frames, ...hops.map((hop) => hop.path)].join("");
    const made = shape(
      "g",
      { class: "outline", "data-band": kernels.indexOf(kernel) % BANDS },
      tooltip(kernel.name),
      ["rim", "core"].map((name) => shape("path", { class: name, d })),
    );
    this.#layers[1].append(made);
    this.outlines.set(kernel, made);
    this.subjects.set(made, { kernel });
  }
}

/** A file that needs no style sheet: each element carries the look that it has now. */
function standalone(scene, { width, height }, background) {
  const copy = scene.element.cloneNode(true);
  const originals = scene.element.querySelectorAll("rect, path, text");
  const properties = [
    "fill",
    "stroke",
    "stroke-width",
    "stroke-dasharray",
    "stroke-linecap",
    "stroke-linejoin",
  ];
  const lettering = ["font-family", "font-size", "font-weight", "paint-order"];
  copy.querySelectorAll("rect, path, text").forEach((each, i) => {
    const style = getComputedStyle(originals[i]);
    for (const name of each.matches("text") ? [...properties, ...lettering] : properties) {
      each.setAttribute(name, inRgb(style.getPropertyValue(name)));
    }
  });
  for (const each of [copy, ...copy.querySelectorAll(".pinned")]) each.removeAttribute("transform");
  const size = { width: width + 80, height }; // room for the last shape's label
  const picture = shape(
    "svg",
    { ...size, viewBox: `0 0 ${size.width} ${height}` },
    shape("rect", { ...size, fill: background }),
    copy,
  );
  return new Blob([new XMLSerializer().serializeToString(picture)], { type: "image/svg+xml" });
}

/** Drawing programs do not read the Oklab colours that mixing gives. */
function inRgb(value) {
  if (!value.startsWith("oklab")) return value;
  swatch.clearRect(0, 0, 1, 1);
  swatch.fillStyle = value;
  swatch.fillRect(0, 0, 1, 1);
  const [red, green, blue, alpha] = swatch.getImageData(0, 0, 1, 1).data;
  return `rgba(${red}, ${green}, ${blue}, ${(alpha / 255).toFixed(2)})`;
}
