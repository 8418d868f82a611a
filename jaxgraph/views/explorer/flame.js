// The profile as a flame chart: modules from the top down, and their kernels as the leaves.

const NARROWEST_FRAME = 2; // pixels

class Flame {
  #top = root; // the module that fills the width
  #depth = 0; // the most so far, so that zooming does not move the panes
  #path = []; // from the selection up, drawn however narrow
  #frames = new Map(); // of modules and kernels

  constructor(section) {
    this.area = section.querySelector(".frames");
    this.zoomOut = section.querySelector(".zoom-out");
    this.zoomOut.onclick = () => this.#zoom(root);
    this.#draw();
    new ResizeObserver(() => this.#draw()).observe(section.querySelector("header"));
  }

  update() {
    const { kernel, module, nodes: members } = selection;
    const slowest = kernelsOf(members).sort((a, b) => b.seconds - a.seconds)[0];
    const entry = kernel ?? module ?? slowest;
    this.#path = entry?.seconds ? [entry, ...ancestors(entry.home ?? entry.parent)] : [];
    if (this.#path.length && !this.#frames.has(entry)) {
      this.#zoom(this.#path.includes(this.#top) ? this.#top : root);
    }
    this.#light();
    const top = this.#frames.get(entry)?.offsetTop;
    if (top === undefined) return;
    const { scrollTop, clientHeight } = this.area;
    this.area.scrollTop = clamp(scrollTop, top + ROW_HEIGHT - clientHeight, top);
  }

  #light() {
    for (const [entry, frame] of this.#frames) {
      frame.dataset.tie = isModule(entry) ? "" : selection.tieTo(entry.link);
      frame.classList.toggle("cursor", entry === (selection.module ?? selection.kernel));
    }
  }

  #zoom(module) {
    this.#top = module;
    this.zoomOut.hidden = module === root;
    this.#draw();
  }

  #draw() {
    const width = this.area.clientWidth;
    const scale = width / (this.#top.seconds || 1);
    const place = (entry, left, depth) => {
      this.#depth = Math.max(this.#depth, depth);
      const frame = this.#frame(entry, Math.max(entry.seconds * scale, NARROWEST_FRAME));
      Object.assign(frame.style, { left: `${left}px`, top: `${depth * ROW_HEIGHT}px` });
      this.#frames.set(entry, frame);
      if (!isModule(entry)) return;
      for (const inner of [...entry.entries.filter(isModule), ...entry.kernels]) {
        const isWide = inner.seconds * scale >= NARROWEST_FRAME;
        if (isWide || this.#path.includes(inner)) place(inner, left, depth + 1);
        left += inner.seconds * scale;
      }
    };
    this.#frames.clear();
    place(this.#top, 0, 0);
    this.area.style.height = `${(this.#depth + 1) * ROW_HEIGHT}px`;
    this.area.replaceChildren(...this.#frames.values());
    this.#light();
  }

  #frame(entry, width) {
    const time = `${formatSeconds(entry.seconds)} · ${formatShare(entry.seconds)}`;
    const frame = isModule(entry) ? this.#moduleFrame(entry, time) : this.#kernelFrame(entry, time);
    frame.style.width = `${width}px`;
    frame.tabIndex = -1; // the tree and the keys for kernels reach the same things
    frame.classList.toggle("unlabelled", width < 24);
    return frame;
  }

  #moduleFrame(module, time) {
    const pick = () => select(module === root ? new Selection() : Selection.ofModule(module));
    const name = (module === this.#top ? module.path : module.name) || "all kernels";
    const frame = button("frame module", pick, name, element("span", "", ` ${time}`));
    frame.ondblclick = () => this.#zoom(module === this.#top ? (module.parent ?? root) : module);
    return titled(frame, `${module.path || name}\n${time}`);
  }

  #kernelFrame(kernel, time) {
    const [node] = kernel.link.nodes;
    const pick = () => select(Selection.ofKernel(kernel));
    const frame = button(
      "frame",
      pick,
      node?.op ?? kernel.kind,
      element("span", "", ` ${kernel.name}`),
    );
    frame.style.setProperty("--heat", kernel.seconds / rankedKernels[0].seconds);
    return titled(frame, [kernel.name, time, node?.id ?? "no node"].join("\n"));
  }
}
