// The facts of one nibble, as text. Their number never changes, so the grids below stay in place.

const fields = (...all) => make("div", { class: "fields" }, ...all.filter(Boolean).map(
  ([id, label, text]) => make("div", { class: id }, label, make("b", { "data-field": id }, String(text ?? "–")))));

const coordinateOf = (tensor, at) => `[${tensor.pointOf(at).join(", ")}]`;

// How the value comes from its code, or why there is none.
function product({ scene, whyMissing }, at) {
  if (at.kind === "padding") return "padding, which holds no weight";
  if (at.code === undefined) return whyMissing();
  if (at.kind === "scale") return `scale ${short(at.scale)}, of the block that starts at that weight`;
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
  const place = coordinateOf(tensor, at);
  const [noun, name] = { weight: ["weight", place], scale: ["scale byte", `for ${place}`], padding: ["padding", "no weight"] }[at.kind];
  return [
    fields(
      ["at", isSelected ? `selected ${noun}` : `${noun} pointed at`, name],
      ["value", "value", number(at.value)],
      scene.hasOriginal && ["original", "original", at.kind === "weight" ? number(tensor.original(at)) ?? "not loaded" : undefined],
      ["offset", "offset", at.offset],
      ["word", "word", at.word],
      ["byte", order.file ? "tensor's byte" : "byte", at.byte],
      order.file && ["file-byte", "file's byte", tensor.firstByte + at.byte],
      ["nibble", "nibble", ["low", "high"][at.nibble]],
      scene.hasScales && ["scale-index", "scale number", at.scaleIndex],
      ["lane", "loading lane", at.lane],
      ["load", "warp's load", at.load]),
    make("div", { class: "sums" }, make("span", { "data-field": "product" }, product(tensor, at)), ...bothNibbles(tensor, at)),
  ];
}

// The order's statement. Fragments that the last change brought are marked.
function statement({ scene, order, words }, before) {
  const dims = order.statements[words], names = dims.length === 2 ? ["line", "k"] : ["line", scene.block === 16 ? "block" : "run", "place"];
  const lines = dims.map((fragments, d) => make("div", {}, make("i", {}, names[d]), ...fragments.map(([extent, stride]) => {
    const isNew = before && !before[d]?.some(([e, s]) => e === extent && s === stride);
    return make(isNew ? "mark" : "span", {}, `(${extent}, ${stride})`);
  })));
  const start = order.file ? `, from nibble ${order.values.base} of the file's tensor ${order.file.tensor}` : "";
  const meaning = dims.length === 2 ? `a line and k${start}` : `a line, its ${names[1]} of 16 weights, and the place in that`;
  return [
    make("p", { class: "hint" }, make("b", {}, "The statement."), ` The (extent, stride) fragments of ${meaning}.`),
    make("div", { class: "statement", "data-field": "statement" }, ...lines),
  ];
}
