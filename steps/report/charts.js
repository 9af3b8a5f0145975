// The charts, drawn by Plotly.

const COLOURS = ["#2f6fde", "#e8710a", "#1a9c6b", "#d1395c", "#8456d6", "#0f9bb5", "#b38b00", "#c453b4", "#5b6b82", "#6aa121"];
const ALARM = "#d1395c";
const DASHES = ["solid", "dash", "dot", "dashdot"];
const colourOf = (index) => COLOURS[index % COLOURS.length];
const lineOf = (index, width) => ({ color: colourOf(index), dash: DASHES[Math.floor(index / COLOURS.length) % DASHES.length], width });
const drawing = [];

// Plotly reads some tags in its labels.
const literal = (text) => String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => location.reload());

// Dragging a finger over a chart must scroll the page.
const IS_TOUCHED = matchMedia("(pointer: coarse)").matches;

function plot(element, traces, layout = {}) {
  const axis = { gridcolor: themed("--line"), zeroline: false, automargin: true };
  const base = {
    margin: { l: 10, r: 10, t: layout.title ? 40 : 8, b: 10 },
    font: { family: "system-ui, sans-serif", size: 11, color: themed("--faint") },
    paper_bgcolor: themed("--paper"),
    plot_bgcolor: themed("--paper"),
    colorway: COLOURS,
    hoverlabel: { namelength: -1 },
    legend: innerWidth < 600 ? { orientation: "h", y: -0.25 } : {},
  };
  const axes = { xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis }, ...(IS_TOUCHED && { dragmode: false }) };
  const buttons = IS_TOUCHED ? { displayModeBar: false } : { modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]] };
  const config = { responsive: true, displaylogo: false, ...buttons };
  // It measures the element, which is on the page only once the section is built.
  drawing.push(Promise.resolve().then(() => Plotly.react(element, traces, { ...base, ...layout, ...axes }, config)));
  return element;
}

const chart = (name) => html("div", { class: "chart", "data-chart": name });

const X_AXES = {
  steps: () => 1,
  tokens: (size) => size.tokens / size.steps,
  FLOPs: (size) => size.flops / size.steps,
};

// A centred mean, which neither lags nor hides where the curve ends.
function smoothed(values) {
  const most = Math.floor(values.length / 50);
  return values.map((value, at) => {
    const reach = Math.min(most, at);
    const near = values.slice(at - reach, at + reach + 1).filter((each) => each != null);
    return value == null ? null : near.reduce((sum, each) => sum + each) / near.length;
  });
}

// No sound run's loss rises far above where the runs began.
function ceilingOf(arms) {
  const starts = arms.map((arm) => arm.training["train/loss"]?.[0]).filter((loss) => loss != null);
  return starts.length ? 1.5 * median(starts) : Infinity;
}

// The first steps' loss would squash the rest, and so would that of a run which blew up.
function usefulRange(traces, ceiling, skipped = 0) {
  const all = traces.flatMap((trace) => trace.y.slice(Math.floor(trace.y.length * skipped)));
  const values = all.filter((y) => y != null && y <= ceiling);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return high > low ? { range: [low - (high - low) / 8, high + (high - low) / 8] } : {};
}

// The highest value over the lowest.
function spread(values) {
  const sorted = Float64Array.from(values.filter((value) => value > 0)).sort();
  return sorted.at(-1) / sorted[0];
}

class Curves {
  constructor(arms, shown) {
    const names = new Set(arms.flatMap((arm) => Object.keys(arm.evaluations)));
    const isRanked = (name) => name.split("/")[1] === measureFor(arms);
    this.metrics = [...names].filter((name) => name !== "step").sort((a, b) => isRanked(b) - isRanked(a));
    this.routed = arms.filter((arm) => "moe/load/0" in arm.training);
    Object.assign(this, { arms, shown, axis: "steps", metric: this.metrics[0], loaded: this.routed[0], log: false });
    this.charts = Object.fromEntries(["held-out", "training", "rate", "throughput", "norm", "load"].map((name) => [name, chart(name)]));
  }

  set(changes) {
    Object.assign(this, changes).draw();
  }

  trace(arm, part, metric, extra = {}) {
    const scale = X_AXES[this.axis](arm.size);
    const x = (arm[part].step ?? []).map((step) => step * scale);
    const mode = x.length === 1 ? "markers" : "lines";
    return { x, y: arm[part][metric] ?? [], name: literal(arm.label), mode, line: lineOf(arm.group, 1.6), ...extra };
  }

  draw() {
    const arms = this.arms.filter((arm) => this.shown.has(arm));
    const each = (...how) => arms.map((arm) => this.trace(arm, ...how));
    const draw = (name, traces, yaxis = {}, shapes = []) => {
      const xaxis = { title: { text: this.axis, standoff: 4 }, exponentformat: this.axis === "FLOPs" ? "e" : "B" };
      plot(this.charts[name], traces, { showlegend: false, xaxis: { ...xaxis, type: this.log ? "log" : "linear" }, yaxis, shapes });
    };
    const loss = this.log ? { type: "log" } : { type: "linear" };
    const fitted = (...how) => (this.log ? loss : { ...loss, ...usefulRange(...how) });
    const scores = each("evaluations", this.metric, { mode: "lines+markers", marker: { size: 5 } });
    if (this.metric) draw("held-out", scores, fitted(scores, ceilingOf(this.arms)));
    const means = each("training", "train/loss").map((trace) => ({ ...trace, y: smoothed(trace.y) }));
    const peaks = each("training", "peak", { opacity: Math.min(0.18, 0.5 / arms.length), hoverinfo: "skip" });
    draw("training", [...peaks, ...means], fitted(means, ceilingOf(this.arms), 1 / 25), this.spikeMarks(arms));
    const rates = each("training", "optim/learning_rate");
    const apart = this.log || spread(rates.map((trace) => Math.max(0, ...trace.y))) > 30;
    draw("rate", rates, { exponentformat: "e", ...(apart ? { type: "log" } : { rangemode: "tozero" }) });
    const inverse = (values) => values.map((value) => value && 1 / value);  // It is times that can be averaged.
    const speeds = each("training", "throughput/tokens_per_second").map((trace) => ({ ...trace, y: inverse(smoothed(inverse(trace.y))) }));
    draw("throughput", speeds, { rangemode: "tozero" });
    const norms = each("training", "grad/norm", { opacity: 0.7 });
    const ticks = spread(norms.flatMap((trace) => trace.y)) < 100 ? { dtick: "D2", minorloglabels: "complete" } : {};
    draw("norm", norms, { type: "log", ...ticks }, this.spikeMarks(arms));
    if (this.loaded) draw("load", this.experts(this.loaded), { rangemode: "tozero", tickformat: ".0%" });
  }

