// The example explorer. Users' text reaches the page only as textContent, and Plotly only escaped.

const PAGE_ROWS = 10, MORE_ROWS = 50, MAX_VISIBLE_COLUMNS = 8;

/** The decompressed example table of each page section, keyed by its element. */
const exampleTables = new Map();
const examplesUnpacked = Promise.all([...document.querySelectorAll("script.examples")].map(async script => {
  const table = await unpackJson(script);
  table.lowercaseTexts = table.texts?.map(text => text.toLowerCase());
  table.indexByRow = new Map(table.rows.map((row, tableIndex) => [row, tableIndex]));
  exampleTables.set(script.parentElement, table);
}));
pendingLoads.push(examplesUnpacked);
const getExampleTable = node => exampleTables.get(node.closest(".explored"));
const decodeValue = (column, value) => value === null ? "" : column.classes.length ? column.classes[value] : value;

/** Returns one entry per row of `listing`, errors first. */
function decodeEntries(listing, column) {
  let tableIndex = 0, mistakes = 0;
  const entries = [...listing.misread].map((flag, i) => {
    tableIndex = listing.steps ? tableIndex + listing.steps[i] : i;
    const misread = flag === "1", label = column.values[tableIndex];
    const read = !column.classes.length ? listing.read[i] : misread ? listing.read[mistakes++] : label;
    return { tableIndex, label, read, misread, rank: listing.worst.length + !misread };
  });
  listing.worst.forEach((i, rank) => entries[i].rank = rank);
  return entries.sort((a, b) => a.rank - b.rank);
}

/** As `to_csv` does: a leading apostrophe makes a spreadsheet show the text instead of running it. */
function escapeCsvCell(value) {
  let text = String(value);
  if (typeof value === "string" && /^([\t\r]|\s*[=+\-@])/.test(text) && !/^[-+]?\d+(\.\d+)?$/.test(text)) text = `'${text}`;
  return `"${text.replaceAll('"', '""')}"`;
}

function setOptions(select, first, groups) {
  select.replaceChildren(new Option(first, ""), ...groups);
  select.closest("label").hidden = !groups.length;
}

