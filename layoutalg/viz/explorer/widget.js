// The host in a notebook. It asks Python for each piece that it is to show.

const MOST_PIECES = 1024;

function render({ model, el }) {
  let sceneId = null, pieces, wanted = [];

  function fetchFromPython(name) {
    const { id } = model.get("scene");
    if (id !== sceneId || pieces.size > MOST_PIECES) [sceneId, pieces, wanted] = [id, new Map(), []];
    if (pieces.has(name)) return pieces.get(name);
    pieces.set(name, undefined);
    if (wanted.push(name) === 1) queueMicrotask(() => wanted.length && model.send({ scene: sceneId, pieces: wanted.splice(0) }));
  }

  const shown = explorer(model, fetchFromPython, el);
  model.on("msg:custom", (answer, buffers) => {
    if (answer.error) return shown.say(answer.error);
    if (answer.scene !== sceneId) return;
    answer.pieces.forEach((name, i) => pieces.set(name, buffers[i]));
    shown.drawArrivals();
  });
}

export default { render };
