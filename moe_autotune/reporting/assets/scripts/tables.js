// Tables that a keyboard can scroll, and that can be saved as CSV.
//
// A column is { title, value(row) } with any of these:
//   format(value)  makes it a column of numbers, and writes one
//   cell(row)      gives what the page shows in place of the value: a string, an element or a list
//   csvOnly        leaves it out of the page
//   heading        is an element to show in place of the title, and `sorted` is its aria-sort
// A column without `value` is left out of the file.

const textColumn = (title, name, more = {}) => ({ title, value: (row) => row[name], ...more });
const numberColumn = (title, name, format, more = {}) => textColumn(title, name, { format, ...more });
const smallPrint = (text) => text && element("small", {}, text);
const badge = (text) => element("span", { className: "badge" }, text);

/** Draws the table into the element `id`. The file has all rows, even if `most` limits the page. */
function showTable(id, title, columns, rows, { most = Infinity, isMarked = () => false } = {}) {
  byId(id).replaceChildren();
  if (!rows.length) return;
  const shown = columns.filter((each) => !each.csvOnly);
  const body = rows.slice(0, most).map((row) =>
    element("tr", { className: isMarked(row) ? "marked" : "" }, ...shown.map((each) => tableCell(each, row))),
  );
  const table = element(
    "table",
    { ariaLabel: title },
    element("thead", {}, element("tr", {}, ...shown.map(tableHeading))),
    element("tbody", {}, ...body),
  );
  const saved = columns.filter((each) => each.value);
  const titles = saved.map(({ title, format }) => (format === percent ? `${title} (fraction)` : title));
  const save = () => saveCsv(id, titles, rows.map((row) => saved.map((each) => each.value(row))));
  byId(id).append(
    element("div", { className: "scroller", tabIndex: 0, role: "region", ariaLabel: title }, table),
    element("button", { type: "button", className: "save", ariaLabel: `Save as CSV: ${title}`, onclick: save }, "Save as CSV"),
  );
}

function tableHeading({ title, heading, format, sorted }) {
  return element("th", { scope: "col", className: format ? "number" : "", ariaSort: sorted ?? null }, heading ?? title);
}

function tableCell({ title, value, format, cell }, row) {
  const content = cell ? cell(row) : format ? format(value(row)) : value(row);
  const made = element("td", { className: format ? "number" : "" }, ...[content].flat());
  made.dataset.title = title;
  return made;
}

/** Rows without a value come last, whichever way the column is sorted. */
function comparing({ value, format, sorted }) {
  const sign = sorted === "ascending" ? 1 : -1;
  const isBlank = (row) => !isKnown(value(row)) || value(row) === "";
  const compare = format ? (a, b) => a - b : inOrder;
  return (a, b) => isBlank(a) - isBlank(b) || sign * compare(value(a), value(b));
}
