"use strict";
const { stops, start, points, series } = JSON.parse(document.getElementById("scores").textContent);
const [WIDTH, HEIGHT] = [1000, 220];
const slider = document.getElementById("threshold");

function draw(tag, attributes) {
  const chart = document.getElementById("histogram");
  const shape = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.setAttribute("vector-effect", "non-scaling-stroke");
  return chart.appendChild(shape);
}

// Each set is scaled to its own tallest bar, so a far-off set does not flatten the others.
const rows = series.map(({ bins, colour }) => {
  const tallest = Math.max(...bins) * 1.05;
  const steps = bins.map((count, index) =>
    `V${HEIGHT * (1 - count / tallest)}H${(WIDTH * (index + 1)) / bins.length}`);
  const d = `M0 ${HEIGHT}${steps.join("")}V${HEIGHT}Z`;
  draw("path", { d, fill: colour, "fill-opacity": 0.3, stroke: colour });
  const row = document.getElementById("counts").appendChild(document.createElement("li"));
  row.style.borderColor = colour;
  return row;
});
const line = draw("line", { y1: 0, y2: HEIGHT, stroke: "currentColor", "stroke-width": 2 });

function update() {
  const gaps = points.map(({ stop }) => Math.abs(stop - Number(slider.value)));
  const nearest = gaps.indexOf(Math.min(...gaps));
  const { rate, stop } = points[nearest];
  for (const end of ["x1", "x2"]) line.setAttribute(end, (WIDTH * stop) / stops);
  document.getElementById("flag").textContent = `--false-alarm ${rate}`;
  series.forEach(({ name, total, flagged }, index) => {
    const share = ((100 * flagged[nearest]) / total).toFixed(1);
    const what = index === 0 ? "false alarms" : "caught";
    rows[index].textContent = `${name}: ${flagged[nearest]} of ${total} ${what} (${share}%)`;
  });
}

function reset() {
  slider.value = start;
  update();
}

slider.max = stops;
// After Back, a browser may move the slider without an input event.
addEventListener("pageshow", () => setTimeout(update));
slider.addEventListener("input", update);
document.getElementById("reset").addEventListener("click", reset);
reset();
