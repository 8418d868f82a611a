// What the colours of the drawn nodes and folded boxes show: a fate, a time or an error.

const PALEST_ERROR = 0.1; // so that the least error differs from none
const MOST_DECADES = 3; // below the largest error, over which the colour fades

/** How an amount is had for some nodes, shown as a heat from 0 to 1, and explained in the key. */
const COLOURINGS = new Map([
  [
    "time",
    {
      of: (members) => timeOf(members).seconds,
      heat: (seconds, least, most) => seconds / most,
      key(members) {
        const time = timeOf(members);
        return formatTime(time) + (time.isShared ? ", with the kernels that it shares" : "");
      },
    },
  ],
  ...overlay.measures.map(({ name, of }) => [
    name,
    {
      of,
      // Layers err much alike, so the colours span only the range that is drawn.
      heat(error, least, most) {
        const range = Math.min(Math.log10(most / least), MOST_DECADES);
        return 1 - (1 - PALEST_ERROR) * Math.min(1, Math.log10(most / error) / range);
      },
      key: (members, least) => `${formatError(of(members))}. Palest: ${formatError(least)}`,
    },
  ]),
]);

/** Colours a scene by a colouring's name, or else by fate. Returns the text of the key. */
function paint(scene, name) {
  const colouring = COLOURINGS.get(name);
  const amounts = new Map(scene.stops.map((item) => [item, colouring?.of(item.nodes) ?? 0]));
  const ranked = scene.stops
    .filter((item) => amounts.get(item))
    .sort((a, b) => amounts.get(b) - amounts.get(a));
  const [most, least] = [ranked[0], ranked.at(-1)].map((item) => amounts.get(item));
  for (const [item, amount] of amounts) {
    const { dataset, style } = scene.items.get(item);
    dataset.colour = colouring ? "heat" : isBox(item) ? "" : item.nodes[0].fate;
    style.setProperty(
      "--heat",
      amount === most ? 1 : amount && colouring.heat(amount, least, most),
    );
  }
  if (!ranked.length) return "";
  const [deepest] = ranked;
  const label = isBox(deepest) ? nameOf(deepest) : deepest.nodes[0].shortId;
  return `Deepest: ${cropped(label)}\n${colouring.key(deepest.nodes, least)}`;
}
