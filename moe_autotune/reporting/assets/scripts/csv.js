// Saves a table's values, with all their digits, as a file that a spreadsheet opens.

const BYTE_ORDER_MARK = "\ufeff";
const MOST_LETTERS_PER_WORD = 40;
let csvSubject = { words: [], facts: {} };

/**
 * Says what the view shows, because a saved file has no filters above it. Each of `facts` becomes a
 * column, unless the table has one with that title, and `words` go into the file's name.
 */
function describeCsv(words, facts) {
  csvSubject = { words, facts };
}

const warningOf = ({ interpreted }) => (interpreted ? data.interpreter_note : "");

function csvCell(value) {
  if (typeof value !== "string") return isKnown(value) ? String(value) : "";
  // A spreadsheet would run a name that begins like a formula.
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

/** The name has only characters that every system allows. Its end tells selections with like words apart. */
function csvName(table, text) {
  const safe = (word) => word.replace(/[^\w.]+/g, "-").slice(0, MOST_LETTERS_PER_WORD).replace(/^[-.]+|[-.]+$/g, "");
  let digest = 0;
  for (const letter of text) digest = (digest * 31 + letter.codePointAt(0)) % 36 ** 5;
  return `${["moe", table, ...csvSubject.words.map(safe), digest.toString(36)].filter(Boolean).join("-")}.csv`;
}

function saveCsv(table, titles, rows) {
  const facts = Object.entries(csvSubject.facts).filter(([title]) => !titles.includes(title));
  const all = [[...titles, ...column(facts, 0)], ...rows.map((row) => [...row, ...column(facts, 1)])];
  const lines = all.map((row) => `${row.map(csvCell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, ...lines], { type: "text/csv" }));
  element("a", { href, download: csvName(table, lines.join("")) }).click();
}
