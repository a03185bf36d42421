"use strict";
const { stops, start, series } = JSON.parse(document.getElementById("scores").textContent);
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
const line = draw("line", { y1: 0, y2: HEIGHT, stroke: "#1c2430", "stroke-width": 2 });

function update() {
  const stop = Number(slider.value);
  for (const end of ["x1", "x2"]) line.setAttribute(end, (WIDTH * stop) / (stops.length - 1));
  document.getElementById("threshold-value").textContent = stops[stop].toPrecision(4);
  series.forEach(({ name, total, above }, index) => {
    const share = ((100 * above[stop]) / total).toFixed(1);
    const what = index === 0 ? "false alarms" : "caught";
    rows[index].textContent = `${name}: ${above[stop]} of ${total} ${what} (${share}%)`;
  });
}

function reset() {
  slider.value = start;
  update();
}

slider.max = stops.length - 1;
slider.addEventListener("input", update);
document.getElementById("reset").addEventListener("click", reset);
reset();
