// Follows a weight into a kernel, through the layouts of its plan.

const BANKS = 32, OPERAND_ROWS = 16, OPERAND_REGISTERS = 4;

function follow(path, { line, k }) {
  const { tile, weights, shared, fragments, atom } = path;
  const named = (layout, offset) => Object.fromEntries(invert(layout, offset).map((i, d) => [layout.names[d], i]));
  const holder = named(weights, (line % tile[0]) * tile[1] + (k % tile[1]));
  const byte = path.start + quotient(evaluate(shared, ...shared.names.map((name) => holder[name] ?? 0)), 2);
  const { tile: part, mma, lane, value } = named(fragments, holder.line * path.stepK + holder.k);
  const values = atom.dims[1].reduce((product, [extent]) => product * extent, 1), columns = (LANES * values) / OPERAND_ROWS;
  const places = range(values).map((each) => evaluate(atom, lane, each)).map((at) => [quotient(at, columns), at % columns]);
  const packed = values / OPERAND_REGISTERS;
  return { warp: holder.warp, byte, bank: quotient(byte, 4) % BANKS, part, mma, lane, value, places, columns, packed };
}

function kernelFields(path, at) {
  const found = at.kind === "weight" ? follow(path, at) : null, half = found?.packed === 2 ? ["low", "high"] : range(8);
  return fields(
    ["warp", `multiplying warp of ${path.kernel}`, found?.warp],
    ["shared", "shared byte", found?.byte],
    ["bank", "bank", found?.bank],
    ["holder", "holding lane", found?.lane],
    ["register", "register", found && `a${quotient(found.value, found.packed)}, ${half[found.value % found.packed]}`],
    ["mma", "instruction", found && `${found.mma} along k, ${found.part} down`],
    ["operand", "place in A", found && `[${found.places[found.value].join(", ")}]`]);
}

// The 32 banks, and the tensor core's operand with the places that the same lane holds.
function kernelPictures(path, weight) {
  const { bank, places, value, columns, lane, packed } = follow(path, weight), size = 16;
  const cells = (rows, width, marks) => make("svg", { width: width * size + 1, height: rows * size + 1 },
    make("path", { class: "rules", d: range(rows * width).map((i) => box((i % width) * size + 0.5, quotient(i, width) * size + 0.5, size, size)).join("") }),
    ...marks.flatMap(([[row, column], text, isOwn]) => [
      make("rect", { x: column * size + 1, y: row * size + 1, width: size - 1, height: size - 1, class: isOwn ? "own" : "held" }),
      make("text", { x: (column + 0.5) * size + 0.5, y: row * size + 12.5, "text-anchor": "middle" }, text)]));
  const figure = (title, text, picture) => make("div", {}, make("p", { class: "hint" }, make("b", {}, title), ` ${text}`), picture);
  const stages = path.stageBytes ? ` Each later stage of the ring lies ${path.stageBytes} bytes further on.` : "";
  return [
    figure("Shared memory.", `The weight is copied to this one of the 32 banks. Its byte is given for the ring's first stage.${stages}`,
      cells(2, BANKS / 2, [[[quotient(bank, BANKS / 2), bank % (BANKS / 2)], String(bank), true]])),
    figure(`Operand A of ${path.instruction}.`, `A warp's ${OPERAND_ROWS} lines by ${columns} places along k. Lane ${lane} decodes these weights, into the registers with these numbers.`,
      cells(OPERAND_ROWS, columns, places.map((place, i) => [place, String(quotient(i, packed)), i === value]))),
  ];
}
