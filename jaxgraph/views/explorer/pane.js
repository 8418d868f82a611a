// One listing, whose lines light up when they share a node with the selection.

const LONGEST_LINE = 600; // the story has the whole of a selected line

const TYPE = String.raw`(?<type>\b(?:tensor<[^>]*>|[a-z]\w*\[[\d,]*\](?:\{[^}]*\})?))`;
const COMMON = String.raw`(?<comment>^// .*)|(?<value>%[\w.#-]+)|(?<string>"[^"]*"|'[^']*')`;
// The outer modules of a deep name, except numbered ones. They show when the pane is alone.
const ELIDED = String.raw`(?<elided>(?<=/)(?:[A-Za-z_]+/)+(?=(?:[^\s,()/]+/){2}))`;
const SYNTAX = new Map(
  Object.entries({
    onnx: String.raw`${ELIDED}|(?<op>(?<=: )[A-Z]\w*(?=[\[(]))|(?<comment> -> .*)`,
    ir: String.raw`${COMMON}|(?<op>(?<=\d = )\w+)|${TYPE}`,
    stablehlo: String.raw`${COMMON}|(?<op>(?<=(?:stablehlo|chlo|func|sdy)\.)\w+|\bcall\b)|${TYPE}`,
    hlo: String.raw`${COMMON}|(?<op>(?<= )[a-z][\w-]*(?=\())|${TYPE}`,
  }).map(([name, pattern]) => [name, new RegExp(pattern, "g")]),
);

