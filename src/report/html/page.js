// Adds filtering, sorting and paging to each table. See Note [Long tables] in page.h.
"use strict";

const collator = new Intl.Collator("en", {numeric: true});

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function numberIn(text) {
  if (text === "inf" || text === "nan") return Number.MAX_VALUE;
  return parseFloat(text.replace(/[,<>]/g, "")) || 0;
}

function sorted(rows, heading, sign) {
  const numeric = heading.classList.contains("number");
  const compare = numeric ? (a, b) => a - b : collator.compare;
  const keyed = rows.map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return {row, key: numeric ? numberIn(text) : text};
  });
  return keyed.sort((a, b) => sign * compare(a.key, b.key)).map(({row}) => row);
}

// Each click on a heading moves on: one direction, the other, then the page's own order.
function addSorting(table, rows, reorder) {
  const headings = [...table.tHead.rows[0].cells];
  for (const heading of headings.filter((cell) => !cell.classList.contains("plot"))) {
    const orders = ["ascending", "descending"];
    if (heading.classList.contains("number")) orders.reverse();
    const onclick = () => {
      const order = orders[orders.indexOf(heading.getAttribute("aria-sort")) + 1];
      for (const other of headings) other.removeAttribute("aria-sort");
      if (order) heading.setAttribute("aria-sort", order);
      reorder(order ? sorted(rows, heading, order === "ascending" ? 1 : -1) : rows);
    };
    heading.replaceChildren(element("button", {textContent: heading.textContent, onclick}));
  }
}

const texts = new Map();

function matches(row, words) {
  if (!texts.has(row)) {
    texts.set(row, Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase());
  }
  return words.every((word) => texts.get(row).includes(word));
}

function enhance(box) {
  const table = box.querySelector("table");
  const rows = [...box.querySelectorAll("tbody tr")];
  const firstPage = table.tBodies[0].rows.length;
  const filter = element("input", {type: "search", placeholder: "Filter", ariaLabel: "Filter"});
  const more = element("button", {textContent: "Show more"});
  const count = element("span", {className: "muted", role: "status"});
  let ordered = rows;
  let limit = firstPage;
  const show = () => {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = words.length ? ordered.filter((row) => matches(row, words)) : ordered;
    const shown = found.slice(0, limit);
    table.tBodies[0].replaceChildren(...shown);
    count.textContent = shown.length.toLocaleString("en") + " of " +
        found.length.toLocaleString("en") + (words.length ? " matching rows" : " rows");
    more.hidden = shown.length === found.length;
  };
  filter.oninput = () => { limit = firstPage; show(); };
  more.onclick = () => { limit += Math.min(3 * limit, 1000); show(); };
  addSorting(table, rows, (order) => { ordered = order; show(); });
  if (rows.length > firstPage) {
    const footer = element("div", {className: "more"});
    footer.append(count, more);
    box.replaceChildren(filter, table, footer);
    show();
  }
}

document.querySelectorAll(".table").forEach(enhance);
