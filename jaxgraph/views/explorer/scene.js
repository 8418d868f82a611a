// The laid-out boxes as SVG: modules at the back, then kernels' outlines, edges, nodes and labels.

const LETTER = 7; // pixels, at least the mean width
const LONGEST_LABEL = 30;
const MOST_SHAPES = 3; // under one item; an edge's tooltip has the others

const cropped = (text) =>
  text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text;

/** An item's title and the line under it. */
function captionOf(item) {
  if (isBox(item)) return [cropped(item.name), counted(item.nodes.length, "node")];
  if (item.tensor) return [cropped(item.tensor.name), item.tensor.type];
  const id = item.nodes[0]?.id.replace(/^\//, "") ?? "";
  const prefix = `${(item.parent.module ?? item.parent.parent.module ?? root).path}/`;
  return [cropped(item.vertex.op), cropped(id.startsWith(prefix) ? id.slice(prefix.length) : id)];
}

function sizeOf(item) {
  const [title, detail] = captionOf(item);
  const width = Math.max(
    72,
    title.length * LETTER + (isBox(item) ? 44 : 16),
    detail.length * (LETTER - 1) + 12,
  );
  return { width, height: item.isOpen ? 18 : 34 };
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

  /** `chosen` is a kernel that is outlined around all of its nodes. */
  constructor(top, chosen) {
    layOut(top, sizeOf);
    this.element = shape("g", {}, this.#layers);
    this.#addChildren(Object.assign(top, { left: 0, top: 0 }));
    for (const [tensor, hops] of this.#paths) this.#addEdge(tensor, hops);
    const members = new Map();
    for (const leaf of [...this.items.keys()].filter((item) => item.vertex)) {
      const kernel = kernelsOf(leaf.nodes).includes(chosen) ? chosen : mainKernel(leaf);
      if (kernel) listAt(members, kernel).push(leaf);
    }
    for (const [kernel, leaves] of members) this.#addOutline(kernel, leaves);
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
    const [title, detail] = captionOf(item);
    const text = (className, x, y, content) =>
      shape(
        "text",
        { class: className, x, y, "text-anchor": isBox(item) ? "start" : "middle" },
        content,
      );
    const x = isBox(item) ? 26 : width / 2;
    let kind = item.tensor ? "vertex terminal" : "vertex";
    if (isBox(item)) kind = isOpen ? "box" : "box closed";
    const made = shape(
      "g",
      { class: kind, transform: `translate(${left} ${top})` },
      shape(
        "title",
        {},
        item.tensor?.name ?? (isBox(item) ? (item.module?.path ?? item.name) : item.nodes[0]?.id),
      ),
      shape("rect", { width, height, rx: item.tensor ? 16 : 5 }),
      isOpen ? [] : [text("title", x, 15, title), text("faint", x, 28, detail)],
      isBox(item) &&
        shape(
          "g",
          { class: "fold" },
          shape("rect", { x: 5, y: 4, width: 15, height: 15, rx: 3 }),
          shape("text", { x: 12.5, y: 15.5, "text-anchor": "middle" }, isOpen ? "−" : "+"),
        ),
    );
    this.#layers[isOpen ? 0 : 3].append(made);
    if (isOpen) this.#layers[4].append(text("title haloed", left + x, top + 15, title));
    this.items.set(item, made);
    this.subjects.set(made, { item });
  }

  #addEdge(tensor, hops) {
    const d = hops.map(({ path, head }) => path + head).join("");
    const made = shape(
      "g",
      { class: "edge" },
      shape("title", {}, `${tensor.name}\n${tensor.type}`),
      shape("path", { d }),
    );
    const { from, x, y } = hops.find((hop) => hop.from && !hop.from.isOpen);
    const line = from.writes.length - 1 - from.writes.indexOf(tensor);
    if (line < MOST_SHAPES && !from.tensor) {
      this.#layers[4].append(
        shape("text", { class: "faint haloed", x: x + 9, y: y + 17 + 10 * line }, tensor.type),
      );
    }
    this.#layers[2].append(made);
    this.edges.set(tensor, made);
    this.subjects.set(made, { tensor });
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
      shape("title", {}, kernel.name),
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
  copy.removeAttribute("transform");
  const size = { width: width + 80, height }; // room for the last shape's label
  const picture = shape(
    "svg",
    { ...size, viewBox: `0 0 ${size.width} ${height}` },
    shape("rect", { ...size, fill: background }),
    copy,
  );
  return new Blob([new XMLSerializer().serializeToString(picture)], { type: "image/svg+xml" });
}

const swatch = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

/** Drawing programs do not read the Oklab colours that mixing gives. */
function inRgb(value) {
  if (!value.startsWith("oklab")) return value;
  swatch.clearRect(0, 0, 1, 1);
  swatch.fillStyle = value;
  swatch.fillRect(0, 0, 1, 1);
  const [red, green, blue, alpha] = swatch.getImageData(0, 0, 1, 1).data;
  return `rgba(${red}, ${green}, ${blue}, ${(alpha / 255).toFixed(2)})`;
}
