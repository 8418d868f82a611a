// Makes the views, and hands them the keys.

const theme = preferences.get("theme");
if (theme) document.documentElement.dataset.theme = theme;
document.querySelectorAll(".splitter").forEach(makeSplitter);

panes.push(...[...listings.values()].map((listing) => new Pane(listing)));
const tree = new Tree((isWanted) => panes[0].filter(isWanted));
const graph = new Graph(byId("graph"));
const zoomable = [...panes, graph];
views.push(...zoomable, tree, story, ...(profile ? [new Flame(byId("flame"))] : []));

let active = panes[0]; // the view that the keys move in
active.section.classList.add("open");

for (const view of [...zoomable, tree, story])
  (view.section ?? view.surface).addEventListener("focusin", () => (active = view));
for (const view of zoomable) view.section.querySelector(".zoom").onclick = () => toggleZoom(view);
for (const pane of panes)
  pane.section.querySelector("header").onclick = (event) =>
    event.target.matches(".zoom") || focus(pane);

const zoomedView = () => zoomable.find((view) => view.section.classList.contains("alone"));

function focus(view) {
  if (panes.includes(view)) {
    const wasHidden = !view.surface.clientHeight;
    for (const pane of panes) pane.section.classList.toggle("open", pane === view);
    if (wasHidden) view.restore();
  }
  if (zoomable.includes(view) && ![undefined, view].includes(zoomedView())) zoom(view);
  view.surface.focus();
}

function zoom(alone) {
  for (const view of zoomable) view.section.classList.toggle("alone", view === alone);
  for (const view of zoomable) view.restore();
}

function toggleZoom(view) {
  zoom(zoomedView() ? undefined : view);
  focus(view);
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
  preferences.set("theme", dataset.theme);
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
  ["g", () => focus(graph)],
  ["s", () => focus(story)],
  ["m", () => focus(tree)],
  ["/", () => tree.focusSearch()],
  ["]", () => stepKernel(1)],
  ["[", () => stepKernel(-1)],
  ["z", () => toggleZoom(zoomable.includes(active) ? active : panes[0])],
  ["t", toggleTheme],
  ["c", copyLink],
  ["?", () => byId("help").showModal()],
  ["Escape", () => select(new Selection())],
]);

document.onkeydown = (event) => {
  const { key, target } = event;
  // Many layouts type a bracket with Alt or AltGr.
  const isShortcut = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(key));
  if (isShortcut || byId("help").open || (target.matches("select") && !commands.has(key))) return;
  if (target === tree.search) {
    if (key !== "Escape") return;
    tree.clearSearch();
    focus(active);
  } else if (commands.has(key)) {
    event.preventDefault();
    commands.get(key)();
  } else if (!(key === "Enter" && target.matches("button")) && active.press(key, event)) {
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
