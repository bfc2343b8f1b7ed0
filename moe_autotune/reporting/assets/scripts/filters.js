// A row of drop-down lists that together choose some items. A choice that excludes the value of
// another list changes that list, and the reader is told so.
//
// A filter is { name, title, hint }. `name` is the items' field and the name in the address, and
// the optional `hint(items)` adds a few words to the option that these items have.

/** Draws the filters into the element `id`, and returns the items that they choose. */
function showFilters(id, filters, items, address, news, weigh = () => 0) {
  const wanted = Object.fromEntries(filters.map(({ name }) => [name, address.get(name)]));
  const { chosen, values, changes } = narrow(filters, items, wanted, weigh);
  news ??= { cause: "This report has nothing for the link's selection.", changes };
  if (!byId(id).children.length) buildFilters(id, filters);

  for (const filter of filters) {
    const list = byId(`${id}-${filter.name}`);
    const optionCount = fillOptions(list, filter, filters, items, values);
    list.parentElement.hidden = Boolean(filter.optional) && optionCount < 2;
    list.parentElement.classList.toggle("changed", news.changes.some((c) => c.filter === filter));
    list.onchange = () => {
      const others = filters.filter((other) => other !== filter);
      const next = narrow([filter, ...others], items, { ...values, [filter.name]: list.value }, weigh);
      const cause = "There is no data for your choice together with the other filters.";
      select(next.values, { news: { cause, changes: next.changes } });
    };
  }
  const sentences = news.changes.map(({ filter, from, to }) => `${filter.title} changed from “${from}” to “${to}”.`);
  byId(`${id}-news`).textContent = sentences.length ? [news.cause, ...sentences].join(" ") : "";
  return { chosen, values };
}

/** Applies the filters in order. One whose value has no items left takes the heaviest that has. */
function narrow(filters, items, wanted, weigh) {
  const values = {};
  const changes = [];
  for (const filter of filters) {
    const groups = groupBy(items, filter.name);
    let value = wanted[filter.name];
    if (!groups.has(value)) {
      const heaviest = [...groups.keys()].reduce((a, b) => (weigh(groups.get(b)) > weigh(groups.get(a)) ? b : a));
      if (isKnown(value)) changes.push({ filter, from: value, to: heaviest });
      value = heaviest;
    }
    values[filter.name] = value;
    items = groups.get(value);
  }
  return { chosen: items, values, changes };
}

function groupBy(items, name) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(item[name])) groups.set(item[name], []);
    groups.get(item[name]).push(item);
  }
  return groups;
}

function buildFilters(id, filters) {
  const lists = filters.map(({ name, title, wide }) =>
    element("label", { className: wide ? "wide" : "" }, title, element("select", { id: `${id}-${name}`, autocomplete: "off" })),
  );
  byId(id).append(
    element("div", { className: "filters" }, ...lists),
    element("p", { id: `${id}-news`, className: "warning", role: "status" }),
  );
}

/** Lists first the values that leave the earlier filters as they are. Returns how many there are. */
function fillOptions(list, filter, filters, items, values) {
  const earlier = filters.slice(0, filters.indexOf(filter));
  const fits = (item) => earlier.every(({ name }) => item[name] === values[name]);
  const groups = groupBy(items, filter.name);
  const startsWithDigit = (value) => /^\d/.test(value);
  const sorted = [...groups.keys()].sort((a, b) => startsWithDigit(a) - startsWithDigit(b) || inOrder(a, b));
  const excluded = element("optgroup", { label: "These change other filters" });
  list.replaceChildren();
  for (const value of sorted) {
    const option = new Option(value + (filter.hint?.(groups.get(value)) ?? ""), value);
    (groups.get(value).some(fits) ? list : excluded).append(option);
  }
  if (excluded.children.length) list.append(excluded);
  list.value = list.title = values[filter.name];
  return sorted.length;
}