function highlighted({ text, listing }) {
  if (text.length > LONGEST_LINE) text = `${text.slice(0, LONGEST_LINE)} …`;
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(SYNTAX.get(listing.name))) {
    const [kind] = Object.entries(match.groups).find(([, found]) => found);
    parts.push(text.slice(end, match.index), element("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

const panes = [];
let hovered = new Selection();

function hover(line) {
  if (line === hovered.line) return;
  hovered = new Selection(line?.link.nodes, { line });
  for (const pane of panes) pane.rows.draw();
}

class Pane {
  cursor; // the line from which the keys move
  #linked = []; // the lines that are lit, in order

  constructor(listing) {
    this.listing = listing;
    this.section = byId(listing.name);
    const part = (selector) => this.section.querySelector(selector);
    this.status = part("output");
    this.surface = part(".rows");
    this.ruler = part("canvas");
    this.rows = new Rows(this.surface, {
      build: (line) => this.#build(line),
      decorate: (row, line) => this.#decorate(row, line),
      click: (line) => select(Selection.ofLine(line), { from: this }),
    });
    const { viewport } = this.rows;
    const longest = listing.lines.reduce((most, line) => Math.max(most, line.text.length), 0);
    viewport.style.setProperty("--columns", Math.min(longest, LONGEST_LINE));
    viewport.style.setProperty("--digits", String(listing.lines.length).length);
    viewport.onmousemove = (event) => hover(this.rows.itemAt(event));
    viewport.onmouseleave = () => hover(undefined);
    part(".next").onclick = () => this.step(1);
    part(".previous").onclick = () => this.step(-1);
    this.rows.setItems(listing.lines);
  }

  /** Lines without a node stay, since they give the listing its structure. */
  filter(isWanted) {
    const isShown = ({ link }) => !link.nodes.length || link.nodes.some(isWanted);
    this.rows.setItems(this.listing.lines.filter(isShown));
    this.update(false);
  }

  update(isOrigin) {
    const picked = selection.line?.listing === this.listing ? selection.line : undefined;
    const lit = new Set(selection.nodes.flatMap((node) => this.listing.linesOf.get(node) ?? []));
    this.#linked = this.rows.items.filter((line) => lit.has(line));
    this.cursor = picked ?? this.#mainLine();
    this.#paintRuler(lit);
    if (isOrigin) this.rows.reveal(this.rows.items.indexOf(this.cursor));
    else this.bringUp(this.cursor);
    this.#report();
  }

  /** Shows the line, with as many of the linked lines just before it as fit. */
  bringUp(line) {
    const { items, pageSize } = this.rows;
    const position = items.indexOf(line);
    const near = items.slice(Math.max(0, position - Math.floor(pageSize * 0.6)), position);
    const first = position < 0 ? -1 : near.findIndex((each) => selection.tieTo(each.link));
    this.cursor = line;
    this.rows.reveal(position, position - (first < 0 ? 0 : near.length - first) - 2);
    this.#report();
  }

  /** A pane that was hidden has lost its place. */
  restore() {
    this.bringUp(this.cursor);
  }

  step(direction) {
    const row = this.cursor?.row ?? -1;
    const ordered = direction > 0 ? this.#linked : this.#linked.toReversed();
    this.bringUp(ordered.find((line) => (line.row - row) * direction > 0) ?? ordered[0]);
  }

  press(key) {
    if (key === "n" || key === "N") {
      this.step(key === "n" ? 1 : -1);
      return true;
    }
    const line = key === "Enter" ? this.cursor : this.rows.itemAfterKey(key, this.cursor);
    if (line) select(Selection.ofLine(line), { from: this, isStep: true });
    return Boolean(line);
  }

  /** A line of the selection's first node, which is its heaviest; in HLO, its largest kernel. */
  #mainLine() {
    const shown = new Set(this.#linked);
    const weight = ({ kernel, isConstant }) => {
      if (kernel) return kernel.runsOthers ? Infinity : 1 + kernel.flops;
      return isConstant ? -1 : 0;
    };
    for (const node of selection.nodes) {
      const lines = this.listing.linesOf.get(node)?.filter((line) => shown.has(line));
      if (lines?.length) return lines.reduce((a, b) => (weight(b) > weight(a) ? b : a));
    }
    return undefined;
  }

  #report() {
    const [count, shown, all] = [this.#linked, this.rows.items, this.listing.lines].map(
      (lines) => lines.length,
    );
    const position = this.#linked.indexOf(this.cursor) + 1;
    let text = (shown < all ? `${shown.toLocaleString("en")} of ` : "") + counted(all, "line");
    if (selection.nodes.length)
      text = count ? `${position || "–"} of ${count} linked` : "none linked";
    this.status.textContent = text;
    for (const each of this.section.querySelectorAll(".next, .previous")) each.disabled = !count;
  }

  /** Marks beside the scroll bar say where the linked lines are. */
  #paintRuler(lit) {
    const { items } = this.rows;
    const context = this.ruler.getContext("2d");
    const scale = this.ruler.height / Math.max(items.length, this.rows.pageSize);
    context.clearRect(0, 0, 1, this.ruler.height);
    items.forEach((line, position) => {
      if (!lit.has(line)) return;
      context.fillStyle = selection.tieTo(line.link) === "recorded" ? "#3b82f6" : "#e09112";
      context.fillRect(0, Math.floor(position * scale), 1, Math.max(3, Math.ceil(scale)));
    });
  }

  #build(line) {
    const [node] = line.link.nodes;
    const isSource = this.listing.name === "onnx";
    const gutter = element(
      "span",
      "gutter",
      element("span", "number", String(line.row + 1)),
      profile && this.#time(line),
      isSource && titled(element("i", `dot ${node?.fate ?? "none"}`), node?.fate ?? ""),
    );
    const row = element("div", "row", gutter, element("code", "", highlighted(line)));
    if (line.isFirst && !isSource) row.append(this.#label(line.link));
    if (node?.band !== undefined) row.dataset.band = node.band;
    row.role = "option";
    return row;
  }

  #label({ nodes: own, inferred }) {
    const spell = (node, name) => (inferred.has(node) ? "~" : "") + name;
    const name = element(
      "span",
      inferred.has(own[0]) ? "guessed" : "",
      spell(own[0], own[0].shortId),
    );
    const label = element(
      "span",
      "label",
      name,
      own.length > 1 && element("b", "", `+${own.length - 1}`),
    );
    return titled(
      label,
      own
        .slice(0, 30)
        .map((node) => spell(node, node.id))
        .join("\n"),
    );
  }

  /** In HLO a kernel's own time, and elsewhere that of the kernels of the line's nodes. */
  #time(line) {
    const isMeasured = line.isFirst && !line.isConstant && this.listing.name !== "hlo";
    const time = line.kernel ?? timeOf(isMeasured ? line.link.nodes.flatMap(withDescendants) : []);
    if (!time.seconds) return element("span", "time");
    const cell = element("span", "time", formatTime(time));
    cell.style.setProperty("--heat", Math.min(1, time.seconds / rankedKernels[0].seconds));
    const shared = time.isShared ? ", in kernels that hold other nodes too" : "";
    return titled(cell, `${formatShare(time.seconds)} of the kernel time${shared}`);
  }

  #decorate(row, line) {
    const tie = selection.tieTo(line.link);
    row.dataset.tie = tie;
    row.ariaSelected = Boolean(tie);
    row.classList.toggle("cursor", line === this.cursor);
    row.classList.toggle("hovered", line === hovered.line || Boolean(hovered.tieTo(line.link)));
  }
}
