// The facts of one nibble, as text. Their number never changes, so the grids below stay in place.

const fields = (...all) => make("div", { class: "fields" }, ...all.filter(Boolean).map(
  ([id, label, text]) => make("div", { class: id }, label, make("b", { "data-field": id }, String(text ?? "–")))));

const coordinateOf = (tensor, at) => `[${tensor.pointOf(at).join(", ")}]`;

// How the value comes from its code, or why there is none.
function product({ scene }, at) {
  if (at.kind === "padding") return "padding";
  if (at.code === undefined) return scene.note === undefined ? "on its way from Python" : scene.note ? "its value is not in this page" : "still loading";
  if (at.kind === "scale") return `a byte of scales: ${short(at.scale)}, for the block that starts at this weight`;
  const scaled = scene.hasScales ? ` × block scale ${short(at.scale)}` : "";
  const factor = at.factor === 1 ? "" : ` ${scene.divides ? "÷" : "×"} tensor scale ${short(at.factor)}`;
  return `code ${at.code.toString(16)} is ${scene.numbers[at.code]}${scaled}${factor}`;
}

function bothNibbles(tensor, { byte }) {
  return ["low", "high"].map((half, nibble) => {
    const at = tensor.describe(2 * byte + nibble), value = at.value === undefined ? "" : ` = ${short(at.value)}`;
    return make("span", { "data-field": half }, `${half} nibble: ${at.kind === "weight" ? coordinateOf(tensor, at) + value : at.kind}`);
  });
}

function readout(tensor, at, isSelected) {
  const { scene, order } = tensor, number = (value) => (value === undefined ? undefined : short(value));
  return [
    fields(
      ["at", isSelected ? "selected weight" : "weight pointed at", coordinateOf(tensor, at)],
      ["value", "value", number(at.value)],
      scene.hasOriginal && ["original", "original", at.kind === "weight" ? number(tensor.original(at)) ?? "not loaded" : undefined],
      ["offset", "offset", at.offset],
      ["word", "word", at.word],
      ["byte", "byte", at.byte],
      ["nibble", "nibble", ["low", "high"][at.nibble]],
      order.file && ["file-byte", "byte of the file", order.file.start + at.byte],
      scene.hasScales && ["scale-index", "scale number", at.scaleIndex],
      ["lane", "loading lane", at.lane],
      ["load", "warp's load", at.load]),
    make("div", { class: "sums" }, make("span", { "data-field": "product" }, product(tensor, at)), ...bothNibbles(tensor, at)),
  ];
}

// The order's statement. Fragments that the last change brought are marked.
function statement({ scene, order, words }, before) {
  const dims = order.statements[words], names = order.file ? ["line", "k"] : ["line", scene.block === 16 ? "block" : "run", "place"];
  const lines = dims.map((fragments, d) => make("div", {}, make("i", {}, names[d]), ...fragments.map(([extent, stride]) => {
    const isNew = before && !before[d]?.some(([e, s]) => e === extent && s === stride);
    return make(isNew ? "mark" : "span", {}, `(${extent}, ${stride})`);
  })));
  const meaning = order.file
    ? `a line and k, from nibble ${order.values.base} of the file's tensor ${order.file.tensor}`
    : `a line, its ${names[1]} of 16 weights, and the place in that`;
  return [
    make("p", { class: "hint" }, make("b", {}, "The statement."), ` The (extent, stride) fragments of ${meaning}.`),
    make("div", { class: "statement", "data-field": "statement" }, ...lines),
  ];
}
