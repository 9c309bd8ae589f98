// Schedules figure drawing: on scrolling into view, on a colour scheme change, and before printing.

// Plotly loads after the first paint. The timeout covers background tabs, which never paint.
async function loadPlotly() {
  await new Promise(resolve => {
    requestAnimationFrame(() => setTimeout(resolve));
    setTimeout(resolve, 500);
  });
  document.head.append(createElement("script", { textContent: await unpackJson(document.getElementById("plotly")) }));
}
let plotlyLoading;
initializers.push(root => root.querySelector(".plot") && pendingLoads.push(plotlyLoading ??= loadPlotly()));

/** Hooks that modify a figure's spec before drawing, and that attach listeners afterwards. */
const beforeDrawHooks = [], afterDrawHooks = [];

function drawPlot(plot, options = {}) {
  const spec = JSON.parse(plot.nextElementSibling.textContent);
  beforeDrawHooks.forEach(prepare => prepare(plot, spec));
  plot.dataset.drawn = spec.layout.scene ? "3d" : "2d";
  return drawFigure(plot, spec, options).then(() => plot.on && afterDrawHooks.forEach(listen => listen(plot)));
}

function clearPlot(plot) {
  if (plot.dataset.drawn) Plotly.purge(plot);
  plot.replaceChildren();
  delete plot.dataset.drawn;
}

// Browsers limit the number of WebGL contexts, so a 3-D figure is purged when it leaves the viewport.
const visibilityObserver = new IntersectionObserver(async entries => {
  await Promise.all(pendingLoads);
  for (const { target, isIntersecting } of entries) {
    if (!target.isConnected || document.documentElement.classList.contains("printing")) continue;
    if (isIntersecting && !target.dataset.drawn) drawPlot(target);
    else if (!isIntersecting && target.dataset.drawn === "3d") clearPlot(target);
  }
}, { rootMargin: "300px" });
initializers.push(root => root.querySelectorAll(".plot").forEach(plot => visibilityObserver.observe(plot)));

function releaseFigures(root) {
  for (const plot of root.querySelectorAll(".plot")) {
    visibilityObserver.unobserve(plot);
    clearPlot(plot);
  }
}

function redrawFigures() {
  releaseFigures(document);
  document.querySelectorAll(".plot").forEach(plot => visibilityObserver.observe(plot));
}

// Printing switches the colours too, and must keep the figures that were drawn for it.
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
darkModeQuery.onchange = () => document.documentElement.classList.contains("printing") || redrawFigures();

addEventListener("beforeprint", () => {
  // The class gives the page the paper's width now, as figures cannot be redrawn once printing has begun.
  document.documentElement.classList.add("printing");
  releaseFigures(document);
  for (const plot of document.querySelectorAll(".plot")) {
    if (!plot.closest("details:not([open])")) drawPlot(plot, { dark: false, print: true });
  }
});
addEventListener("afterprint", () => {
  document.documentElement.classList.remove("printing");
  redrawFigures();
});
