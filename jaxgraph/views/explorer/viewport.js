// Pans and zooms the content of an SVG element.

const SCALES = [0.002, 3];
const MARGIN = 24;

class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  wasDragged = false;

  constructor(surface) {
    this.surface = surface;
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
  }

  /** The point (x, y) of the surface stays where it is. */
  zoom(factor, x = this.#size[0] / 2, y = this.#size[1] / 2) {
    const change = clamp(this.scale * factor, ...SCALES) / this.scale;
    this.scale *= change;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  /** What is too long at the `least` scale is shown from its top. The width may shrink it more. */
  fit({ width, height }, least = SCALES[0]) {
    const [across, down] = this.#size;
    this.scale = clamp(
      Math.min(across / (width + MARGIN), Math.max(down / height, least)),
      least / 1.6,
      1,
    );
    this.x = (across - width * this.scale) / 2;
    this.y = Math.max(0, (down - height * this.scale) / 2);
    this.pan(0, 0);
  }

  /** Moves a rectangle of the content to the middle, unless it is in sight. */
  reveal({ left, top, width, height }) {
    const shift = (start, length, room) => {
      if (start >= 0 && start + length <= room - MARGIN) return 0;
      return Math.max(MARGIN, (room - length) / 2) - start;
    };
    const { x, y, scale } = this;
    const [across, down] = this.#size;
    this.pan(
      shift(x + left * scale, width * scale, across),
      shift(y + top * scale, height * scale, down),
    );
  }
}
