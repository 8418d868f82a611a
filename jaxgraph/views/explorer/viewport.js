// Pans and zooms the content of an SVG element.

const SCALES = [0.002, 3];
const LEGIBLE = 0.9; // a scale at which names are easy to read
const ILLEGIBLE = 0.6;
const MARGIN = 24;

const middleOf = ({ left, width }) => left + width / 2;

class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  wasDragged = false;

  /** `onMove` is given the content's coordinate at the left of the surface. */
  constructor(surface, onMove) {
    Object.assign(this, { surface, onMove });
    let last;
    surface.onpointerdown = (event) => {
      this.wasDragged = false;
      last = event;
    };
    surface.onpointermove = (event) => {
      if (!event.buttons || !last) return;
      const [dx, dy] = [event.x - last.x, event.y - last.y];
      if (!this.wasDragged && Math.hypot(dx, dy) < 4) return;
      this.wasDragged = true;
      surface.setPointerCapture(event.pointerId);
      last = event;
      this.pan(dx, dy);
    };
    surface.onpointerup = () => (last = undefined);
    surface.onwheel = (event) => {
      event.preventDefault();
      const { left, top } = surface.getBoundingClientRect();
      // A pinch on a touchpad comes as a wheel with Ctrl.
      if (!event.ctrlKey && !event.metaKey) this.pan(-event.deltaX, -event.deltaY);
      else this.zoom(2 ** (-clamp(event.deltaY, -30, 30) / 80), event.x - left, event.y - top);
    };
  }

  get #size() {
    return [this.surface.clientWidth, this.surface.clientHeight];
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    const transform = `translate(${this.x} ${this.y}) scale(${this.scale})`;
    this.surface.firstChild.setAttribute("transform", transform);
    this.onMove(-this.x / this.scale);
  }

  /** The point (x, y) of the surface stays where it is. */
  zoom(factor, x = this.#size[0] / 2, y = this.#size[1] / 2) {
    const change = clamp(this.scale * factor, ...SCALES) / this.scale;
    this.scale *= change;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  /** Zooms about a rectangle of the content if there is one in sight, or else about the middle. */
  zoomAt(factor, rectangle) {
    this.zoom(factor, ...((rectangle && this.sightOf(rectangle)) ?? []));
  }

  makeLegible(rectangle) {
    if (this.scale < ILLEGIBLE) this.zoomAt(LEGIBLE / this.scale, rectangle);
  }

  /** What is too long at the `least` scale is shown from its top. */
  fit({ width, height }, least = SCALES[0]) {
    const [across, down] = this.#size;
    this.scale = clamp(Math.min(across / (width + MARGIN), down / height), least, 1);
    this.x = (across - width * this.scale) / 2;
    this.y = Math.max(0, (down - height * this.scale) / 2);
    this.pan(0, 0);
  }

  /** Fits the content as far as it stays legible, centred on the items of its first screen. */
  open(content, items) {
    this.fit(content, LEGIBLE);
    const [across, down] = this.#size;
    const first = items.filter(({ top }) => top * this.scale < down).map(middleOf);
    const median = first.sort((a, b) => a - b)[first.length >> 1];
    const isWide = content.width * this.scale > across;
    if (isWide && median) this.pan(across / 2 - this.x - median * this.scale, 0);
  }

  /** Keeps the middle of a rectangle's top in its place, after the content has changed. */
  follow(before, after) {
    this.pan(
      (middleOf(before) - middleOf(after)) * this.scale,
      (before.top - after.top) * this.scale,
    );
  }

  /** Moves a rectangle to the middle, along each axis on which it is not all in sight. */
  reveal(rectangle) {
    const shift = ({ start, end, room }) =>
      start > -1 && end < room + 1 ? 0 : Math.max(0, (room - (end - start)) / 2) - start;
    this.pan(...this.#spans(rectangle).map(shift));
  }

  /** Moves as little as shows all of a rectangle, or fills the surface with one that is larger. */
  nudge(rectangle) {
    const shift = ({ start, end, room }) => {
      const margin = clamp(Math.abs(room - (end - start)) / 2, 0, MARGIN / 2);
      const [first, last] = [margin - start, room - margin - end];
      return clamp(0, Math.min(first, last), Math.max(first, last));
    };
    this.pan(...this.#spans(rectangle).map(shift));
  }

  /** The middle of what the surface shows of a rectangle, unless that is a sliver or nothing. */
  sightOf(rectangle) {
    const middles = this.#spans(rectangle).map(({ start, end, room }) => {
      const [first, last] = [Math.max(start, 0), Math.min(end, room)];
      return last - first >= Math.min((end - start) / 2, 4 * MARGIN) ? (first + last) / 2 : NaN;
    });
    return middles.includes(NaN) ? undefined : middles;
  }

  /** Where a rectangle of the content lies on the surface: across, and then down. */
  #spans({ left, top, width, height }) {
    const span = (offset, from, length, room) => {
      const start = offset + from * this.scale;
      return { start, end: start + length * this.scale, room };
    };
    const [across, down] = this.#size;
    return [span(this.x, left, width, across), span(this.y, top, height, down)];
  }
}
