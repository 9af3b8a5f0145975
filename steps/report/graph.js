// The graph of steps, from left to right. Each stands one column beyond its deepest input.

const NODE = { width: 226, height: 40, gapX: 44, gapY: 10, characters: 30 };
const MOST_DRAWN = 2000;

const clipEnd = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const clipStart = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

// Steps come after their inputs. Each is put as near to the middle of its inputs as the steps above it allow.
function arrange(steps) {
  const nodes = new Map();
  for (const step of steps) {
    const inputs = [...new Set(step.inputs)].map((key) => nodes.get(key)).filter(Boolean);
    nodes.set(step.key, { step, inputs, edges: [], column: Math.max(-1, ...inputs.map((input) => input.column)) + 1 });
  }
  for (const column of groupBy(nodes.values(), (node) => node.column).values()) {
    for (const node of column) node.wish = node.inputs.reduce((sum, input) => sum + input.row / node.inputs.length, 0);
    let row = -Infinity;
    for (const node of column.sort((a, b) => a.wish - b.wish)) row = node.row = Math.max(node.wish, row + 1);
    const drop = column.reduce((sum, node) => sum + (node.row - node.wish) / column.length, 0);
    for (const node of column) node.row -= drop;
  }
  const top = Math.min(...[...nodes.values()].map((node) => node.row));
  for (const node of nodes.values()) {
    node.x = 12 + node.column * (NODE.width + NODE.gapX);
    node.y = 2 + (node.row - top) * (NODE.height + NODE.gapY);
  }
  return [...nodes.values()];
}

function edge(from, to) {
  const [x0, x1, y0, y1] = [from.x + NODE.width, to.x, from.y + NODE.height / 2, to.y + NODE.height / 2];
  const path = svg("path", { d: `M${x0} ${y0}C${(x0 + x1) / 2} ${y0} ${(x0 + x1) / 2} ${y1} ${x1} ${y1}` });
  for (const node of [from, to]) node.edges.push(path);
  return path;
}

function box(node) {
  const { step } = node;
  const mark = (on) => () => node.edges.forEach((path) => path.classList.toggle("near", on));
  const attributes = { "data-state": step.state, class: step.search && "search", tabindex: 0, transform: `translate(${node.x} ${node.y})` };
  const about = [step.key, step.description, `${step.state}: ${step.reason}`, ...(step.drift ?? []).map((text) => `drift: ${text}`)];
  return svg(
    "g",
    { ...attributes, onmouseenter: mark(true), onfocus: mark(true), onmouseleave: mark(false), onblur: mark(false) },
    svg("title", {}, about.filter(Boolean).join("\n")),
    svg("rect", { width: NODE.width, height: NODE.height, rx: 7 }),
    svg("text", { x: 9, y: 17 }, clipStart(step.name, NODE.characters)),
    svg("text", { x: 9, y: 32 }, clipEnd(`${step.state} · ${step.drift?.length ? "with drift" : step.reason}`, NODE.characters + 4)),
  );
}

function graph(steps) {
  if (steps.length > MOST_DRAWN) return faint(`With more than ${whole(MOST_DRAWN)} steps, the graph is not drawn.`);
  const nodes = arrange(steps);
  const width = Math.max(...nodes.map((node) => node.x)) + NODE.width + 12;
  const height = Math.max(...nodes.map((node) => node.y)) + NODE.height + 2;
  const edges = nodes.flatMap((node) => node.inputs.map((input) => edge(input, node)));
  const size = { viewBox: `0 0 ${width} ${height}`, style: `width: 100%; max-width: ${width}px; min-width: ${0.72 * width}px` };
  return html("div", { class: "card scroll graph" }, svg("svg", size, edges, nodes.map(box)));
}
