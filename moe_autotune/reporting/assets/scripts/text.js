// Elements and numbers as text. Names come from other people's files, so nothing here parses HTML.

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const column = (rows, name) => rows.map((row) => row[name]);
const isKnown = (value) => value !== null && value !== undefined;
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

/** Makes an element. A child is a string, another element, or anything false to leave it out. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** Sets an element's text, and hides the element if there is none. */
function say(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

/** Returns a function that writes a number with `format`, and "n/a" for an unknown one. */
const orNotAvailable = (format) => (value) => (isKnown(value) ? format(value) : "n/a");
const numberFormat = (options) => orNotAvailable(new Intl.NumberFormat("en", options).format);

const whole = numberFormat({ maximumFractionDigits: 0 });
const fourDigits = numberFormat({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
const times = orNotAvailable((ratio) => `${ratio.toFixed(2)}x`);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Only a share that is exactly none or all is written as 0% or 100%. */
const percent = orNotAvailable((share) => {
  if (share === 0 || share === 1) return `${100 * share}%`;
  if (share < 0.001) return "<0.1%";
  return share > 0.999 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
});
