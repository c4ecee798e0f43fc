// The explorer. Every address comes from `evaluate`, on layouts that explorer.py states.

const SVG = "http://www.w3.org/2000/svg";
const MARGIN = 78, TOP = 16, GAP = 7, WIDTH = 1024;
const MEMORY_ROW = 128; // nibbles
const PADDING = "#c8c8c4", ELSEWHERE = "#fcfcfa";

// Each coordinate is written in mixed radix over its dim's (extent, stride) fragments.
function evaluate(dims, ...coordinate) {
  let offset = 0;
  dims.forEach((fragments, d) => {
    let rest = coordinate[d];
    for (const [extent, stride] of [...fragments].reverse()) {
      offset += (rest % extent) * stride;
      rest = Math.floor(rest / extent);
    }
  });
  return offset;
}

// Text goes in only as text nodes.
function make(tag, attributes = {}, ...children) {
  const isShape = ["svg", "g", "rect", "text", "path"].includes(tag);
  const node = isShape ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const count = (number) => number.toLocaleString("en-US");
const short = (number) => String(Number(number.toPrecision(5)));
const range = (length) => Array.from({ length }, (_, i) => i);

// All that is known of the value at an offset. Outside the window that is only where it lies.
function describe(scene, order, loads, offset) {
  const { layouts } = order;
  const element = evaluate(layouts.element, offset);
  const [ofStack, k] = [evaluate(layouts.line, element), evaluate(layouts.k, element)];
  const line = ofStack - order.firstLine;
  const facts = { offset, line, k, scaleIndex: evaluate(layouts.scale, ofStack, k) };
  facts.inOtherMatrix = line < 0 || line >= order.lines;
  for (const name of ["word", "byte", "nibble", "tile"]) facts[name] = evaluate(layouts[name], offset);
  for (const name of ["lane", "load"]) facts[name] = evaluate(loads[name], offset);
  facts.padding = !facts.inOtherMatrix && (line >= scene.shape[0] || k >= scene.shape[1]);
  const [i, j] = [line - scene.corner[0], k - scene.corner[1]];
  const digit = scene.codes[i]?.[j];
  if (digit === undefined) return facts;
  const code = parseInt(digit, 16), factor = scene.factors[i];
  const scale = scene.scales ? scene.scales[i][Math.floor(j / scene.block)] : 1;
  const step = Math.fround(scene.divides ? scale / factor : scale * factor);
  const value = Math.fround(Number(scene.numbers[code]) * step);
  return { ...facts, digit, code, scale, factor, value, original: scene.originals?.[i][j] };
}

// A grid of cells, each with the facts of one offset. `mark` outlines a value and its kin.
function panel({ name, rows, rowLabel, columnLabel, cell: [width, height], colour, digits, edges }) {
  let bottom = TOP;
  const tops = rows.map((row, i) => {
    if (i > 0 && name === "memory" && row[0].offset !== rows[i - 1].at(-1).offset + 1) bottom += GAP;
    return (bottom += height) - height;
  });
  const svg = make("svg", { viewBox: `0 0 ${MARGIN + WIDTH + 4} ${bottom + 3}`, class: name });
  const places = [];
  let borders = "", rules = "";
  rows.forEach((row, i) => {
    const y = tops[i];
    svg.append(make("text", { x: MARGIN - 6, y: y + height - 3, class: "label", "text-anchor": "end" }, rowLabel(row)));
    row.forEach((facts, j) => {
      const x = MARGIN + j * width;
      const box = make("rect", { x, y, width, height, fill: colour(facts), "data-offset": facts.offset });
      if (name === "matrix") box.dataset.at = `${facts.line},${facts.k}`;
      svg.append(box);
      places.push({ facts, x, y });
      const label = i === 0 && columnLabel(facts, j);
      if (label) svg.append(make("text", { x, y: TOP - 5, class: "label" }, label));
      if (name === "matrix" && facts.k % 16 === 0) rules += `M${x} ${y}v${height}h${Math.min(16, row.length - j) * width}`;
      if (j > 0 && edges(row[j - 1], facts, true)) borders += `M${x} ${y}v${height}`;
      if (i > 0 && rows[i - 1][j] && edges(rows[i - 1][j], facts, false)) borders += `M${x} ${y}h${width}`;
    });
    if (!digits) return;
    const x = row.map((_, j) => MARGIN + (j + 0.5) * width).join(" ");
    svg.append(make("text", { x, y: y + height - 3, class: "digits" }, row.map((f) => f.digit ?? "·").join("")));
  });
  const [kin, own] = [make("path", { class: "kin" }), make("path", { class: "own" })];
  svg.append(make("path", { d: rules, class: "rules" }), make("path", { d: borders, class: "edges" }), kin, own);
  const boxes = (wanted) => places.filter((p) => wanted(p.facts)).map((p) => `M${p.x} ${p.y}h${width}v${height}h${-width}z`).join("");
  const mark = (at) => {
    kin.setAttribute("d", boxes((f) => f.lane === at.lane && f.load === at.load));
    own.setAttribute("d", boxes((f) => f.offset === at.offset));
  };
  return { svg, mark };
}

function readout(scene, at) {
  const known = at.code !== undefined;
  const fields = [
    ["at", "value", at.inOtherMatrix ? "another matrix" : `[${[...scene.matrix, at.line, at.k].join(", ")}]`],
    ["offset", "offset", count(at.offset)],
    ["word", "word", count(at.word)],
    ["byte", "byte", count(at.byte)],
    ["nibble", "nibble", ["low", "high"][at.nibble]],
    ...(scene.scales ? [["scale-index", "scale number", count(at.scaleIndex)]] : []),
    ["lane", "lane", String(at.lane)],
    ["load", "warp's load", count(at.load)],
  ];
  const product = known && [
    `code 0x${at.digit} is ${scene.numbers[at.code]}`,
    scene.scales ? ` × block scale ${short(at.scale)}` : "",
    at.factor === 1 ? "" : ` ${scene.divides ? "÷" : "×"} tensor scale ${short(at.factor)}`,
    " = ",
    make("b", { "data-field": "value" }, short(at.value)),
    at.original === undefined ? "" : `, from ${at.original}`,
  ];
  return [
    make("div", { class: "fields" }, ...fields.map(([id, name, text]) => make("div", {}, name, make("b", { "data-field": id }, text)))),
    make("p", { class: "product" }, ...(product || [at.padding ? "padding" : "outside the part that is shown"])),
  ];
}

// The kernel statement. Fragments that the last change brought are marked.
function statement(dims, before) {
  const lines = dims.map((fragments, d) => {
    const shown = fragments.map(([extent, stride]) => {
      const isNew = before && !before[d].some(([e, s]) => e === extent && s === stride);
      return make(isNew ? "mark" : "span", {}, `(${extent}, ${stride})`);
    });
    return make("div", {}, make("i", {}, ["line", "block", "place"][d]), ...shown);
  });
  return make("div", { class: "statement", "data-field": "statement" }, ...lines);
}

function chooser(name, label, options, chosen, choose) {
  const select = make("select", { name }, ...options.map((text) => make("option", {}, text)));
  select.selectedIndex = chosen;
  select.addEventListener("change", () => choose(select.selectedIndex));
  return make("label", {}, label, select);
}

function render({ model, el }) {
  const root = make("div", { class: "layoutalg-explorer" });
  const COLOURINGS = ["tile", "lane", "code"];
  let [line, k] = model.get("scene").point;
  let colouring = 0, lastStatement = null;

  function set(name, value) {
    model.set(name, value);
    model.save_changes();
  }

  function draw() {
    const scene = model.get("scene"), words = model.get("words_per_load");
    const chosen = scene.orders.findIndex((order) => String(order.tile) === String(model.get("tile")));
    if (chosen < 0) return; // its layouts are on their way
    const order = scene.orders[chosen], loads = order.loads[words], widths = Object.keys(order.loads).map(Number);
    const facts = (offset) => describe(scene, order, loads, offset);
    const offsetOf = (i, j) => evaluate(order.layouts.offset, order.firstLine + i, j);
    const cells = scene.codes.map((codes, i) => range(codes.length).map((j) => facts(offsetOf(scene.corner[0] + i, scene.corner[1] + j))));
    const [tileK, tileLines] = order.tile ?? [Infinity, 1];
    const colour = (f) => {
      if (f.code === undefined) return f.padding ? PADDING : ELSEWHERE;
      const chequer = 2 * Math.floor(f.line / tileLines) + Math.floor(f.k / tileK); // neighbours differ
      const group = { tile: chequer, lane: f.lane }[COLOURINGS[colouring]];
      return group === undefined ? scene.colours.code[f.code] : scene.colours.group[group % 4];
    };
    const starts = [...new Set(cells.flat().map((f) => f.offset - (f.offset % MEMORY_ROW)))].sort((a, b) => a - b);
    const panels = [
      panel({
        name: "matrix", rows: cells, colour, cell: [Math.min(WIDTH / cells[0].length, 16), 12],
        digits: cells[0].length <= MEMORY_ROW,
        rowLabel: ([first]) => `line ${first.line}`,
        columnLabel: (f, j) => j % 32 === 0 && `k ${f.k}`,
        edges: (a, b) => order.tile && a.tile !== b.tile,
      }),
      panel({
        name: "memory", colour, cell: [WIDTH / MEMORY_ROW, 13], digits: true,
        rows: starts.map((start) => range(Math.min(MEMORY_ROW, order.size - start)).map((j) => facts(start + j))),
        rowLabel: ([first]) => count(first.byte),
        columnLabel: (_, j) => j % 16 === 0 && `+${j / 2}`,
        edges: (a, b, across) => (across ? a.lane !== b.lane : order.tile && a.tile !== b.tile),
      }),
    ];
    const details = make("div", { class: "readout", "aria-live": "polite" });
    function point(at) {
      if (at.code !== undefined) [line, k] = [at.line, at.k];
      details.replaceChildren(...readout(scene, at));
      for (const each of panels) each.mark(at);
    }

    const grids = make("div", { class: "grids", tabindex: 0 },
      make("h4", {}, "The matrix, with its tiles and each 16 values"), panels[0].svg, details,
      make("h4", {}, "Its memory by the byte, low nibble first. Lines part the lanes' loads, and a gap is memory that is left out"), panels[1].svg);
    grids.addEventListener("pointermove", ({ target }) => target.dataset?.offset && point(facts(Number(target.dataset.offset))));
    grids.addEventListener("keydown", (event) => {
      const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
      if (!step) return;
      event.preventDefault();
      event.stopPropagation();
      const next = cells[line + step[0] - scene.corner[0]]?.[k + step[1] - scene.corner[1]];
      if (next) point(next);
    });

    const focused = root.querySelector("select:focus")?.name;
    const tiles = scene.orders.map(({ tile }) => (tile ? `${tile[0]} k × ${tile[1]} lines` : "none: rows order"));
    root.replaceChildren(
      make("h3", {}, scene.title),
      make("div", { class: "top" },
        make("div", { class: "controls" },
          chooser("tile", "Tile", tiles, chosen, (i) => set("tile", scene.orders[i].tile)),
          chooser("words", "A lane loads", widths.map((w) => `${4 * w} bytes`), widths.indexOf(words), (i) => set("words_per_load", widths[i])),
          chooser("colour", "Colour by", COLOURINGS, colouring, (i) => ((colouring = i), draw()))),
        make("div", {},
          make("div", { class: "hint" }, "The statement: (extent, stride) fragments of the line, its block of 16, and the place in that"),
          statement(loads.statement, lastStatement))),
      grids,
      make("p", { class: "hint" }, "Point at a value or at memory, or click and use the arrow keys. The shaded run is one lane's load, when a warp reads the buffer in order."));
    if (focused) root.querySelector(`select[name=${focused}]`).focus();
    lastStatement = loads.statement;
    point(facts(offsetOf(line, k)));
  }

  for (const name of ["scene", "tile", "words_per_load"]) model.on(`change:${name}`, draw);
  el.append(root);
  draw();
}

// Stands in for the notebook's model in a page of its own.
function plainModel(state) {
  const listeners = {};
  return {
    get: (name) => state[name],
    set: (name, value) => ((state[name] = value), listeners[`change:${name}`]()),
    on: (event, listener) => (listeners[event] = listener),
    save_changes() {},
  };
}

export default { render };
