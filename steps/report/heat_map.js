// One figure of one run's layers, as colours over the steps.

class HeatMap {
  constructor(arms) {
    this.arms = arms.filter((arm) => Object.keys(arm.layers).length).sort((a, b) => Boolean(b.spikes) - Boolean(a.spikes));
    this.figures = [...new Set(this.arms.flatMap((arm) => Object.keys(arm.layers)))].sort();
    this.arm = this.arms[0];
    const first = this.arm?.spikes?.marks[0].figure;
    this.figure = this.figures.includes(first) ? first : "grad_norm";
    this.chart = chart("layers");
  }

  set(changes) {
    Object.assign(this, changes).draw();
  }

  draw() {
    const { steps, layers, values } = this.arm.layers[this.figure] ?? { steps: [], layers: [], values: [] };
    const isLog = /_(rms|norm)$/.test(this.figure);
    const z = values.map((row) => row.map((value) => (isLog ? (value > 0 ? Math.log10(value) : null) : value)));
    const [x, y] = [steps.map(whole), layers.map(literal)];
    const colours = { type: "heatmap", x, y, z, customdata: values, colorscale: "Viridis", hoverongaps: false };
    const colorbar = { thickness: 10, outlinewidth: 0, ...(isLog && logTicks(z.flat())) };
    const hovertemplate = "step %{x}, layer %{y}: %{customdata:.3g}<extra></extra>";
    const marked = (cells, name, marker) => ({ x: cells.map(([step]) => whole(step)), y: cells.map(([, layer]) => literal(layer)), name, mode: "markers", marker, hoverinfo: "x+y+name" });
    const broken = layers.flatMap((layer, row) => steps.filter((_, column) => values[row][column] == null).map((step) => [step, layer]));
    const spikes = (this.arm.spikes?.marks ?? []).filter(({ step, layer }) => steps.includes(step) && layers.includes(layer));
    const traces = [
      { ...colours, colorbar, hovertemplate },
      marked(broken, "not finite", { symbol: "x-thin", size: 8, line: { color: ALARM, width: 2 } }),
      marked(spikes.map(({ step, layer }) => [step, layer]), "the spike began here", { symbol: "circle-open", size: 16, color: ALARM, line: { width: 2.5 } }),
    ];
    const axis = (text, count) => ({ type: "category", title: { text, standoff: 4 }, showgrid: false, range: [-0.5, count - 0.5] });
    plot(this.chart, traces, { showlegend: false, xaxis: { ...axis("step", steps.length), nticks: 8 }, yaxis: axis("layer", layers.length) });
  }
}

// The colours follow the logarithm, and their scale shows the values themselves.
function logTicks(logs) {
  const sorted = Float64Array.from(logs.filter((each) => each != null)).sort();
  const tickvals = sorted.length ? [0, 1, 2, 3, 4].map((part) => sorted[0] + (part / 4) * (sorted.at(-1) - sorted[0])) : [];
  return { tickvals, ticktext: tickvals.map((each) => (10 ** each).toPrecision(2)) };
}
