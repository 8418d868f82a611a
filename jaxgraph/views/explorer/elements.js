// Builds elements and formats numbers. Strings only ever become text nodes, never markup.

const byId = (id) => document.getElementById(id);

/** Children that are false, null or empty are left out, and arrays are spread. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

function titled(target, title) {
  target.title = title;
  return target;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, children), { onclick });
}

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const unique = (items) => [...new Set(items)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Three digits, in the largest of the units, each 1,000 times the last, that fits. */
function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[step]}`;
}

const formatSeconds = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const formatBytes = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const formatFlops = (flops) => scaled(flops, ["flop", "kflop", "Mflop", "Gflop", "Tflop"]);
