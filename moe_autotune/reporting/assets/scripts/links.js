// Finds what a link means. A label says no more than it takes to tell a thing from the others in
// its report, so a later report can have another label for the same thing.

const piecesOf = (label) => label.split(", ");

/** The value that a link holds. It is the label with all its details, if the item has one. */
const linkValue = (item, name) => item.in_full?.[name] ?? item[name];
const linkValues = (filters, item) => Object.fromEntries(filters.map(({ name }) => [name, linkValue(item, name)]));

/** Whether the label is the full one with some details left out. */
const isShortFor = (label, full) => piecesOf(label).every((piece) => piecesOf(full).includes(piece));

/**
 * Returns the link's selection in this report's labels, and the filters in the order in which to
 * apply them. Those whose value was found come first, so that they decide the others.
 */
function readLink(filters, items, address) {
  const wanted = Object.fromEntries(filters.map(({ name }) => [name, address.get(name)]));
  const isExact = (item, { name }) => [item[name], linkValue(item, name)].includes(wanted[name]);
  const found = [];
  for (const filter of filters.filter(({ name }) => isKnown(wanted[name]))) {
    const fitting = items.filter((item) => isExact(item, filter) || filter.wasCalled?.(item, wanted[filter.name]));
    if (!fitting.length) continue;
    items = fitting;
    found.push(filter);
  }
  for (const filter of found) {
    if (items.some((item) => isExact(item, filter))) items = items.filter((item) => isExact(item, filter));
  }
  // A link that fits several labels keeps its value, so the reader is told which one was taken.
  for (const { name } of found) {
    const labels = unique(column(items, name));
    if (labels.length === 1) wanted[name] = labels[0];
  }
  return { wanted, fitting: items, order: unique([...found, ...filters]) };
}