  // A dotted line in the run's colour, under a triangle.
  spikeMarks(arms) {
    return arms.flatMap((arm) => (arm.spikes?.marks ?? []).map(({ step }) => {
      const x = step * X_AXES[this.axis](arm.size);
      const label = { text: "▼", textposition: "end", textangle: 0, xanchor: "center", yanchor: "middle", font: { color: ALARM } };
      return { type: "line", name: "spike", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colourOf(arm.group), width: 1, dash: "dot" }, label };
    }));
  }

  experts(arm) {
    const names = Object.keys(arm.training).filter((name) => name.startsWith("moe/load/"));
    return names.map((name, index) => {
      const trace = this.trace(arm, "training", name, { name: `expert ${index}`, line: lineOf(index, 1.2) });
      return { ...trace, y: smoothed(trace.y) };
    });
  }
}

// Losses per token compare only under one tokenizer.
const measureFor = (arms) => (new Set(arms.map((arm) => arm.tokenizer).filter(Boolean)).size > 1 ? "bpb" : "loss");
const MEASURE_NAMES = { loss: "held-out loss", bpb: "bits/byte" };

function finalScore(arm, measure) {
  return arm.state === "diverged" ? Infinity : (arm.last[`eval/${measure}`] ?? arm.last[`eval_ema/${measure}`] ?? null);
}

// Each run is a dot, and a line joins the medians over seeds. Runs that diverged have a band of their own at the top.
function sweepChart(sweep, armsByKey) {
  const armOf = (point) => armsByKey.get(point.key);
  const measure = measureFor(sweep.points.map(armOf));
  const scoreOf = (arm) => (sweep.scores && arm.state !== "diverged" ? sweep.scores[arm.key] : finalScore(arm, measure));
  const finished = sweep.points.filter((point) => ["done", "cached", "diverged"].includes(armOf(point).state));
  const scored = finished.map((point) => ({ ...point, score: scoreOf(armOf(point)) }));
  const points = scored.filter((point) => point.score != null).sort((a, b) => a.value - b.value);
  const numeric = typeof sweep.points[0].value === "number";
  const at = (some) => some.map((point) => (numeric ? point.value : literal(point.value)));
  const dots = (some, extra) => ({ x: at(some), y: some.map((point) => point.score), mode: "markers", ...extra });
  const title = literal(sweep.metric && sweep.metric !== "eval/loss" ? sweep.metric : MEASURE_NAMES[sweep.metric ? "loss" : measure]);
  const most = title.endsWith("loss") ? ceilingOf(points.map(armOf)) : Infinity;
  const sound = points.filter((point) => point.score < Infinity);
  const blewUp = sound.some((point) => point.score > most) && sound.some((point) => point.score <= most);
  const traces = [...groupBy(points, (point) => point.series)].flatMap(([series, some], index) => {
    const middles = [...groupBy(some, (point) => point.value)].map(([value, seeds]) => ({ value, score: median(seeds.map((point) => point.score)) }));
    const style = { name: literal(series) || title, legendgroup: index };
    return [
      dots(middles, { ...style, mode: "lines", line: lineOf(index, 1.6), showlegend: Boolean(series), hoverinfo: "skip" }),
      dots(some, { ...style, marker: { color: colourOf(index), size: 7 }, showlegend: false }),
    ];
  });
  const diverged = points.filter((point) => point.score === Infinity).map((point) => ({ ...point, score: 0 }));
  const cross = { symbol: "x", color: ALARM, size: 10 };
  traces.push(dots(diverged, { name: "diverged", yaxis: "y2", marker: cross, hoverinfo: "x+name", showlegend: false }));
  const ring = { symbol: "circle-open", color: themed("--ink"), size: 16 };
  traces.push(dots(sound.filter((point) => point.key === sweep.winner), { name: "chosen", marker: ring, hoverinfo: "skip" }));
  const values = [...new Set(sweep.points.map((point) => point.value))];
  const wide = Math.min(...values) > 0 && spread(values) >= 8;
  const ticks = numeric && values.length <= 12 ? { tickvals: values, tickformat: ".3~g" } : {};
  const xaxis = { title: { text: literal(sweep.field) }, type: numeric ? (wide ? "log" : "linear") : "category", ...ticks };
  const yaxis = { title: { text: title }, type: blewUp ? "log" : "linear", minorloglabels: "complete", domain: [0, diverged.length ? 0.84 : 1] };
  const band = { domain: [0.9, 1], anchor: "x", tickvals: [0], ticktext: ["diverged"], zeroline: false, showgrid: false, automargin: true };
  return plot(chart("sweep"), traces, { xaxis, yaxis, yaxis2: { ...band, visible: diverged.length > 0 }, showlegend: true });
}
