// A whole matrix, coloured by scale or by error. A click leads to that part of it.

class Overview {
  constructor(go) {
    this.canvas = make("canvas", { role: "img", "aria-label": "An overview of the matrix" });
    this.place = make("div", { class: "place" });
    this.legend = make("p", { class: "hint legend" });
    const frame = make("div", { class: "overview" }, this.canvas, this.place);
    this.node = make("section", {}, make("p", { class: "hint" }, make("b", {}, "The whole matrix."), " Lines run down and k across. Click or tap to go there."), frame, this.legend);
    frame.addEventListener("click", ({ clientX, clientY }) => {
      const { left, top, width, height } = this.canvas.getBoundingClientRect();
      const shares = [(clientY - top) / height, (clientX - left) / width];
      go(...shares.map((share, d) => clamp(Math.floor(share * this.covered[d]), 0, this.shape[d] - 1)));
    });
  }

  draw({ scene, fetch, whyMissing }, weight, measure) {
    const counts = scene.shape.map((extent, d) => Math.ceil(extent / scene.cell[d])), piece = fetch(`overview-${weight.matrix}`);
    [this.shape, this.covered] = [scene.shape, counts.map((count, d) => count * scene.cell[d])];
    [this.place.style.top, this.place.style.left] = [weight.line, weight.k].map((i, d) => `${(100 * (i + 0.5)) / this.covered[d]}%`);
    if (piece && piece === this.piece && measure === this.measure) return;
    Object.assign(this, { piece, measure });
    [this.canvas.height, this.canvas.width] = counts;
    if (piece) this.#paint(scene, counts, measure === "error");
    else this.legend.replaceChildren(`Its scales are missing: ${whyMissing()}.`);
  }

  // Scales span powers of two, so their colours follow the logarithm.
  #paint({ colours: { ramp }, cell }, [rows, columns], isError) {
    const first = isError ? rows * columns : 0, numbers = range(rows * columns).map((i) => this.piece.getFloat32(4 * (first + i), true));
    const level = isError ? (number) => number : Math.log2, usable = numbers.filter((number) => Number.isFinite(level(number)));
    const [least, most] = [Math.min, Math.max].map((pick) => usable.reduce((a, b) => pick(a, b), usable[0] ?? 0));
    const channels = ramp.map((hex) => [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16)).concat(255));
    const image = new ImageData(columns, rows), span = level(most) - level(least);
    numbers.forEach((number, i) => {
      const share = clamp((level(number) - level(least)) / span, 0, 1) || 0;
      image.data.set(channels[Math.round(share * (ramp.length - 1))], 4 * i);
    });
    this.canvas.getContext("2d").putImageData(image, 0, 0);
    this.legend.replaceChildren(
      `${isError ? "The relative error" : "The largest scale"} of each ${cell[0]} × ${cell[1]} weights: `,
      make("span", {}, make("span", { "data-field": "least" }, short(least)),
        make("i", { style: `background: linear-gradient(to right, ${ramp})` }), make("span", { "data-field": "most" }, short(most))));
  }
}
