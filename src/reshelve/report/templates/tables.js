"use strict";

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const FIRST_ROWS = 10;
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(table, heading) {
  const figures = heading.classList.contains("figures");
  const before = heading.getAttribute("aria-sort");
  const falling = before ? before === "ascending" : figures;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
  const order = (...rows) => {
    const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
    return figures ? a.dataset.value - b.dataset.value : collator.compare(a.textContent, b.textContent);
  };
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => (falling ? order(b, a) : order(a, b))));
}

function foldable(table) {
  const rows = table.tBodies[0].rows.length;
  const button = element("button", "", "more");
  const toggle = () => {
    const folded = table.classList.toggle("folded");
    button.textContent = folded ? `${FIRST_ROWS} of ${rows} rows` : `${rows} rows`;
    button.append(element("span", folded ? ": show all" : ": show fewer", "screen"));
    button.setAttribute("aria-expanded", !folded);
  };
  button.addEventListener("click", toggle);
  toggle();
  table.parentNode.after(button);
}

for (const table of document.querySelectorAll("table[data-sortable]")) {
  const rows = table.tBodies[0].rows.length;
  for (const heading of rows > 1 ? table.tHead.rows[0].cells : []) {
    const button = element("button", heading.textContent);
    button.addEventListener("click", () => sortBy(table, heading));
    heading.replaceChildren(button);
  }
  if (rows > FIRST_ROWS + 2) foldable(table);
}
