// `verifyAnalogy` is deliberately an independent implementation: it uses only the vectors in the rendered table.
const WORDS = ["man", "woman", "king", "queen"];
const CLASS_LABELS = { gender: [0, 1, 0, 1], royalty: [0, 0, 1, 1] };
const NAMES = { gender: ["male", "female"], royalty: ["common", "royal"] };
const TOLERANCE = 1e-9;

const addScaled = (a, b, factor = 1) => a.map((value, i) => value + factor * b[i]);
const scaleVector = (a, factor) => a.map(value => value * factor);
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const computeNorm = a => Math.hypot(...a);
const normalize = a => scaleVector(a, 1 / computeNorm(a));
const computeMean = rows => scaleVector(rows.reduce((sum, row) => addScaled(sum, row)), 1 / rows.length);
const computeDirection = (rows, concept) =>
  addScaled(...[1, 0].map(side => computeMean(rows.filter((_, i) => CLASS_LABELS[concept][i] === side))), -1);
const computeAnalogy = ([man, woman, king]) => addScaled(addScaled(king, man, -1), woman);

function tiltVectors([man, woman, king, queen], degrees) {
  const half = scaleVector(addScaled(woman, man, -1), 0.5), middle = computeMean([king, queen]);
  const royalty = scaleVector(normalize(addScaled(king, man, -1)), computeNorm(half));
  const angle = degrees * Math.PI / 180;
  const step = addScaled(scaleVector(half, Math.cos(angle)), royalty, Math.sin(angle));
  return [man, woman, addScaled(middle, step, -1), addScaled(middle, step)];
}

function verifyAnalogy(panel) {
  const rows = [...panel.querySelectorAll("tr[data-vector]")].map(row => JSON.parse(row.dataset.vector));
  const [man, woman, king, queen] = rows;
  const residual = computeNorm(addScaled(addScaled(addScaled(king, man, -1), woman), queen, -1));
  const axes = Object.keys(CLASS_LABELS).map(concept => computeDirection(rows, concept));
  const erased = axes.some(axis => computeNorm(axis) < TOLERANCE);
  const cosine = erased ? 0 : dot(...axes.map(normalize));
  const holds = residual <= TOLERANCE && Math.abs(cosine) <= TOLERANCE;
  const box = panel.querySelector(".witness");
  Object.assign(box.dataset, { residual, cosine, holds });
  box.style.cssText = holds ? "" : "border-color: #e5484d; background: rgba(229, 72, 77, 0.15)";
  const formatNearZero = value => Math.abs(value) <= TOLERANCE ? "0 (below 1e-9)" : value.toPrecision(4);
  box.innerHTML = `<b>${holds ? "The witness holds." : "The witness FAILS."}</b><br>` +
    `Residual of king − man + woman against queen: ${formatNearZero(residual)}<br>` +
    (erased ? "One concept is projected out: its two classes now have the same mean."
            : `Cosine between gender and royalty: ${formatNearZero(cosine)}`);
}

// Draws the words, the analogy's prediction and its residual in the plane of two unit vectors.
function drawProjection(svg, rows, concept, { centre, scale, xAxis, yAxis }, guides) {
  const toScreen = row => [200 + scale * dot(addScaled(row, centre, -1), xAxis), 160 - scale * dot(addScaled(row, centre, -1), yAxis)];
  const line = (from, to, style) => {
    const [[x1, y1], [x2, y2]] = [toScreen(from), toScreen(to)];
    return `<line x1="${x1}" y1="${y1}" x2="${x2}" y2="${y2}" ${style}/>`;
  };
  const prediction = computeAnalogy(rows), [predictionX, predictionY] = toScreen(prediction);
  svg.innerHTML = guides(line, toScreen) +
    line(rows[0], rows[1], 'class="step" stroke="#009E73" stroke-width="2"') +
    line(rows[2], prediction, 'stroke="#009E73" stroke-width="2" stroke-dasharray="7 4"') +
    line(prediction, rows[3], 'class="miss" stroke="#e5484d" stroke-width="3"') +
    `<circle cx="${predictionX}" cy="${predictionY}" r="11" fill="none" stroke="#009E73" stroke-width="2"/>` +
    rows.map((row, i) => {
      const [x, y] = toScreen(row), side = CLASS_LABELS[concept][i], right = i % 2;
      return `<circle cx="${x}" cy="${y}" r="6" fill="${side ? "#E69F00" : "#0072B2"}"/>` +
        `<text x="${x + (right ? 14 : -14)}" y="${y + (i < 2 ? 18 : -8)}" text-anchor="${right ? "start" : "end"}">${WORDS[i]}</text>`;
    }).join("");
}

