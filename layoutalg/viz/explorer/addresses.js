// Where each weight lies and what it is. Every address comes from a layout that Python states.

const LANES = 32, WORD = 8; // nibbles

// Each coordinate is written in mixed radix over its dim's (extent, stride) fragments.
function evaluate({ dims, base }, ...coordinate) {
  let offset = base;
  dims.forEach((fragments, d) => {
    for (let i = fragments.length - 1, rest = coordinate[d]; i >= 0; i--) {
      offset += (rest % fragments[i][0]) * fragments[i][1];
      rest = quotient(rest, fragments[i][0]);
    }
  });
  return offset;
}

// The coordinate at an offset, or null in a gap. Each stride must exceed the reach of those below.
function invert(layout, offset) {
  layout.digits ??= layout.dims
    .flatMap((fragments, d) => fragments.map(([extent, stride], i) => {
      const weight = fragments.slice(i + 1).reduce((product, [finer]) => product * finer, 1);
      return { d, extent, stride, weight, step: Math.abs(stride) };
    }))
    .filter(({ extent, step }) => extent > 1 && step > 0)
    .sort((a, b) => b.step - a.step);
  const coordinate = layout.dims.map(() => 0);
  let rest = offset - layout.base;
  for (const { extent, stride } of layout.digits) if (stride < 0) rest -= (extent - 1) * stride;
  for (const { d, extent, stride, weight, step } of layout.digits) {
    const digit = quotient(rest, step);
    if (digit < 0 || digit >= extent) return null;
    coordinate[d] += weight * (stride < 0 ? extent - 1 - digit : digit);
    rest -= digit * step;
  }
  return rest === 0 ? coordinate : null;
}

// A tensor in one order. A weight is { matrix, line, k }. The host gives the pieces that hold the values.
class Tensor {
  #last;

  constructor(scene, order, words, { fetch, whyMissing }) {
    const firstByte = order.file?.start ?? 0; // a file's order counts from the start of the file
    Object.assign(this, { scene, order, words, fetch, whyMissing, firstByte, lastByte: firstByte + order.size / 2 - 1 });
    this.stack = { dims: scene.stack.map((extent, d) => [[extent, scene.stack.slice(d + 1).reduce((a, b) => a * b, 1)]]), base: 0 };
  }

  pointOf({ matrix, line, k }) {
    return [...invert(this.stack, matrix), line, k];
  }

  // Null for a point outside the tensor.
  weightAt(point) {
    const extents = [...this.scene.stack, ...this.scene.shape];
    if (point.length !== extents.length || !point.every((i, d) => i >= 0 && i < extents[d])) return null;
    return { matrix: evaluate(this.stack, ...point), line: point.at(-2), k: point.at(-1) };
  }

  offsetOf({ matrix, line, k }) {
    return evaluate(this.order.values, matrix * this.order.values.lines + line, k);
  }

  // What a grid shows of a nibble. Its kind is "weight", "padding", or in a GGUF file "scale".
  cell(offset) {
    const { scene, order: { values, scales } } = this, weight = invert(values, offset);
    const found = weight ?? invert(scales, quotient(offset, 2)), { lines } = weight ? values : scales;
    const line = found[0] % lines, k = weight ? found[1] : found[1] * scene.block;
    const kind = line >= scene.shape[0] || k >= scene.shape[1] ? "padding" : weight ? "weight" : "scale";
    const at = { offset, kind, matrix: quotient(found[0], lines), line, k, run: quotient(offset, WORD * this.words), code: undefined };
    const patch = kind === "padding" ? null : this.#patch(at);
    if (patch?.codes) {
      const [i, j] = [line - patch.top, k - patch.left];
      const byte = weight ? 4 * patch.height + ((i * patch.blocks * scene.block + j) >> 1) : patch.scales + this.#block(patch, at);
      at.code = (patch.codes.getUint8(byte) >> (4 * ((weight ? j : offset) % 2))) & 15;
    }
    return at;
  }

  // All that is known of a nibble.
  describe(offset) {
    const at = this.cell(offset), { block, scaleBytes, numbers, divides } = this.scene, { scales } = this.order;
    Object.assign(at, { byte: quotient(offset, 2), word: quotient(offset, WORD), nibble: offset % 2, lane: at.run % LANES, load: quotient(at.run, LANES) });
    if (at.kind !== "padding") at.scaleIndex = evaluate(scales, at.matrix * scales.lines + at.line, quotient(at.k, block));
    if (at.code === undefined) return at;
    const patch = this.#patch(at), own = this.#block(patch, at);
    at.scale = scaleBytes ? scaleBytes[patch.codes.getUint8(patch.scales + own)] : patch.codes.getFloat32(patch.scales + 4 * own, true);
    if (at.kind === "scale") return at;
    at.factor = patch.codes.getFloat32(4 * (at.line - patch.top), true);
    at.value = Math.fround(Number(numbers[at.code]) * Math.fround(divides ? at.scale / at.factor : at.scale * at.factor));
    return at;
  }

  original(weight) {
    const { name, top, left, width } = this.#patch(weight);
    return this.fetch(`original-${name}`)?.getFloat32(4 * ((weight.line - top) * width + weight.k - left), true);
  }

  // The patch that holds a weight. Its piece has each line's tensor scale, the codes in rows, and the scales.
  #patch({ matrix, line, k }) {
    const { patch: size, shape, block } = this.scene, top = roundDown(line, size[0]), left = roundDown(k, size[1]), last = this.#last;
    if (last?.codes && last.matrix === matrix && last.top === top && last.left === left) return last;
    const name = `${matrix}-${top / size[0]}-${left / size[1]}`, height = Math.min(size[0], shape[0] - top), width = Math.min(size[1], shape[1] - left);
    const blocks = Math.ceil(width / block), scales = height * (4 + (blocks * block) / 2);
    return (this.#last = { name, matrix, top, left, height, width, blocks, scales, codes: this.fetch(`codes-${name}`) });
  }

  #block({ top, left, blocks }, { line, k }) {
    return (line - top) * blocks + quotient(k - left, this.scene.block);
  }
}
