// Makes the views, and hands them the keys.

panes.push(...[...listings.values()].map((listing) => new Pane(listing)));
const tree = new Tree((isWanted) => panes[0].filter(isWanted));
views.push(...panes, tree, story, ...(profile ? [new Flame(byId("flame"))] : []));

let active = panes[0]; // the pane, or the tree, that the keys move in

for (const view of [...panes, tree]) view.rows.viewport.onfocus = () => (active = view);
for (const pane of panes) pane.section.querySelector(".zoom").onclick = () => toggleZoom(pane);

const zoomedPane = () => panes.find((pane) => pane.section.classList.contains("alone"));

function focus(view) {
  if (panes.includes(view) && zoomedPane()) zoom(view);
  view.rows.viewport.focus();
}

/** A pane that was hidden has lost its place. */
function zoom(alone) {
  for (const pane of panes) pane.section.classList.toggle("alone", pane === alone);
  for (const pane of panes) pane.bringUp(pane.cursor);
}

function toggleZoom(pane) {
  zoom(zoomedPane() ? undefined : pane);
  focus(pane);
}

function stepKernel(step) {
  const position = rankedKernels.indexOf(selection.kernel ?? kernelsOf(selection.nodes)[0]);
  const next = position < 0 ? 0 : position + (selection.kernel ? step : 0);
  const kernel = rankedKernels.at(next % rankedKernels.length);
  if (kernel) select(Selection.ofKernel(kernel), { isStep: true });
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
}

async function copyLink() {
  if (!hasAddress) return;
  try {
    await navigator.clipboard.writeText(new URL(selection.hash, location.href).href);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = "Copy the address bar";
  }
  setTimeout(() => (byId("copy").textContent = "Copy link"), 2000);
}

const commands = new Map([
  ...panes.map((pane, position) => [`${position + 1}`, () => focus(pane)]),
  ["m", () => focus(tree)],
  ["/", () => tree.focusSearch()],
  ["]", () => stepKernel(1)],
  ["[", () => stepKernel(-1)],
  ["z", () => toggleZoom(active === tree ? panes[0] : active)],
  ["t", toggleTheme],
  ["c", copyLink],
  ["?", () => byId("help").showModal()],
  ["Escape", () => select(new Selection())],
]);

document.onkeydown = (event) => {
  const { key, target } = event;
  // Many layouts type a bracket with Alt or AltGr.
  const isShortcut = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(key));
  if (isShortcut || byId("help").open) return;
  if (target === tree.search) {
    if (key !== "Escape") return;
    tree.clearSearch();
    focus(active);
  } else if (commands.has(key)) {
    event.preventDefault();
    commands.get(key)();
  } else if (!(key === "Enter" && target.matches("button")) && active.press(key)) {
    event.preventDefault();
  }
};

byId("theme").onclick = toggleTheme;
byId("copy").onclick = copyLink;
byId("copy").hidden = !hasAddress;
byId("fullscreen").hidden = hasAddress || !document.fullscreenEnabled;
byId("fullscreen").onclick = () =>
  document.fullscreenElement
    ? document.exitFullscreen()
    : document.documentElement.requestFullscreen();
byId("show-help").onclick = commands.get("?");
byId("close-help").onclick = () => byId("help").close();

onhashchange = () => show(Selection.ofHash(location.hash));
onhashchange();
