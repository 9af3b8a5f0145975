// The page's sections, from top to bottom. One that has nothing to show returns nothing.

const content = JSON.parse(document.getElementById("content").textContent);
const MOST_CURVES = 20;
const MOST_FAILURES = 20;
const MOST_UNFOLDED = 2;
const MOST_ROWS = 1000;

const measure = measureFor(content.arms);
const byScore = (a, b) => (finalScore(a, measure) ?? 1e30) - (finalScore(b, measure) ?? 1e30) || 0;
// Runs are ranked only among those that were scored on the same text.
const arms = [...content.arms].sort((a, b) => a.text - b.text || byScore(a, b));
const severalTexts = arms.some((arm) => arm.text > 0);
const attempts = content.steps.flatMap((step) => (step.attempts ?? []).map((attempt, index) => ({ step, number: index + 1, ...attempt })));
const curves = new Curves(arms, new Set(arms.slice(0, MOST_CURVES)));

function section(title, controls, ...children) {
  const head = html("div", { class: "row" }, html("h2", {}, title), controls);
  return html("section", { id: title.toLowerCase().replaceAll(" ", "-") }, head, children);
}

const armName = (arm) => [html("span", { class: "swatch", style: `background: ${colourOf(arm.group)}` }), arm.label, arm.is_stale && [" ", pill("drift", "drifted")]];

const legend = html("div", { class: "row legend" });
const showLegend = () => legend.replaceChildren(...content.arms.filter((arm) => curves.shown.has(arm)).map((arm) => html("span", {}, armName(arm))));

function verdicts() {
  const cards = content.verdicts.map(({ name, lines }) => html("div", { class: "card verdict" }, faint(name), lines.map((line) => html("p", {}, line))));
  return cards.length && section("Verdict", null, cards);
}

function warnings() {
  const say = (state, text) => html("div", { class: "warning", "data-state": state }, text);
  const some = (steps) => steps.slice(0, 5).map((step) => step.name).join(", ") + (steps.length > 5 ? ", …" : "");
  const lines = [
    ["failed", "Has a record that cannot be read", (step) => step.state === "unreadable"],
    ["resume", "Stopped before the end", (step) => step.state === "resume"],
    ["diverged", "Diverged", (step) => step.state === "diverged"],
    ["drift", "Would now be made differently", (step) => step.drift?.length],
    ["drift", "Is not used, since an input has drifted", (step) => step.stale_input],
    ["drift", "Depends on something that is not tracked", (step) => step.untracked?.length],
    ["drift", "Has a warning in the plan", (step) => step.warnings?.length],
  ].map(([state, text, test]) => content.steps.some(test) && say(state, `${text}: ${some(content.steps.filter(test))}`));
  const told = content.steps.flatMap((step) => (step.search?.warnings ?? []).map((text) => say("drift", `${step.name}: ${text}`)));
  const tokenizers = "The runs have different tokenizers, so their losses per token do not compare.";
  const texts = "The runs were scored on different held-out text, so each is ranked only among those of its text. compare_step scores them on one.";
  const general = [...content.warnings, measure === "bpb" && tokenizers, severalTexts && texts].filter(Boolean).map((text) => say("drift", text));
  const all = [...lines, ...told, ...general].filter(Boolean);
  return all.length && html("section", {}, all);
}

// Only the first few are open, so that the verdict stays near the top.
function folded(cards, noun) {
  const rest = cards.slice(MOST_UNFOLDED);
  return [cards.slice(0, MOST_UNFOLDED), rest.length > 0 && html("details", {}, html("summary", {}, plural(rest.length, `more ${noun}`)), rest)];
}

const command = (text) => html("pre", { class: "command" }, text);

function failures() {
  const repeat = ({ repeat }) => (repeat
    ? [faint("To repeat it:"), command(repeat.command), faint(`For a debugger at the error, on one machine, add ${repeat.debug}`)]
    : faint("To repeat it, run its experiment again."));
  const body = (step) => [html("p", {}, step.reason), step.log && html("pre", { class: "log" }, step.log), repeat(step)];
  const failed = content.steps.filter((step) => step.state === "failed");
  const note = failed.length > MOST_FAILURES && faint(`These are the first ${MOST_FAILURES}. For the others, use stepstone logs.`);
  return failed.length && section("Failures", note, folded(failed.slice(0, MOST_FAILURES).map((step) => card(step.key, body(step))), "failure"));
}

function spikes() {
  const body = ({ lines, branch }) => [lines.map((line) => html("p", {}, line)), branch && [faint("To train on without those batches:"), command(branch)]];
  const cards = content.arms.filter((arm) => arm.spikes).map((arm) => card([armName(arm), pill(arm.state)], body(arm.spikes)));
  return cards.length && section("Spikes", null, folded(cards, "run"));
}