function initializeExplorer(root, table) {
  const getPart = name => root.querySelector(`[data-part=${name}]`);
  const listings = JSON.parse(getPart("listings").textContent), list = getPart("list");
  let listing, column, fields, entries, matches, visibleCount, selected = null, order = null;

  function chooseConcept() {
    listing = listings[getPart("member").selectedIndex];
    column = table.columns.find(({ name }) => name === listing.concept);
    entries = decodeEntries(listing, column);
    const others = table.columns.filter(other => other.lone && other !== column);
    fields = [
      ["row", "Row", entry => table.rows[entry.tableIndex]],
      ...table.texts ? [["text", table.thumbnails ? "Image" : "Text", entry => table.texts[entry.tableIndex]]] : [],
      ["label", "Label", entry => decodeValue(column, entry.label)],
      ["read_as", "Read as", entry => decodeValue(column, entry.read)],
      ["misread", "Misread", entry => entry.misread ? "True" : "False"],
      ...others.map(other => [other.heading, other.name, entry => decodeValue(other, other.values[entry.tableIndex]), other]),
    ].map(([name, title, get, other]) => ({ name, title, get, other }));
    fields.visible = fields.filter(field => field.name !== "misread" && others.indexOf(field.other) < MAX_VISIBLE_COLUMNS);
    setOptions(getPart("label"), "any", column.classes.map((name, k) => new Option(name, k)));
    setOptions(getPart("slice"), "all rows", others.filter(other => other.classes.length).map(other => createElement(
      "optgroup", { label: other.name },
      ...other.classes.map((name, k) => new Option(`${other.name} = ${name}`, [table.columns.indexOf(other), k])))));
    const header = createElement("tr", {}, ...fields.visible.map(({ title }) => createElement("th", { textContent: title })));
    list.createTHead().replaceChildren(header);
    order = null;
    makeSortable(header, (index, sign) => {
      order = sign && { get: fields.visible[index].get, sign };
      updateRows();
    });
    const sampledErrorCount = listing.misread.replaceAll("0", "").length;
    getPart("sampling").textContent = [
      entries.length < listing.tested && `This page holds ${formatCount(entries.length)} of the ${formatCount(listing.tested)} test rows.`
        + ` Mistakes were kept first (${formatCount(sampledErrorCount)} of ${formatCount(listing.mistakes)}), so counts here overstate the rate of error.`
        + " In Python, findings.examples(site, concept) has every row.",
      table.cut && `Texts are cut at ${formatCount(table.cut)} characters, and only those are searched.`,
    ].filter(Boolean).join(" ");
    updateRows();
  }

  function updateRows() {
    const words = splitQuery(getPart("search").value), outcome = getPart("outcome").value, label = getPart("label").value;
    const [by, value] = getPart("slice").value.split(",");
    matches = entries.filter(entry =>
      (!outcome || entry.misread === (outcome === "misread"))
      && (!label || entry.label === +label)
      && (!by || table.columns[by].values[entry.tableIndex] === +value)
      && (!selected || selected.has(table.rows[entry.tableIndex]))
      && words.every(word => table.lowercaseTexts[entry.tableIndex].includes(word)));
    if (order) {
      const compare = (a, b) => typeof a === "number" && typeof b === "number" ? a - b : compareText(a, b);
      matches.sort((a, b) => order.sign * compare(order.get(a), order.get(b)));
    }
    const errorCount = matches.filter(entry => entry.misread).length;
    const countPrefix = matches.length < entries.length ? `${formatCount(matches.length)} of ` : "";
    getPart("count").textContent = `${countPrefix}${formatCount(entries.length)} rows; ${formatCount(errorCount)} misread`;
    getPart("download").disabled = !matches.length;
    list.tBodies[0].replaceChildren();
    visibleCount = 0;
    showMore(PAGE_ROWS);
  }

  function showMore(count) {
    list.tBodies[0].append(...matches.slice(visibleCount, visibleCount += count).map(entry => createElement(
      "tr", { className: entry.misread ? "misread" : "" },
      ...fields.visible.map(({ name, get, other }) => {
        const cell = createElement("td", { className: other ? "other" : name, textContent: get(entry) });
        const thumbnail = !other && name === "text" && table.thumbnails?.[entry.tableIndex];
        if (thumbnail) cell.prepend(createElement("img", { src: thumbnail, alt: "" }));
        if (!other && name === "read_as" && entry.misread) cell.append(" ", createElement("span", { className: "flag" }, "misread"));
        return cell;
      }))));
    getPart("more").hidden = visibleCount >= matches.length;
  }

  getPart("member").append(...listings.map(({ concept }) => new Option(concept)));
  getPart("member").closest("label").hidden = listings.length < 2;
  getPart("search").closest("label").hidden = !table.texts;
  getPart("member").onchange = chooseConcept;
  for (const name of ["search", "outcome", "label", "slice"]) getPart(name).oninput = updateRows;
  getPart("more").onclick = () => showMore(MORE_ROWS);
  getPart("download").onclick = () => {
    const lines = [fields.map(({ name }) => name), ...matches.map(entry => fields.map(({ get }) => get(entry)))];
    // Excel takes a file for UTF-8 only if it begins with a byte-order mark.
    const file = new Blob(["\ufeff", ...lines.map(line => `${line.map(escapeCsvCell)}\r\n`)], { type: "text/csv" });
    const link = createElement("a", { href: URL.createObjectURL(file), download: `${root.dataset.name}-${listing.concept}-examples.csv` });
    link.click();
    URL.revokeObjectURL(link.href);
  };
  root.select = rows => {
    selected = rows && new Set(rows);
    getPart("selection").hidden = !rows;
    getPart("selection").textContent = rows ? `${formatCount(selected.size)} selected in a figure ✕` : "";
    updateRows();
  };
  getPart("selection").onclick = () => {
    root.select(null);
    root.closest(".explored").querySelectorAll(".picked").forEach(note => note.remove());
    redrawFigures();
    getPart("outcome").focus();
  };
  chooseConcept();
}

initializers.push(root => examplesUnpacked.then(() => {
  for (const explorer of root.querySelectorAll(".explorer")) {
    if (!explorer.select && explorer.isConnected) initializeExplorer(explorer, getExampleTable(explorer));
  }
}));

const escapeForPlotly = text => text.replace(/[&<>$%]/g, character => `&#${character.charCodeAt(0)};`);

beforeDrawHooks.push((plot, spec) => {
  const table = getExampleTable(plot);
  for (const trace of table ? spec.data : []) {
    trace.text ??= trace.customdata?.map(row => {
      const text = table.texts?.[table.indexByRow.get(row)] ?? `row ${row}`;
      return (text.slice(0, 240).match(/.{1,60}(\s|$)|.{1,60}/gsu) ?? []).map(escapeForPlotly).join("<br>");
    });
  }
});

afterDrawHooks.push(plot => {
  if (!getExampleTable(plot) || !plot.data.some(trace => trace.customdata)) return;
  async function selectPoints(points) {
    // The figure beside the heat map belongs to the first finding, which may not be the open one.
    const explorer = (plot.closest(".part") ?? await openFirstFinding()).querySelector(".explorer");
    const rows = points?.map(point => point.customdata).filter(row => row !== undefined) ?? null;
    explorer.select(rows);
    plot.closest(".explored").querySelectorAll(".picked").forEach(note => note.remove());
    if (!rows) return;
    const scrollButton = createElement("button", { type: "button", className: "picked" }, `List the ${formatCount(rows.length)} selected ↓`);
    scrollButton.onclick = () => explorer.scrollIntoView({ block: "center" });
    plot.closest("figure").append(scrollButton);
  }
  plot.on("plotly_selected", event => event?.points && selectPoints(event.points));
  plot.on("plotly_click", ({ points }) => points[0].customdata !== undefined && selectPoints(points));
  plot.on("plotly_deselect", () => selectPoints(null));
});
