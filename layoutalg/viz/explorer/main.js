// Joins the parts, and keeps what is selected.
//
// `model` has the traits of widget.py. The host is a page or a widget, with these functions:
//   fetch(name)    a piece of the scene, if it is at hand
//   whyMissing()   the reason that a piece is not
//   trouble()      a message that stands for as long as it holds, if any
//   choose(name)   asks for another of a checkpoint's tensors
//   drawn(link)    is told of each view, in the form that `open` takes

function explorer(model, host, el) {
  let tensor, weight, selected, pointed = null; // `selected` is an offset, which may be padding; `weight` never is
  let colouring = "tile", measure = "error", lastStatement = null, width, edition = 0;
  const set = (name, value) => (model.set(name, value), model.save_changes());
  const [title, note, status] = [make("h3"), make("p", { class: "note" }), make("p", { class: "status", role: "status" })];
  const [facts, stated, pictures] = [make("div", { "aria-live": "polite" }), make("section"), make("section", { class: "kernel" })];
  const [panel, legend] = [make("div", { class: "readout" }, status, facts), make("p", { class: "hint key" })];
  const say = (text) => (status.textContent = text || host.trouble?.() || "");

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
    tensor: chooser("tensor", "Tensor", (name) => {
      controls.tensor.select.value = tensor.scene.name; // until the other tensor has come
      say("");
      host.choose(name);
    }),
    expert: entry("expert", goToExpert),
    weight: entry("weight", (text) => goToWeight(text, matrix)),
    byte: entry("byte", goToByte),
    tile: chooser("tile", "Tile", (key) => set("tile", key)),
    words: chooser("words", "A lane loads", (words) => set("words_per_load", Number(words))),
    colour: chooser("colour", "Colour grids by", (value) => ((colouring = value), draw())),
    measure: chooser("measure", "Colour overview by", (value) => ((measure = value), draw())),
  };
  const linked = ["tile", "words", "colour", "measure"];
  const span = (extents) => `${extents.map(() => 0).join(", ")} to ${extents.map((n) => n - 1).join(", ")}`;
  const expert = () => tensor.pointOf(weight).slice(0, -2);
  controls.expert.input.addEventListener("blur", ({ target }) => {
    if (target.value !== expert().join(", ")) goToExpert(target.value);
    target.value = expert().join(", ");
  });

  function goToExpert(text) {
    const target = tensor.weightAt([...numbersIn(text), weight.line, weight.k]);
    if (target) select(tensor.offsetOf(target));
    else say(`An expert is from ${span(tensor.scene.stack)}.`);
  }

  // In a stack, a line and k alone stay in this matrix.
  function goToWeight(text, grid) {
    const { stack, shape } = tensor.scene, numbers = numbersIn(text);
    const target = tensor.weightAt(numbers.length === 2 ? [...expert(), ...numbers] : numbers);
    if (target) select(tensor.offsetOf(target), grid);
    else say(`A weight is from ${span([...stack, ...shape])}.`);
  }

  function goToByte(text) {
    const offset = 2 * (addressIn(text) - tensor.firstByte);
    if (offset >= 0 && offset < tensor.order.size) select(offset, memory);
    else say(`This tensor's bytes are ${tensor.firstByte} to ${tensor.lastByte}.`);
  }

  // A link is a weight and then the choosers, as in "9,130&tile=64x8". Padding and scales need an offset too.
  function link() {
    const choices = linked.map((name) => `${name}=${controls[name].select.value}`);
    if (selected !== tensor.offsetOf(weight)) choices.push(`offset=${selected}`);
    return [tensor.pointOf(weight), ...choices].join("&");
  }

  function open(text) {
    const choices = new URLSearchParams(text), at = [...choices.keys()].find((key) => !choices.get(key)), offset = addressIn(choices.get("offset"));
    const unknown = linked.filter((name) => choices.has(name) && !controls[name].pick(choices.get(name)));
    if (at) goToWeight(at);
    if (offset < tensor.order.size) select(offset);
    for (const name of unknown) say(`This page has no ${name} ${choices.get(name)}.`);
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
    controls.expert.input.value = expert().join(", ");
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

  // Follows the model. Its traits may arrive one at a time, and disagree until the last has.
  function followModel() {
    const scene = model.get("scene"), words = model.get("words_per_load");
    const order = scene.orders.find(({ key }) => spell(key) === spell(model.get("tile")));
    const next = order && new Tensor(scene, order, words, host), target = next?.weightAt(model.get("point"));
    if (!target) return;
    const isSameView = tensor?.order === order && tensor.words === words;
    if (isSameView && String(tensor.pointOf(weight)) === String(model.get("point"))) return;
    [tensor, weight, selected, pointed] = [next, target, next.offsetOf(target), null];
    [title.textContent, note.textContent] = [scene.title, scene.note ?? ""];
    controls.tensor.show((model.get("names") ?? []).map((name) => [name, name]), scene.name);
    controls.tile.show(scene.orders.map(({ key, label }) => [key, label]), order.key);
    controls.words.show(Object.keys(order.statements).map((each) => [each, `${4 * each} bytes`]), words);
    controls.expert.node.hidden = !scene.stack.length;
    controls.expert.input.value = expert().join(", ");
    controls.expert.describe(`Expert, ${span(scene.stack)}`, "");
    controls.weight.describe("Go to weight", "line, k");
    controls.byte.describe(order.file ? "Go to byte of the file" : "Go to byte", `from ${tensor.firstByte}`);
    if (!isSameView) stated.replaceChildren(...statement(tensor, lastStatement));
    lastStatement = order.statements[words];
    draw();
  }

  function draw() {
    const measures = tensor.scene.hasOriginal ? ["error", "scale"] : ["scale"];
    const chosen = measures.includes(measure) ? measure : "scale";
    controls.colour.show(["tile", "lane", "code"].map((each) => [each, each]), colouring);
    controls.measure.show(measures.map((each) => [each, each]), chosen);
    overview.draw(tensor, weight, chosen);
    legend.replaceChildren(...colourKey(tensor, colouring));
    drawMatrix(matrix, tensor, weight, { width, colouring, edition });
    drawMemory(memory, tensor, selected, { width, colouring, edition });
    show();
    host.drawn?.(link());
  }

  function show() {
    const { path } = tensor.scene, at = tensor.describe(pointed?.offset ?? selected);
    facts.replaceChildren(...readout(tensor, at, at.offset === selected), path ? kernelFields(path, at) : "");
    pictures.replaceChildren(...(path ? kernelPictures(path, at.kind === "weight" ? at : weight) : []));
    for (const grid of [matrix, memory]) grid.mark(at, selected);
  }

  const root = make("div", { class: "layoutalg-explorer", tabindex: -1 },
    title, note, make("div", { class: "controls" }, ...Object.values(controls).map(({ node }) => node)),
    make("div", { class: "views" }, overview.node, legend, matrix.node, panel, memory.node, pictures, stated));
  el.append(root);
  for (const name of ["scene", "point", "tile", "words_per_load"]) model.on(`change:${name}`, followModel);
  width = title.clientWidth;
  followModel();
  new ResizeObserver(() => width !== title.clientWidth && ((width = title.clientWidth), requestAnimationFrame(draw))).observe(title);
  return { root, panel, say, open, redraw: () => (edition++, draw()) };
}