function layers() {
  const map = new HeatMap(content.arms);
  if (!map.arm) return null;
  map.draw();
  const run = choice("run of the layers", map.arms.map((arm) => arm.label), (index) => map.set({ arm: map.arms[index] }));
  const figure = choice("figure", map.figures, (index) => map.set({ figure: map.figures[index] }), map.figures.indexOf(map.figure));
  const note = map.arms.length < arms.length && faint(`It has ${whole(map.arms.length)} of the ${plural(arms.length, "run")}.`);
  return section("Layers", note, card([run, figure], map.chart));
}

function header() {
  const origin = [content.script, ...content.flags, content.who, date(content.time)];
  const counts = [...groupBy(content.steps, (step) => step.state)].map(([state, steps]) => pill(state, `${whole(steps.length)} ${state}`));
  const seconds = content.steps.reduce((sum, step) => sum + (step.seconds ?? 0), 0);
  const { spent, to_pay } = content.costs;
  const costs = [`${duration(seconds)} of work in all attempts.`, spent && `Spent: ${spent}.`, to_pay && `Still to pay: ${to_pay}.`];
  document.title = `${content.script ?? "Experiment"} · Stepstone report`;
  return html(
    "header",
    {},
    faint(origin.filter(Boolean).join(" · ")),
    html("h1", {}, content.description ?? content.script ?? "Experiment"),
    html("div", { class: "row" }, counts, faint(costs.filter(Boolean).join(" ")), html("nav", { class: "row end" })),
  );
}

function results() {
  const toggle = (arm) => (event) => {
    curves.shown[event.target.checked ? "add" : "delete"](arm);
    curves.draw();
    showLegend();
  };
  const tick = (arm) => html("input", { type: "checkbox", checked: curves.shown.has(arm), onchange: toggle(arm) });
  const last = (arm, name) => arm.last[name] ?? arm.last[name.replace("eval", "eval_ema")] ?? (arm.state === "diverged" ? null : arm.evaluations[name]?.at(-1));
  const sofar = (arm, name) => (arm.size[name] * (arm.last.step ?? 0)) / arm.size.steps;
  const score = (name) => [MEASURE_NAMES[name], (arm) => fixed(last(arm, `eval/${name}`)), true];
  const columns = [
    ["run", (arm) => html("label", {}, tick(arm), armName(arm))],
    ...(measure === "loss" ? ["loss", "bpb"] : ["bpb", "loss"]).map(score),
    ...(severalTexts ? [["held-out text", (arm) => arm.text + 1, true]] : []),
    ["state", (arm) => pill(arm.state)],
    ["steps", (arm) => (arm.last.step === arm.size.steps ? "" : `${whole(arm.last.step ?? 0)} of `) + whole(arm.size.steps), true],
    ["tokens", (arm) => amount(sofar(arm, "tokens")), true],
    ["FLOPs", (arm) => flops(sofar(arm, "flops")), true],
    ["parameters", (arm) => amount(arm.size.parameters), true],
  ];
  const note = arms.length > MOST_CURVES && faint(`The curves show the ${severalTexts ? "first" : "best"} ${MOST_CURVES}; tick others to add them.`);
  return arms.length && section("Results", note, table(columns, arms));
}

function training() {
  if (!arms.length) return null;
  const { charts, metrics, routed } = curves;
  const axes = Object.keys(X_AXES);
  const controls = [
    html("label", { class: "end" }, faint("against "), choice("x axis", axes, (index) => curves.set({ axis: axes[index] }))),
    html("label", {}, html("input", { type: "checkbox", onchange: (event) => curves.set({ log: event.target.checked }) }), faint(" log axes")),
  ];
  const metric = choice("metric", metrics, (index) => curves.set({ metric: metrics[index] }));
  const loaded = choice("run", routed.map((arm) => arm.label), (index) => curves.set({ loaded: routed[index] }));
  curves.draw();
  showLegend();
  return section(
    "Curves",
    controls,
    legend,
    html("div", { class: "cards" },
      metrics.length > 0 && card(["Held-out loss", metric], charts["held-out"]),
      card(["Training loss", faint("smoothed; the pale line keeps the spikes")], charts.training)),
    html("div", { class: "cards small" },
      card("Learning rate", charts.rate),
      card("Tokens a second", charts.throughput),
      card("Gradient norm", charts.norm),
      routed.length > 0 && card(["Expert load", loaded], charts.load)),
  );
}

