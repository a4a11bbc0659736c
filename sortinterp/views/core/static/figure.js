// Draws a Plotly figure, and keeps it as wide as its element.

const plotly = window.Plotly;

async function draw(element, { data, layout, frames }) {
  const plot = element.appendChild(document.createElement("div"));
  const config = { displaylogo: false, showSendToCloud: false, modeBarButtonsToRemove: ["lasso2d", "select2d"] };
  // On a phone, a figure scrolls sideways: squeezed, its labels would collide.
  element.style.overflowX = "auto";
  plot.style.cssText = `min-width: 640px; height: ${layout.height}px`;
  await plotly.newPlot(plot, { data, layout, frames, config });

  let width = plot.clientWidth;
  new ResizeObserver(() => {
    if (plot.clientWidth === 0 || plot.clientWidth === width) return;
    width = plot.clientWidth;
    plotly.Plots.resize(plot);
  }).observe(element);
}
