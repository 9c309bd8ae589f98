// Gives every table a sticky header, and adds sorting and filtering above a minimum row count.

const MIN_SORTABLE_ROWS = 4, MIN_FILTERABLE_ROWS = 12;
const compareText = new Intl.Collator("en", { numeric: true }).compare;

/** Orders numbers by value, then text, then empty cells, for either sort direction `sign`. */
function compareCells(a, b, sign) {
  if (!a || !b) return !a - !b;
  const [x, y] = [a, b].map(text => parseFloat(text.replace("−", "-").replace(/,(?=\d{3})/g, "")));
  return isNaN(x) - isNaN(y) || sign * (x - y || compareText(a, b));
}

/** Converts the cells of `header` to buttons. `sort` receives the column index and 1, −1, or 0 for the original order. */
function makeSortable(header, sort) {
  for (const cell of header.cells) {
    if (!cell.textContent) continue;
    const button = createElement("button", { type: "button", textContent: cell.textContent });
    const term = cell.querySelector("[data-tip]");
    if (term) button.dataset.tip = term.dataset.tip;
    cell.replaceChildren(button);
    button.onclick = () => {
      const next = { ascending: "descending", descending: null }[cell.ariaSort] ?? (cell.ariaSort ? null : "ascending");
      for (const other of header.cells) other.ariaSort = other === cell ? next : null;
      sort(cell.cellIndex, { ascending: 1, descending: -1 }[next] ?? 0);
    };
  }
}

const splitQuery = query => query.toLowerCase().split(/\s+/).filter(Boolean);

function addFilter(table, rows) {
  const input = createElement("input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter the table's rows" });
  const count = createElement("span", { className: "soft", role: "status", textContent: `${formatCount(rows.length)} rows` });
  let texts;
  input.oninput = () => {
    texts ??= rows.map(row => [...row.cells].map(cell => cell.textContent).join("\n").toLowerCase());
    const words = splitQuery(input.value);
    rows.forEach((row, i) => row.hidden = !words.every(word => texts[i].includes(word)));
    const visibleCount = rows.filter(row => !row.hidden).length;
    count.textContent = `${visibleCount < rows.length ? `${formatCount(visibleCount)} of ` : ""}${formatCount(rows.length)} rows`;
  };
  table.parentElement.before(createElement("p", { className: "controls" }, input, count));
}

initializers.push(root => {
  for (const table of root.querySelectorAll(".scroll > table:not([class])")) {
    const [header, ...rows] = table.rows;
    table.createTHead().append(header);
    if (rows.length >= MIN_SORTABLE_ROWS) {
      makeSortable(header, (column, sign) => {
        const text = row => row.cells[column]?.textContent.trim();
        table.tBodies[0].append(...(sign ? rows.toSorted((a, b) => compareCells(text(a), text(b), sign)) : rows));
      });
    }
    if (rows.length >= MIN_FILTERABLE_ROWS) addFilter(table, rows);
  }
});