// Four words span three dimensions, so a residual outside the plane of the two concepts gets a second view.
function drawPanel(panel, original, rows, concept) {
  const centre = computeMean(original), xAxis = normalize(computeDirection(original, "gender"));
  const royalty = computeDirection(original, "royalty"), yAxis = normalize(addScaled(royalty, xAxis, -dot(royalty, xAxis)));
  const scale = 140 / Math.max(...[...original, computeAnalogy(original)].map(row => computeNorm(addScaled(row, centre, -1))));
  const residual = addScaled(computeAnalogy(rows), rows[3], -1);
  const inPlane = addScaled(scaleVector(xAxis, dot(residual, xAxis)), yAxis, dot(residual, yAxis)), outOfPlane = addScaled(residual, inPlane, -1);
  const axis = normalize(computeDirection(original, concept)), getAxisPoint = amount => addScaled(centre, axis, amount);
  const [edgeOn, above] = panel.querySelectorAll("figure"), leavesPlane = computeNorm(outOfPlane) > TOLERANCE;
  drawProjection(above.querySelector("svg"), rows, concept, { centre, scale, xAxis, yAxis }, (line, toScreen) => {
    const [x, y] = toScreen(getAxisPoint(140 / scale));
    return line(getAxisPoint(-140 / scale), getAxisPoint(140 / scale), 'stroke="#8a96a3"') +
      `<text x="${x + 6}" y="${y + 4}" fill="var(--soft)">${NAMES[concept][1]}</text>` +
      rows.map(row => line(row, getAxisPoint(dot(addScaled(row, centre, -1), axis)), 'stroke="#8a96a3" stroke-dasharray="2 4"')).join("");
  });
  above.querySelector("span").textContent = "Green ring: king − man + woman. Red: " + (leavesPlane
    ? `the part of its miss that lies in this plane, ${computeNorm(inPlane).toFixed(2)} of ${computeNorm(residual).toFixed(2)}. The scale is the same as above.`
    : "what it misses by.");
  edgeOn.hidden = !leavesPlane;
  if (!leavesPlane) return;
  const flat = computeNorm(inPlane) > TOLERANCE ? normalize(inPlane) : xAxis;
  drawProjection(edgeOn.querySelector("svg"), rows, concept, { centre, scale, xAxis: flat, yAxis: normalize(outOfPlane) }, line =>
    line(addScaled(centre, flat, -190 / scale), addScaled(centre, flat, 190 / scale), 'stroke="#8a96a3"'));
  edgeOn.querySelector("span").textContent = `Grey: the plane. Green ring: king − man + woman. Red: its whole miss, ${computeNorm(residual).toFixed(2)}.`;
}

function updatePanel(panel, base) {
  const slider = panel.querySelector(".tilt"), concept = panel.querySelector("[type=radio]:checked").value;
  if (slider) panel.querySelector(".degrees").textContent = `${slider.value}°`;
  const original = slider ? tiltVectors(base, Number(slider.value)) : base;
  const step = computeDirection(original, concept), axis = normalize(step), centre = computeMean(original);
  const projectRow = row => dot(addScaled(row, centre, -1), axis);
  const rows = panel.querySelector(".project").checked ? original.map(row => addScaled(row, axis, -projectRow(row))) : original;
  const formatValues = values => values.map(value => (Math.abs(value) < TOLERANCE ? 0 : value).toFixed(2)).join(", ");
  panel.querySelector(".recovered").textContent = `The ${concept} direction, as the difference of the class means: (${formatValues(step)})`;
  panel.querySelector(".vectors").innerHTML = "<tr><th>Word</th><th>Vector</th><th>Projection</th><th>Read as</th></tr>" +
    rows.map((row, i) => `<tr data-vector="${JSON.stringify(row)}"><td>${WORDS[i]}</td><td>(${formatValues(row)})</td><td>${formatValues([projectRow(row)])}</td>` +
      `<td>${Math.abs(projectRow(row)) < TOLERANCE ? "neither" : NAMES[concept][Number(projectRow(row) > 0)]}</td></tr>`).join("");
  drawPanel(panel, original, rows, concept);
  verifyAnalogy(panel);
}

const vectors = JSON.parse(document.getElementById("vectors").textContent);
for (const name of ["constructed", "real"]) {
  const panel = document.getElementById(name), refresh = () => updatePanel(panel, vectors[name]);
  panel.addEventListener("input", refresh);
  panel.querySelectorAll("[data-tilt]").forEach(button => button.addEventListener("click", () => {
    panel.querySelector(".tilt").value = button.dataset.tilt;
    refresh();
  }));
  refresh();
}