function summaries() {
  const searches = content.steps.filter((step) => step.search?.summary).map((step) => ({ name: step.name, text: step.search.summary }));
  const all = [...content.summaries, ...searches].map(({ name, text, notice }) => card(name, html("pre", {}, text), notice && faint(notice)));
  const note = content.summaries_left_out > 0 && faint(`The summaries of ${plural(content.summaries_left_out, "more step")} would make this page too large.`);
  return all.length && section("Summaries", note, html("div", { class: "cards fitted" }, all));
}

function sweeps() {
  const byKey = new Map(arms.map((arm) => [arm.key, arm]));
  const cards = content.sweeps.map((sweep) => card(sweep.name, sweepChart(sweep, byKey)));
  return cards.length && section("Sweeps", null, html("div", { class: "cards" }, cards));
}

function differences() {
  const fields = Object.keys(arms[0]?.config ?? {});
  if (!fields.length) return null;
  const grid = fields.length > arms.length
    ? table([["field", (field) => field], ...arms.map((arm) => [armName(arm), (field) => arm.config[field]])], fields)
    : table([["run", armName], ...fields.map((field) => [field, (arm) => arm.config[field]])], content.arms);
  return section("Differences", faint("All other fields that bear on the result are the same."), grid);
}

function figures() {
  const body = (figure) => {
    if (figure.plotly) return plot(chart("figure"), figure.plotly.data, figure.plotly.layout);
    return figure.image ? html("img", { src: figure.image, alt: figure.file }) : faint(figure.problem);
  };
  const cards = content.figures.map((figure) => card([figure.step, faint(figure.file)], html("figure", {}, body(figure))));
  const note = content.figures_left_out > 0 && faint(`${plural(content.figures_left_out, "more figure")} would make this page too large.`);
  return (cards.length || note) && section("Figures", note, html("div", { class: "cards" }, cards));
}

function steps() {
  const labelled = (label, texts = []) => texts.map((text) => html("div", {}, pill("drift", label), ` ${text}`));
  const why = (step) => [
    [step.reason, step.progress].filter(Boolean).join("; "),
    labelled("drift", step.drift),
    labelled("untracked", step.untracked),
    labelled("warning", step.warnings),
    [...(step.hints ?? []), ...(step.figures ?? [])].map((text) => html("div", { class: "faint" }, text)),
  ];
  const columns = [
    ["step", (step) => [step.key, step.description && html("div", { class: "faint" }, step.description)]],
    ["state", (step) => pill(step.state)],
    ["why", why],
    ["took", (step) => duration(step.seconds), true],
  ];
  const list = html("div");
  const show = (text) => {
    const found = content.steps.filter((step) => `${step.key} ${step.state} ${step.reason}`.includes(text));
    const rest = found.length > MOST_ROWS ? [faint(`And ${whole(found.length - MOST_ROWS)} more, which the filter finds.`)] : [];
    list.replaceChildren(table(columns, found.slice(0, MOST_ROWS)), ...rest);
  };
  show("");
  const filter = html("input", { type: "search", class: "end", placeholder: "filter the list", oninput: (event) => show(event.target.value) });
  return content.steps.length && section("Steps", filter, graph(content.steps), list);
}

function restarts() {
  const rows = attempts.filter(({ step }) => step.attempts.some((attempt) => attempt.cause !== "done"));
  if (!rows.length) return section("Attempts", faint("No attempt has failed or been preempted."));
  const lost = rows.reduce((sum, row) => sum + row.steps_lost, 0);
  const preemptions = rows.filter((row) => row.cause === "preempted").length;
  const columns = [
    ["step", (row) => row.step.name],
    ["attempt", (row) => row.number, true],
    ["ended", (row) => pill({ done: "done", error: "failed" }[row.cause] ?? "resume", row.cause)],
    ["detail", (row) => row.detail],
    ["steps lost", (row) => (row.cause === "done" ? "–" : whole(row.steps_lost)), true],
    ["took", (row) => duration(row.seconds), true],
    ["at", (row) => date(row.time), true],
  ];
  return section("Attempts", faint(`${plural(preemptions, "preemption")}, ${plural(lost, "step")} known to be lost`), table(columns, rows.slice(0, MOST_ROWS)));
}

const parts = [header, failures, spikes, verdicts, warnings, results, training, layers, summaries, sweeps, differences, figures, steps, restarts];
document.querySelector("main").append(...parts.map((part) => part()).filter(Boolean));
for (const each of document.querySelectorAll("section[id]")) {
  document.querySelector("nav").append(html("a", { href: `#${each.id}` }, each.querySelector("h2").textContent));
}
for (const log of document.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
Promise.allSettled(drawing).then(() => (document.body.dataset.ready = "true"));
