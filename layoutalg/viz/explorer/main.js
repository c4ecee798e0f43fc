// Joins the parts, and keeps what is selected. Its host is a page or a widget.
//
// `model` has the traits of widget.py. `fetch` gives a piece of the scene, if it is at hand.

function explorer(model, fetch, el) {
  let tensor, weight, selected, pointed = null; // `selected` may be padding; `weight` never is
  let colouring = "tile", measure = "error", lastStatement = null, width, edition = 0;
  const set = (name, value) => (model.set(name, value), model.save_changes());
  const [title, note, status] = [make("h3"), make("p", { class: "note" }), make("p", { class: "status", role: "status" })];
  const [facts, stated, pictures] = [make("div", { "aria-live": "polite" }), make("section"), make("section", { class: "kernel" })];
  const panel = make("div", { class: "readout" }, facts, status);
  const say = (text) => (status.textContent = text);

  const point = (at) => at?.offset !== pointed?.offset && ((pointed = at), show());
  const matrix = new Grid("matrix", "The matrix.",
    "Point to look, click or tap to select. Then the arrows move by a weight, or with Shift by a block; Home, End and the page keys go further.",
    { point, select: ({ offset }) => select(offset), key: (event) => press(event, matrix) });
  const memory = new Grid("memory", "Its memory, by the byte, low nibble first.",
    "The same keys move by a byte, or with Shift by a nibble. The shaded run is one lane's load, when a warp reads the buffer in order.",
    { point, select: ({ offset }) => select(offset), key: (event) => press(event, memory) });
  const overview = new Overview((line, k) => {
    matrix.frame.focus({ preventScroll: true });
    select(tensor.offsetOf({ ...weight, line, k }), matrix);
  });

  const controls = {
    tensor: chooser("tensor", "Tensor", (name) => model.send({ choose: name })),
    expert: entry("expert", "Expert", (text) => go(`${text}, ${weight.line}, ${weight.k}`)),
    weight: entry("weight", "Go to weight", (text) => go(text, matrix)),
    byte: entry("byte", "Go to byte", (text) => {
      const offset = 2 * addressIn(text);
      if (offset < tensor.order.size) select(offset, memory);
      else say(`A byte is a number from 0 to ${tensor.order.size / 2 - 1}.`);
    }),
    tile: chooser("tile", "Tile", (key) => set("tile", key)),
    words: chooser("words", "A lane loads", (words) => set("words_per_load", Number(words))),
    colour: chooser("colour", "Colour grids by", (value) => ((colouring = value), draw())),
    measure: chooser("measure", "Colour overview by", (value) => ((measure = value), draw())),
  };

  // To the weight that a text names. In a stack, a line and k alone stay in this matrix.
  function go(text, grid) {
    const { stack, shape } = tensor.scene, numbers = numbersIn(text);
    const target = tensor.weightAt(numbers.length === 2 ? [...tensor.pointOf(weight).slice(0, -2), ...numbers] : numbers);
    if (target) select(tensor.offsetOf(target), grid);
    else say(`A weight is from ${[...stack, ...shape].fill(0).join(", ")} to ${[...stack, ...shape].map((n) => n - 1).join(", ")}.`);
  }

  function press(event, grid) {
    const { scene, order: { size } } = tensor;
    const step = grid === matrix ? stepInMatrix(event, weight, scene) : stepInMemory(event, selected, grid.columns, size);
    if (step === undefined || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    const inside = grid === matrix ? step.map((i, d) => clamp(i, 0, scene.shape[d] - 1)) : clamp(step, 0, size - 1);
    select(grid === matrix ? tensor.offsetOf({ ...weight, line: inside[0], k: inside[1] }) : inside, grid);
    if (String(inside) !== String(step)) say(`This is the edge of the ${grid.name}.`);
  }

  // With a grid, its cursor is brought into view, clear of the readout, and it takes over the keys.
  function select(offset, grid) {
    const at = tensor.describe(offset);
    [selected, pointed] = [offset, null];
    if (at.kind === "weight") {
      weight = { matrix: at.matrix, line: at.line, k: at.k };
      set("point", tensor.pointOf(weight));
    }
    say("");
    draw();
    if (grid) reveal(grid);
  }

  function reveal({ cursor, frame, name }) {
    if (root.matches(":focus-within")) frame.focus({ preventScroll: true });
    const clear = `${panel.offsetHeight + 2 * ROW_HEIGHT}px`;
    cursor.style.scrollMargin = name === "matrix" ? `${HEADER}px 0 ${clear}` : `${clear} 0 ${HEADER}px`;
    cursor.scrollIntoView({ block: "nearest" });
  }

  // After the model has changed. Its traits may arrive one at a time, and disagree until then.
  function restate() {
    const scene = model.get("scene"), words = model.get("words_per_load");
    const order = scene.orders.find(({ key }) => String(key) === String(model.get("tile")));
    const next = order && new Tensor(scene, order, words, fetch), target = next?.weightAt(model.get("point"));
    if (!target) return;
    const isSameView = tensor?.order === order && tensor.words === words;
    if (isSameView && String(tensor.pointOf(weight)) === String(model.get("point"))) return;
    [tensor, weight, selected, pointed] = [next, target, next.offsetOf(target), null];
    [title.textContent, note.textContent] = [scene.title, scene.note ?? ""];
    controls.tensor.show((model.get("names") ?? []).map((name) => [name, name]), scene.name);
    controls.tile.show(scene.orders.map(({ key, label }) => [key, label]), order.key);
    controls.words.show(Object.keys(order.statements).map((each) => [each, `${4 * each} bytes`]), words);
    controls.expert.node.hidden = !scene.stack.length;
    controls.expert.node.firstChild.textContent = `Expert, 0 to ${scene.stack.map((n) => n - 1).join(", ")}`;
    controls.weight.input.placeholder = "line, k";
    if (!isSameView) stated.replaceChildren(...statement(tensor, lastStatement));
    lastStatement = order.statements[words];
    draw();
  }

  function draw() {
    const measures = tensor.scene.hasOriginal ? ["error", "scale"] : ["scale"];
    const chosen = measures.includes(measure) ? measure : "scale", { input } = controls.expert;
    controls.colour.show(["tile", "lane", "code"].map((each) => [each, each]), colouring);
    controls.measure.show(measures.map((each) => [each, each]), chosen);
    if (!input.matches(":focus")) input.value = tensor.pointOf(weight).slice(0, -2).join(", ");
    overview.draw(tensor, weight, chosen);
    drawMatrix(matrix, tensor, weight, { width, colouring, edition });
    drawMemory(memory, tensor, selected, { width, colouring, edition });
    show();
  }

  function show() {
    const { path } = tensor.scene, at = tensor.describe(pointed?.offset ?? selected);
    facts.replaceChildren(...readout(tensor, at, at.offset === selected), path ? kernelFields(path, at) : "");
    pictures.replaceChildren(...(path ? kernelPictures(path, at.kind === "weight" ? at : weight) : []));
    for (const grid of [matrix, memory]) grid.mark(at, selected);
  }

  // A notebook takes keys such as "a" and "x" as commands, unless it is told not to.
  const root = make("div", { class: "layoutalg-explorer", "data-lm-suppress-shortcuts": true },
    title, note, make("div", { class: "controls" }, ...Object.values(controls).map(({ node }) => node)),
    overview.node, matrix.node, panel, memory.node, pictures, stated);
  el.append(root);
  for (const name of ["scene", "point", "tile", "words_per_load"]) model.on(`change:${name}`, restate);
  width = title.clientWidth;
  restate();
  new ResizeObserver(() => width !== title.clientWidth && ((width = title.clientWidth), requestAnimationFrame(draw))).observe(title);
  return { drawArrivals: () => (edition++, draw()), say, go: (text) => go(text, matrix) };
}
