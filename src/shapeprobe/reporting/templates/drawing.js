// Draws one figure, adapted to the colour scheme, viewport width, pointer type and print media.
const drawFigure = (() => {
  const NARROW_WIDTH = 480, TOOLBAR_HEIGHT = 30;
  const DARK_COLOURS = {
    "#1d2733": "#e3e9ef", "#000000": "#e3e9ef", "#eceff2": "#2f3a45", "#dde3e9": "#46525f", "#c9d1d9": "#55616d",
    "#0072B2": "#2f8be0", "#56B4E9": "#a8e1ff",
    "#440154": "#8d5bb5", "#3b528b": "#5878c4",
  };
  const getAxes = layout => ["xaxis", "yaxis"].map(name => layout[name] ??= {});
  const cloneJson = value => JSON.parse(JSON.stringify(value));

  // Only values under colour keys are replaced, since user text may resemble a colour code.
  function applyDarkColours(value, key = "") {
    if (typeof value === "string") return /color/.test(key) ? DARK_COLOURS[value] ?? value : value;
    if (Array.isArray(value)) return value.map(inner => applyDarkColours(inner, key));
    if (!value || typeof value !== "object" || value.type === "heatmap") return value;
    return Object.fromEntries(Object.entries(value).map(([name, inner]) => [name, applyDarkColours(inner, name)]));
  }

  // A legend goes under the plot, which leaves the top margin to the toolbar.
  function positionLegend({ data, layout }, width) {
    const names = data.filter(trace => trace.name && trace.showlegend !== false).map(trace => trace.name);
    if (!names.length || (layout.legend.orientation === "v" && width >= NARROW_WIDTH)) return;
    const entry = 50 + 7 * Math.max(...names.map(name => name.length));
    const rows = Math.ceil(names.length / Math.max(1, Math.floor((width - 20) / entry)));
    layout.legend = { ...layout.legend, orientation: "h", xref: "container", x: 0, xanchor: "left", yref: "container", y: 0, yanchor: "bottom" };
    layout.height += 19 * (rows - 1);
  }

  // Returns the minimum width at which a heat map's labels fit their cells.
  function computeHeatmapWidth(map) {
    const getMaxLength = lines => Math.max(...lines.map(line => line.replace(/&[^;]+;/g, "x").length));
    const cell = 5 + 0.6 * map.textfont.size * getMaxLength(map.text.flat().flatMap(text => text.split("<br>")));
    return Math.ceil(map.x.length * cell + 7 * getMaxLength(map.y) + (map.showscale === false ? 50 : 100));
  }

  // Charts wider than `width` scroll horizontally.
  function fitCells({ data, layout }, width, print) {
    const [first] = data, isCategoryBar = first?.type === "bar" && layout.xaxis.type === "category";
    if (isCategoryBar && !print && 90 + 16 * first.x.length > width) layout.width = 90 + 16 * first.x.length;
    const map = data.find(trace => trace.type === "heatmap" && trace.texttemplate);
    if (!map || computeHeatmapWidth(map) <= width) return;
    map.showscale = false;
    if (computeHeatmapWidth(map) <= width) return;
    if (print) Object.assign(map, { texttemplate: "", showscale: true });
    else layout.width = computeHeatmapWidth(map);
  }

  // Moves the camera back until the axis titles fit a figure of this `width`.
  function fitScene({ layout }, width) {
    const eye = layout.scene.camera?.eye ?? { x: 1.25, y: 1.25, z: 1.25 }, distanceScale = Math.max(1, 1.3 * layout.height / width);
    layout.scene.camera = { ...layout.scene.camera, eye: { x: eye.x * distanceScale, y: eye.y * distanceScale, z: eye.z * distanceScale } };
  }

  // WebGL prints blank, so on paper a three-dimensional figure is its projection from the camera.
  function projectScene({ data, layout }) {
    const project = (x, y, z) => [0.707 * (y - x), 0.894 * z - 0.316 * (x + y)];
    const flat = data.map(({ x, y, z, ...trace }) => {
      const points = x.map((_, i) => project(x[i], y[i], z[i]));
      const marker = trace.marker && { marker: { ...trace.marker, size: 4 } };
      return { ...trace, ...marker, type: "scatter", x: points.map(point => point[0]), y: points.map(point => point[1]) };
    });
    const [low, high] = [Math.min, Math.max].map(end => [..."xyz"].map(letter => end(...data.flatMap(trace => trace[letter]))));
    const axes = [..."xyz"].map((letter, axis) => {
      const ends = [low, low.map((value, i) => i === axis ? high[i] : value)].map(end => project(...end));
      return {
        type: "scatter", mode: "lines+text", showlegend: false, cliponaxis: false, line: { color: "#8a96a3", width: 1 },
        x: ends.map(end => end[0]), y: ends.map(end => end[1]), textposition: ["bottom right", "bottom left", "top center"][axis],
        text: ["", layout.scene[`${letter}axis`]?.title?.text ?? ""],
      };
    });
    const { scene, ...rest } = layout;
    return { data: [...flat, ...axes], layout: { ...rest, xaxis: { visible: false }, yaxis: { visible: false, scaleanchor: "x" } } };
  }

  // The file always uses the light theme, includes the title, and keeps the current zoom and camera.
  function downloadFigure(plot, spec) {
    const { data, layout } = cloneJson(spec), title = { text: layout.meta.title, font: { size: 15 }, yref: "container", y: 0.98, yanchor: "top" };
    const map = data.find(trace => trace.texttemplate && trace.type === "heatmap");
    const width = Math.max(700, 9 * title.text.length, map ? computeHeatmapWidth(map) : 0);
    positionLegend({ data, layout }, width);
    if (layout.scene) layout.scene.camera = plot.layout.scene.camera;
    else getAxes(plot.layout).forEach(({ range, autorange }, i) => autorange || Object.assign(getAxes(layout)[i], { range, autorange }));
    data.forEach((trace, i) => trace.visible = plot.data[i].visible);
    return Plotly.downloadImage(
      { data, layout: { ...layout, title, margin: { ...layout.margin, t: 50 } } },
      { filename: layout.meta.name, width, height: layout.height + 20, ...(layout.scene ? { format: "png", scale: 2 } : { format: "svg" }) },
    );
  }

  return (plot, spec, { print = false, dark = !print && matchMedia("(prefers-color-scheme: dark)").matches } = {}) => {
    let figure = cloneJson(spec);
    if (print && figure.layout.scene) figure = projectScene(figure);
    const width = plot.clientWidth || 700, touch = matchMedia("(pointer: coarse)").matches;
    if (figure.layout.scene || figure.layout.yaxis.scaleanchor) figure.layout.height = Math.min(figure.layout.height, width + 70);
    positionLegend(figure, width);
    fitCells(figure, width, print);
    if (figure.layout.scene) {
      fitScene(figure, width);
      for (const letter of "xyz") figure.layout.scene[`${letter}axis`] = { gridcolor: "#dde3e9", zeroline: false, ...figure.layout.scene[`${letter}axis`] };
    }
    const { data, layout } = dark ? applyDarkColours(figure) : figure;
    Object.assign(layout, {
      paper_bgcolor: dark ? "rgba(0,0,0,0)" : "rgba(255,255,255,0)", plot_bgcolor: dark ? "rgba(0,0,0,0)" : "rgba(255,255,255,0)",
      margin: { ...layout.margin, t: print ? 10 : TOOLBAR_HEIGHT },
      modebar: { bgcolor: "rgba(0,0,0,0)", color: "#8a96a3", activecolor: layout.font.color },
    });
    // Dragging is disabled until a tool is selected, so that a swipe scrolls the page.
    if (touch || width < NARROW_WIDTH) for (const part of [layout, layout.scene ?? {}]) part.dragmode = false;
    if (layout.width) Object.assign(plot.style, { overflowX: "auto", overflowY: "hidden" });
    plot.style.height = `${layout.height}px`;
    const selectable = data.some(trace => trace.customdata);
    const tools = layout.scene ? ["orbitRotation", "zoom3d", "resetCameraLastSave3d"]
      : ["zoom2d", "pan2d", ...(selectable ? ["select2d", "lasso2d"] : []), "resetScale2d"];
    const saveButton = { name: "save", title: "Save this figure", icon: Plotly.Icons.camera, click: () => downloadFigure(plot, spec) };
    return Plotly.newPlot(plot, data, layout, {
      responsive: !print, staticPlot: print, scrollZoom: false, displaylogo: false, showSendToCloud: false,
      displayModeBar: print ? false : touch || "hover", modeBarButtons: [[saveButton, ...tools]],
    });
  };
})();
