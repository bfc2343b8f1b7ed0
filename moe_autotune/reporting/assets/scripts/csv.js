// Saves a table's values, with all their digits, as a file that a spreadsheet opens.

const BYTE_ORDER_MARK = "\ufeff";

function csvCell(value) {
  if (typeof value !== "string") return isKnown(value) ? String(value) : "";
  // A spreadsheet would run a name that begins like a formula.
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function saveCsv(name, rows) {
  const lines = rows.map((row) => `${row.map(csvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, ...lines], { type: "text/csv" }));
  element("a", { href, download: `moe-${name}.csv` }).click();
}
