// The two grids of nibbles: a part of the matrix, and a part of its memory.

const ROWS = 16, ROW_HEIGHT = 15, HEADER = 18, CHARACTER = 7.3, LEAST_CELL = 8, MOST_CELL = 14;
const HEX = "0123456789abcdef";

// A grid tells its listener of `point(nibble or null)`, `select(nibble)` and `key(event)`.
class Grid {
  constructor(name, title, help, listener) {
    this.name = name;
    this.svg = make("svg", { "aria-hidden": true });
    this.texts = make("div", { class: "texts", "aria-hidden": true });
    this.marks = make("svg", { "aria-hidden": true, class: "marks" });
    this.cursor = make("div", { class: "cursor" });
    this.frame = make("div", { class: `grid ${name}`, tabindex: 0, role: "application", "aria-label": `${title} ${help}` }, this.svg, this.marks, this.cursor, this.texts);
    this.node = make("section", {}, make("p", { class: "hint" }, make("b", {}, title), ` ${help}`), this.frame);
    this.frame.addEventListener("pointermove", (event) => event.pointerType !== "touch" && listener.point(this.#under(event)));
    this.frame.addEventListener("pointerleave", () => listener.point(null));
    this.frame.addEventListener("click", (event) => this.#under(event) && listener.select(this.#under(event)));
    this.frame.addEventListener("keydown", (event) => listener.key(event));
  }

  #corner(row, column) {
    return [this.margin + column * this.cell, HEADER + row * ROW_HEIGHT];
  }

  #under({ clientX, clientY }) {
    const { left, top } = this.svg.getBoundingClientRect();
    return this.cells[quotient(clientY - top - HEADER, ROW_HEIGHT)]?.[quotient(clientX - left - this.margin, this.cell)] ?? null;
  }

  // Takes as many columns, a power of two, as are legible in `width` beside row labels as long as `label`.
  fit(width, label) {
    this.margin = Math.ceil(String(label).length * CHARACTER) + 8;
    const room = width - this.margin - 2;
    this.columns = 2 ** clamp(Math.floor(Math.log2(Math.max(room, 1) / LEAST_CELL)), 4, 8);
    this.cell = clamp(Math.floor((2 * room) / this.columns) / 2, LEAST_CELL, MOST_CELL);
  }

  // Whether this view, which is a list of whatever it depends on, is not the one last drawn.
  isStale(...view) {
    const before = this.view;
    this.view = [this.columns, this.cell, ...view];
    return this.view.some((each, i) => each !== before?.[i]);
  }

  // Faint lines stand every `ruled` columns. `edge` says where a strong one parts a cell from the one
  // before it or above it. Digits stand close together in groups of `grouped`.
  draw(cells, { rows, colour, rowLabel, columnLabel, ruled, edge, grouped }) {
    const { margin, cell } = this, fills = new Map(), columns = cells[0].length;
    let edges = "";
    cells.forEach((row, i) => row.forEach((at, j) => {
      const [x, y] = this.#corner(i, j), fill = colour(at);
      fills.set(fill, (fills.get(fill) ?? "") + box(x, y, cell, ROW_HEIGHT));
      if (i > 0 && edge(cells[i - 1][j], at, false)) edges += `M${x} ${y}h${cell}`;
      if (j > 0 && edge(row[j - 1], at, true)) edges += `M${x} ${y}v${ROW_HEIGHT}`;
    }));
    const every = (step) => range(Math.ceil(columns / step)).map((j) => j * step);
    const rules = every(ruled).map((j) => `M${margin + j * cell} ${HEADER}v${cells.filter((row) => j < row.length).length * ROW_HEIGHT}`);
    const digits = cells.map((row) => row.map((at, j) => (HEX[at.code] ?? "·") + (grouped > 1 && j % grouped === grouped - 1 ? " " : "")).join(""));
    const spacing = grouped > 1 ? `word-spacing: calc(${grouped * cell}px - ${grouped + 1}ch)` : `letter-spacing: calc(${cell}px - 1ch)`;
    this.cells = cells;
    this.frame.style.height = `${HEADER + rows * ROW_HEIGHT + 2}px`;
    this.svg.replaceChildren(
      ...[...fills].map(([fill, d]) => make("path", { fill, d })),
      make("path", { d: rules.join(""), class: "rules" }), make("path", { d: edges, class: "edges" }));
    this.texts.replaceChildren(
      ...every(16).map((j) => make("div", { class: "label", style: `top: 1px; left: ${margin + j * cell}px` }, columnLabel(cells[0][j], j))),
      make("div", { class: "label", style: `width: ${margin - 6}px; text-align: right` }, cells.map((row) => rowLabel(row[0])).join("\n")),
      make("div", { style: `left: calc(${margin}px + ${grouped} * (${cell}px - 1ch) / 2); ${spacing}` }, digits.join("\n")));
    Object.assign(this.frame.dataset, { first: cells[0][0].offset, columns: this.columns, margin, cell });
  }

  // Shades the load that holds `shown`, outlines its byte, and puts the cursor on `selected`.
  mark(shown, selected) {
    const outlines = { load: "", byte: "", pointed: "" };
    let cursor = null;
    this.cells.forEach((row, i) => row.forEach(({ offset, run }, j) => {
      if (offset !== selected && run !== shown.run) return;
      const [x, y] = this.#corner(i, j);
      if (offset === selected) cursor = `left: ${x}px; top: ${y}px; width: ${this.cell}px; height: ${ROW_HEIGHT}px`;
      const outline = box(x, y, this.cell, ROW_HEIGHT);
      if (run === shown.run) outlines.load += outline;
      if (quotient(offset, 2) === shown.byte) outlines.byte += outline;
      if (offset === shown.offset && offset !== selected) outlines.pointed += outline;
    }));
    this.cursor.style = cursor ?? "display: none";
    this.marks.replaceChildren(...Object.entries(outlines).map(([name, d]) => make("path", { class: `mark-${name}`, d })));
  }
}

// The tile that a nibble is in, as [down, across]. An order with no tiles is all one.
const tileOf = ({ tile }, { line, k }) => (tile ? [quotient(line, tile[1]), quotient(k, tile[0])] : [0, 0]);
const inOtherTiles = (order, a, b) => tileOf(order, a).some((tile, d) => tile !== tileOf(order, b)[d]);

function colourer({ scene: { colours }, order }, colouring) {
  return (at) => {
    if (at.kind !== "weight") return colours[at.kind];
    if (colouring === "code") return colours.code[at.code] ?? colours.absent;
    if (colouring === "lane") return colours.lane[at.run % LANES];
    const [down, across] = tileOf(order, at);
    return colours.tile[2 * (down % 2) + (across % 2)];
  };
}

// The legend of the colours that `colourer` gives.
function colourKey({ scene: { colours, numbers }, order }, colouring) {
  const swatch = (colour, text = "") => make("i", { style: `background: ${colour}` }, text);
  const [meaning, swatches] = {
    tile: order.tile
      ? [`Each patch is a tile of ${order.tile[0]} along k by ${order.tile[1]} down, and neighbours differ:`, colours.tile.map((colour) => swatch(colour))]
      : ["This order has no tiles, so all weights are alike:", [swatch(colours.tile[0])]],
    lane: ["The lane that loads the weight:", colours.lane.map(swatch)],
    code: ["The code, and its number:", colours.code.map((colour, code) => swatch(colour, `${HEX[code]} = ${numbers[code]}`))],
  }[colouring];
  if (order.hasPadding) swatches.push(swatch(colours.padding, "padding"));
  if (order.holdsScales) swatches.push(swatch(colours.scale, "scale byte"));
  return [make("b", {}, "Colours."), make("span", {}, meaning), ...swatches];
}

// Draws the part of the matrix that holds `weight`. `edition` changes whenever pieces arrive.
function drawMatrix(grid, tensor, { matrix, line, k }, { width, colouring, edition }) {
  const [n, length] = tensor.scene.shape;
  grid.fit(width, `line ${n - 1}`);
  const [top, left] = [roundDown(line, ROWS), roundDown(k, grid.columns)];
  if (!grid.isStale(tensor, matrix, top, left, colouring, edition)) return;
  const cells = range(Math.min(ROWS, n - top)).map((i) => range(Math.min(grid.columns, length - left)).map(
    (j) => tensor.cell(tensor.offsetOf({ matrix, line: top + i, k: left + j }))));
  grid.draw(cells, {
    rows: Math.min(ROWS, n), colour: colourer(tensor, colouring), ruled: tensor.scene.block, grouped: 1,
    rowLabel: (at) => `line ${at.line}`,
    columnLabel: (at) => `k ${at.k}`,
    edge: (a, b) => inOtherTiles(tensor.order, a, b),
  });
}

// Draws the run of memory that holds `offset`.
function drawMemory(grid, tensor, offset, { width, colouring, edition }) {
  const { size } = tensor.order;
  grid.fit(width, tensor.lastByte);
  const { columns } = grid, first = roundDown(offset, ROWS * columns);
  if (!grid.isStale(tensor, first, colouring, edition)) return;
  const cells = range(Math.min(ROWS, Math.ceil((size - first) / columns))).map((i) => first + i * columns).map(
    (start) => range(Math.min(columns, size - start)).map((j) => tensor.cell(start + j)));
  grid.draw(cells, {
    rows: Math.min(ROWS, Math.ceil(size / columns)), colour: colourer(tensor, colouring), ruled: 2, grouped: 2,
    rowLabel: (at) => String(tensor.firstByte + at.offset / 2),
    columnLabel: (_, j) => `+${j / 2}`,
    edge: (a, b, across) => (across ? a.run !== b.run : inOtherTiles(tensor.order, a, b)),
  });
}

// Where a key leads in the matrix, as [line, k]. It may be outside.
function stepInMatrix({ key, shiftKey, ctrlKey, metaKey }, { line, k }, { shape: [n, length], block }) {
  const across = shiftKey ? block : 1, toCorner = ctrlKey || metaKey;
  return {
    ArrowLeft: [line, k - across], ArrowRight: [line, k + across], ArrowUp: [line - 1, k], ArrowDown: [line + 1, k],
    PageUp: [line - ROWS, k], PageDown: [line + ROWS, k],
    Home: [toCorner ? 0 : line, 0], End: [toCorner ? n - 1 : line, length - 1],
  }[key];
}

// Where a key leads in memory, as an offset. It may be outside.
function stepInMemory({ key, shiftKey, ctrlKey, metaKey }, offset, columns, size) {
  const across = shiftKey ? 1 : 2, start = roundDown(offset, columns), toEnd = ctrlKey || metaKey;
  return {
    ArrowLeft: offset - across, ArrowRight: offset + across, ArrowUp: offset - columns, ArrowDown: offset + columns,
    PageUp: offset - ROWS * columns, PageDown: offset + ROWS * columns,
    Home: toEnd ? 0 : start, End: Math.min(toEnd ? size : start + columns, size) - 1,
  }[key];
}
