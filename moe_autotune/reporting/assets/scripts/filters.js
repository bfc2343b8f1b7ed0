// A row of drop-down lists that together choose some items. A choice that excludes the value of
// another list changes that list, and the reader is told so.
//
// A filter is { name, title }. `name` is the items' field and the name in the address. It may have:
//   wide                    gives it more room, and repeats its value in full under the lists
//   hint(items)             adds a few words to the option that these items have
//   isNeedless(values)      hides the list if these values are all that there is
//   wasCalled(item, value)  says whether a link from another report can mean the item by that value
//   isAlike(one, other)     says whether a reader who chooses one value may well mean the other
//   keepsModel              leaves the model as it is, even for a value that only other models have

/**
 * Draws the filters into the element `id`, and returns the items that they choose with their values
 * for the address. `weigh(items)` ranks the values that a filter can fall back on, and `keep()`
 * gives what else the address should hold after a choice.
 */
function showFilters(id, filters, items, address, news, { weigh = () => 0, keep = () => ({}) } = {}) {
  const { wanted, fitting, order } = readLink(filters, items, address);
  const miss = nearMiss(filters, items, wanted);
  const { chosen, values, changes } = narrow(order.filter((each) => each !== miss?.filter), fitting, wanted, weigh);
  if (miss) values[miss.filter.name] = wanted[miss.filter.name];
  if (!byId(id).children.length) buildFilters(id, filters, items);

  // A list that is hidden offers no choice, so its change is no news. A renamed file is such a case.
  const visible = changes.filter(({ filter }) => !byId(`${id}-${filter.name}`).parentElement.hidden);
  news ??= { cause: "This report has no exact match for the link's selection.", changes: visible };
  const choose = (filter, value) => {
    const next = { ...linkValues(filters, chosen[0]), [filter.name]: value };
    if (nearMiss(filters, items, next)?.filter === filter) select({ ...next, ...keep() });
    else chooseAnyway(filter, value);
  };
  const chooseAnyway = (filter, value) => {
    const made = narrow(unique([filter, ...filters]), items, { ...values, [filter.name]: value }, weigh);
    const cause = "There is no data for your choice together with the other filters.";
    select({ ...linkValues(filters, made.chosen[0]), ...keep() }, { news: { cause, changes: made.changes } });
  };
  for (const filter of filters) {
    const list = byId(`${id}-${filter.name}`);
    labelOptions(list, filter, filters.filter((other) => other === filter || other !== miss?.filter), items, values);
    list.parentElement.classList.toggle("changed", news.changes.some((c) => c.filter === filter));
    list.onchange = () => choose(filter, list.value);
  }
  byId(`${id}-chosen`).replaceChildren(...filters.filter(({ wide }) => wide).map(({ name }) => element("span", {}, values[name])));
  const sentences = news.changes.map(({ filter, from, to }) => `${filter.title} changed from “${from}” to “${to}”.`);
  byId(`${id}-news`).textContent = sentences.length ? [news.cause, ...sentences].join(" ") : "";
  if (!miss) return { chosen, values: linkValues(filters, chosen[0]) };
  byId(`${id}-news`).replaceChildren(...pointerTo(miss, byId(`${id}-${miss.filter.name}`), chooseAnyway));
  return { chosen: [], values };
}

/** Applies the filters in order. One whose value has no items left takes another that has. */
function narrow(filters, items, wanted, weigh) {
  const values = {};
  const changes = [];
  for (const filter of filters) {
    const groups = groupBy(items, (item) => item[filter.name]);
    const from = wanted[filter.name];
    const value = groups.has(from) ? from : substitute(filter, from, groups, weigh);
    if (isKnown(from) && value !== from) changes.push({ filter, from, to: value });
    values[filter.name] = value;
    items = groups.get(value);
  }
  return { chosen: items, values, changes };
}

/** Takes the heaviest of the values that are alike, or else the heaviest of all. */
function substitute(filter, from, groups, weigh) {
  const alike = [...groups.keys()].filter((value) => isKnown(from) && filter.isAlike?.(from, value));
  return (alike.length ? alike : [...groups.keys()]).reduce((a, b) => (weigh(groups.get(b)) > weigh(groups.get(a)) ? b : a));
}

/** Returns the filter whose wanted value only other models have, with this model's values that are alike. */
function nearMiss(filters, items, wanted) {
  const ofModel = filters.filter(({ keepsModel }) => !keepsModel);
  const own = items.filter((item) => ofModel.every(({ name }) => item[name] === wanted[name]));
  const has = (some, { name }) => some.some((item) => item[name] === wanted[name]);
  const filter = own.length && filters.find((each) => each.keepsModel && has(items, each) && !has(own, each));
  if (!filter) return null;
  const alike = unique(column(own, filter.name)).filter((each) => filter.isAlike?.(wanted[filter.name], each));
  return { filter, alike: alike.sort(inOrder) };
}

/** The list keeps the reader's value, so that the arrow keys can go on from it. */
function pointerTo({ filter, alike }, list, choose) {
  const button = (value, text) => {
    const onclick = () => {
      list.focus();
      choose(filter, value);
    };
    return element("button", { type: "button", onclick }, text);
  };
  const others = alike.length ? `, but it has some for ${alike.map((value) => `“${value}”`).join(" and ")}` : "";
  const buttons = [...alike.map((value) => button(value, `Show ${value}`)), button(list.value, "Change the model")];
  return [`This model has no rows for “${list.value}”${others}.`, ...buttons];
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** The options never change their order, so the arrow keys reach each in turn. */
function buildFilters(id, filters, items) {
  const startsWithDigit = (value) => /^\d/.test(value);
  const lists = filters.map(({ name, title, wide, isNeedless }) => {
    const values = unique(column(items, name)).sort((a, b) => startsWithDigit(a) - startsWithDigit(b) || inOrder(a, b));
    const list = element("select", { id: `${id}-${name}`, autocomplete: "off" }, ...values.map((value) => new Option(value, value)));
    return element("label", { className: wide ? "wide" : "", hidden: Boolean(isNeedless?.(values)) }, title, list);
  });
  byId(id).append(
    element("div", { className: "filters" }, ...lists),
    element("p", { id: `${id}-chosen`, className: "chosen" }),
    element("p", { id: `${id}-news`, className: "warning", role: "status" }),
  );
}

/** Marks the values that have no items together with the earlier filters. */
function labelOptions(list, filter, filters, items, values) {
  const earlier = filters.slice(0, filters.indexOf(filter));
  const fits = (item) => earlier.every(({ name }) => item[name] === values[name]);
  const groups = groupBy(items, (item) => item[filter.name]);
  for (const option of list.options) {
    const group = groups.get(option.value);
    const isAbsent = option.classList.toggle("absent", !group.some(fits));
    const text = option.value + (filter.hint?.(group) ?? "") + (isAbsent ? " · not in this selection" : "");
    if (option.textContent !== text) option.textContent = text;
  }
  list.value = values[filter.name];
}
