// Elements and numbers. Strings only ever become text nodes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

// `spec` is a tag and its classes, such as "td.right.faint".
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

// Each phase and each use of memory has a colour, named after it.
const colour = (name) => `var(--${name.replace(/\W/g, "-")})`;
const swatch = (name) => el("span.nowrap", styled(el("span.dot"), { background: colour(name) }), name);

function scaled(value, base, units) {
  let at = 0;
  for (; value >= base && at < units.length - 1; at++) value /= base;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${units[at]}`;
}

const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const flops = (count) => scaled(count, 1000, ["", "k", "M", "G", "T", "P", "E"]) + "FLOP";
const micros = (time) => scaled(time, 1000, ["µs", "ms", "s"]);
const seconds = (time) => micros(time * 1e6);
const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? el("code", part) : part));
const remark = (...text) => el("span.faint.small", text);
const withId = (id, element) => Object.assign(element, { id });
const link = (id, ...text) => Object.assign(el("a", text), { href: `#${id}` });

function section(id, title, remarks, ...body) {
  return withId(id, el("section", el("div.row", el("h2", title), remarks), body));
}

// A heading that ends in ">" is for a column of numbers.
function table(headings, rows) {
  const cells = headings.map((text) => el(text.endsWith(">") ? "th.right" : "th", text.replace(/>$/, "")));
  return el("div.scroll", el("table", el("thead", el("tr", cells)), el("tbody", labelled(headings, rows))));
}

// A narrow screen has no room for columns, so there each number is shown with its heading.
function labelled(headings, rows) {
  const all = rows.flat(Infinity).filter(Boolean);
  for (const row of all) {
    headings.forEach((text, at) => text.endsWith(">") && (row.cells[at].dataset.label = text.slice(0, -1)));
  }
  return all;
}
