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

function formatError(error) {
  if (!error || error === Infinity) return error ? "infinite" : "none";
  return `${error.toExponential(1)} · ${(-20 * Math.log10(error)).toFixed(1)} dB`;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

/** The list that `map` has for `key`, which is made at first use. */
function listAt(map, key) {
  if (!map.has(key)) map.set(key, []);
  return map.get(key);
}

/** What the reader chose last time. A notebook's sandboxed frame has no storage. */
const preferences = {
  get(name) {
    try {
      return JSON.parse(localStorage.getItem(`jaxgraph.${name}`));
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      localStorage.setItem(`jaxgraph.${name}`, JSON.stringify(value));
    } catch {
      // The choice then lasts as long as the page.
    }
  },
};
