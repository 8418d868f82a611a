// The lines between the page's parts, which the pointer or the arrow keys move.

const SMALLEST_PART = 60; // pixels
const SPLITTER_STEP = 24;

function makeSplitter(splitter) {
  const sides = [splitter.previousElementSibling, splitter.nextElementSibling];
  const isVertical = () => getComputedStyle(splitter.parentElement).flexDirection === "row";
  const grow = (shares) => sides.forEach((side, i) => (side.style.flexGrow = shares?.[i] ?? ""));

  function move(distance) {
    const [before, after] = sides.map((side) =>
      isVertical() ? side.offsetWidth : side.offsetHeight,
    );
    const moved = clamp(before + distance, SMALLEST_PART, before + after - SMALLEST_PART);
    // Shares that add up to less than 1 would leave room unused once a side is hidden.
    const shares = [moved, before + after - moved];
    grow(shares);
    preferences.set(splitter.id, shares);
  }

  grow(preferences.get(splitter.id));
  splitter.onpointerenter = splitter.onfocus = () =>
    (splitter.ariaOrientation = isVertical() ? "vertical" : "horizontal");
  splitter.onpointerdown = (event) => {
    event.preventDefault();
    splitter.setPointerCapture(event.pointerId);
  };
  splitter.onpointermove = (event) => {
    if (!splitter.hasPointerCapture(event.pointerId)) return;
    const { x, y } = splitter.getBoundingClientRect();
    move(isVertical() ? event.x - x : event.y - y);
  };
  splitter.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.stopPropagation();
    move(step * SPLITTER_STEP);
  };
  splitter.ondblclick = () => {
    grow(null);
    preferences.set(splitter.id, null);
  };
}
