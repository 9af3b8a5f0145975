// Elements and numbers. A string that is given as a child becomes text, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const pill = (state, text = state) => html("span", { class: "pill", "data-state": state }, text);
const faint = (text) => html("span", { class: "faint" }, text);
const card = (title, ...children) => html("div", { class: "card" }, html("h3", { class: "row" }, title), children);

function choice(label, options, onchange, selected = 0) {
  const items = options.map((text, index) => html("option", { value: index, selected: index === selected }, text));
  return html("select", { "aria-label": label, onchange: (event) => onchange(Number(event.target.value)) }, items);
}

// Each column is [heading, function from a row to its cell, whether it holds numbers].
function table(columns, rows) {
  const kind = (column) => ({ class: column[2] ? "number" : null });
  const head = html("tr", {}, columns.map((column) => html("th", kind(column), column[0])));
  const body = rows.map((row) => html("tr", {}, columns.map((column) => html("td", kind(column), column[1](row)))));
  return html("div", { class: "card scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

const fixed = (value) => (value == null ? "–" : value.toFixed(4));
const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const date = (seconds) => `${new Date(1000 * seconds).toISOString().slice(0, 16).replace("T", " ")} UTC`;

const flops = (value) => value.toExponential(2).replace(/\+(\d)$/, "+0$1");

function amount(value) {
  if (value >= 1e12) return flops(value);
  const [unit, scale] = [["B", 1e9], ["M", 1e6]].find(([, scale]) => value >= scale) ?? [];
  return unit ? `${Number((value / scale).toPrecision(3))}${unit}` : whole(value);
}

function duration(seconds) {
  if (seconds == null) return "";
  const [unit, scale] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, scale]) => seconds >= 2 * scale) ?? ["s", 1];
  return `${(seconds / scale).toFixed(1)} ${unit}`;
}

function median(values) {
  const sorted = [...values].sort((a, b) => (a > b) - (a < b));
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}
