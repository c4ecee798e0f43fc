// The host in a notebook. It asks Python for each piece that it is to show.

const MOST_PIECES = 1024, PATIENCE_MS = 3000;
const NO_ANSWER = "Python does not answer. Run this cell again if the kernel was restarted, or wait if it is busy.";

function render({ model, el }) {
  let sceneId = null, pieces, wanted = [], lastRequest, timer, isSilent = false;

  const giveUp = () => ((isSilent = true), shown.say(""), shown.redraw());

  function ask(request) {
    timer ??= setTimeout(giveUp, PATIENCE_MS);
    lastRequest = Math.random(); // other views of this widget get the answer too
    try {
      model.send({ ...request, id: lastRequest });
    } catch { // JupyterLab knows that the kernel is gone
      giveUp();
    }
  }

  const shown = explorer(model, {
    fetch(name) {
      const { id } = model.get("scene");
      if (id !== sceneId || pieces.size > MOST_PIECES) [sceneId, pieces, wanted] = [id, new Map(), []];
      if (pieces.has(name)) return pieces.get(name);
      pieces.set(name, undefined);
      if (wanted.push(name) === 1) queueMicrotask(() => wanted.length && ask({ scene: sceneId, pieces: wanted.splice(0) }));
    },
    whyMissing: () => (isSilent ? "no answer from Python" : "on its way from Python"),
    trouble: () => isSilent && NO_ANSWER,
    choose: (name) => ask({ choose: name }),
  }, el);

  model.on("msg:custom", (answer, buffers) => {
    if (answer.id === lastRequest) {
      clearTimeout(timer);
      const wasSilent = isSilent;
      [timer, isSilent] = [null, false];
      if (wasSilent || answer.error) shown.say(answer.error);
    }
    if (answer.scene === sceneId) buffers.forEach((buffer, i) => pieces.set(answer.pieces[i], buffer));
    shown.redraw();
  });

  // JupyterLab takes keys such as "a" and "x" as commands, unless the focused element itself says no.
  for (const node of el.querySelectorAll("[tabindex], input, select")) node.dataset.lmSuppressShortcuts = true;
  return keepInView(shown.panel);
}

// Slides an element within its parent to stay in sight, and returns a function that stops it.
// `position: sticky` cannot, since a notebook puts each output in a box that clips.
function keepInView(node) {
  const sight = new IntersectionObserver((entries) => {
    const { intersectionRect: seen, boundingClientRect: parent } = entries.at(-1), height = node.offsetHeight;
    const home = parent.top + node.offsetTop, top = clamp(clamp(home, seen.top, seen.bottom - height), parent.top, parent.bottom - height);
    node.style.translate = seen.height ? `0 ${top - home}px` : "";
  });
  const look = () => (sight.disconnect(), sight.observe(node.parentElement)), stop = new AbortController();
  for (const type of ["scroll", "resize", "pointerover"]) addEventListener(type, look, { capture: true, signal: stop.signal });
  new ResizeObserver(look).observe(node);
  return () => stop.abort();
}

export default { render };
