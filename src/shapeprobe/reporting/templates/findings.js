// Opens findings from the heat map. The URL fragment identifies the open finding, so that links can be shared.

const panel = document.getElementById("open-finding");
/** Opens the top-ranked finding without scrolling, and returns its `.readable` section. */
let openFirstFinding;
if (panel) {
  const parseCellKey = hash => {
    const query = new URLSearchParams(hash.slice(1));
    return JSON.stringify([query.get("site"), query.get("concept")]);
  };
  const cellLinks = [...document.querySelectorAll(".map a")], packs = document.querySelectorAll("script.pack");
  const linksByKey = new Map(cellLinks.toReversed().map(cellLink => [parseCellKey(cellLink.hash), cellLink]));
  const first = linksByKey.get(parseCellKey(panel.dataset.address));
  let requestedLink = first, displayedLink = first;

  function markCurrentCell(current) {
    for (const cellLink of cellLinks) {
      cellLink.ariaCurrent = cellLink.hash === current.hash ? "true" : null;
      cellLink.tabIndex = cellLink.ariaCurrent ? 0 : -1;
    }
    const stepOffsets = { before: -1, after: 1 };
    for (const link of document.querySelectorAll("[data-step]")) {
      const cellLink = getNeighbour(current, 0, stepOffsets[link.dataset.step]);
      link.hidden = !cellLink;
      if (!cellLink) continue;
      link.href = cellLink.hash;
      link.querySelector("span").textContent = JSON.parse(parseCellKey(cellLink.hash))[0];
    }
    document.getElementById("copy-address").dataset.copy = current.hash;
  }

  function getNeighbour(cellLink, rowOffset, columnOffset) {
    const cell = cellLink.parentElement, row = cell.closest("table").rows[cell.parentElement.rowIndex + rowOffset];
    return row?.cells[cell.cellIndex + columnOffset]?.querySelector("a");
  }

  async function openFinding(cellLink, { scroll }) {
    requestedLink = cellLink;
    if (cellLink !== displayedLink) {
      const pack = await unpackJson(packs[cellLink.dataset.pack]);
      if (requestedLink !== cellLink) return;
      releaseFigures(panel);
      panel.innerHTML = pack[cellLink.getAttribute("href")];
      displayedLink = cellLink;
      initializeSubtree(panel);
      markCurrentCell(cellLink);
    }
    if (scroll) {
      document.getElementById("finding").scrollIntoView();
      panel.querySelector("h3").focus({ preventScroll: true });
    }
  }

  /** Fragments that name no cell, such as those of the table of contents, keep the current finding open. */
  function followHash() {
    const cellLink = linksByKey.get(parseCellKey(location.hash));
    document.getElementById("no-such-cell").hidden = Boolean(cellLink) || !location.hash.startsWith("#site=");
    if (cellLink || !location.hash) return openFinding(cellLink ?? first, { scroll: Boolean(cellLink) });
  }

  openFirstFinding = async () => {
    await openFinding(first, { scroll: false });
    await examplesUnpacked;
    return panel.querySelector(".readable");
  };
  addEventListener("hashchange", followHash);
  addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && location.hash && followHash());
  addEventListener("keydown", event => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step || event.altKey || event.metaKey || !event.target.matches(".map a")) return;
    event.preventDefault();
    getNeighbour(event.target, ...step)?.focus();
  });
  markCurrentCell(first);
  pendingLoads.push(followHash());
}
