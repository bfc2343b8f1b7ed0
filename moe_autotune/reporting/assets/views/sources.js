// Follows a source from one selection to the next and from one report to the next, although its
// name changes with what else is plotted. A curve's `identity` has these parts, in this order:
// the engine and GPU, stock or tuned, the file, the Triton version, the kernel, the layer's details.

const [SOURCE_PARTS, RUN_PARTS, KERNEL_PARTS, ALL_PARTS] = [1, 4, 5, 6];
const identityText = (curve, parts = ALL_PARTS) => JSON.stringify(curve.identity.slice(0, parts));

/** Returns the curve that is most like the one in a link, if any has its engine and GPU. */
function nearestTo(linked, curves) {
  const identity = linkedIdentity(linked);
  if (!identity) return curves.find((curve) => curve.name === linked) ?? curves.find((curve) => curve.source === linked);
  const likeness = (curve) => curve.identity.reduce((sum, part, i) => 2 * sum + (part === identity[i]), 0);
  const candidates = curves.filter((curve) => curve.source === identity[0]);
  return candidates.reduce((a, b) => (likeness(b) > likeness(a) ? b : a), candidates[0]);
}

/** Returns null for a link that holds a source's name, as one that was typed does. */
function linkedIdentity(linked) {
  try {
    const identity = JSON.parse(linked);
    return Array.isArray(identity) ? identity : null;
  } catch {
    return null;
  }
}

/** Returns the baseline, if there is one, and a notice if it is not the one that the link asks for. */
function baselineAmong(curves, linked) {
  const onGpu = curves.filter((curve) => !curve.interpreted);
  const baseline = (linked && nearestTo(linked, onGpu)) || (onGpu.find((curve) => curve.isShown) ?? onGpu[0]);
  if (!linked || !baseline) return { baseline, notice: "" };
  const wanted = linkedIdentity(linked)?.slice(0, KERNEL_PARTS) ?? [linked];
  // An engine runs other weights on another kernel. That is the same source, unless it has several here.
  const fitting = (parts) => onGpu.filter((curve) => identityText(curve, parts) === JSON.stringify(wanted.slice(0, parts)));
  if (linked === baseline.name || fitting(KERNEL_PARTS).length || fitting(RUN_PARTS).length === 1) return { baseline, notice: "" };
  // Two curves of one engine and GPU are named with the parts in which they differ.
  const isTwin = wanted[0] === baseline.source;
  const name = (one, other) => one.filter((part, i) => i === 0 || (isTwin && part && part !== other[i])).join(", ");
  const taken = isTwin ? name(baseline.identity.slice(0, KERNEL_PARTS), wanted) : baseline.name;
  const absent = `The baseline “${name(wanted, baseline.identity)}” has no rows here`;
  if (onGpu.length === 1) return { baseline: null, notice: `${absent}, and “${taken}” has nothing else to be compared with.` };
  return { baseline, notice: `${absent}, so the ratios are to “${taken}”.` };
}

/**
 * Gives every curve its `look`, once for the whole report. Curves of one engine and GPU share a
 * look unless some plot has to tell them apart. `plots` has the curves of each selection.
 */
function assignLooks(plots) {
  const runs = numbersAmongTwins(plots, SOURCE_PARTS, RUN_PARTS);
  const kernels = numbersAmongTwins(plots, RUN_PARTS, ALL_PARTS);
  const lineOf = (curve) => JSON.stringify([curve.source, runs.get(identityText(curve, RUN_PARTS)), kernels.get(identityText(curve))]);
  const looks = new Map();
  for (const [line, others] of neighbours(plots, lineOf)) {
    const nearby = [...others].map((other) => looks.get(other)).filter(isKnown);
    looks.set(line, mostDistinctLook(nearby, new Set(looks.values())));
  }
  for (const curve of plots.flat()) curve.look = looks.get(lineOf(curve));
}

/** Numbers the identities, cut to `parts`, so that two differ if they share `sharedParts` and a plot. */
function numbersAmongTwins(plots, sharedParts, parts) {
  const twins = plots.flatMap((plot) => [...groupBy(plot, (curve) => identityText(curve, sharedParts)).values()]);
  const numbers = new Map();
  for (const [identity, others] of neighbours(twins, (curve) => identityText(curve, parts))) {
    const taken = [...others].map((other) => numbers.get(other));
    let number = 0;
    while (taken.includes(number)) number += 1;
    numbers.set(identity, number);
  }
  return numbers;
}

/** Returns, for each key, the keys that are in some group with it. */
function neighbours(groups, keyOf) {
  const found = new Map();
  for (const keys of groups.map((group) => group.map(keyOf))) {
    for (const key of keys) {
      if (!found.has(key)) found.set(key, new Set());
      for (const other of keys) found.get(key).add(other);
    }
  }
  return found;
}
