// The controls. They are made once and then only updated, so that focus and scrolling stay put.

const labelled = (text, control) => make("label", {}, make("span", {}, text), control);

// `show` takes pairs of value and text, and hides a chooser that has no choice to offer.
function chooser(name, label, choose) {
  const select = make("select", { name }), node = labelled(label, select);
  let offered = [];
  select.addEventListener("change", () => choose(offered[select.selectedIndex][0]));
  const show = (options, chosen) => {
    if (options !== offered && String(options) !== String(offered)) select.replaceChildren(...options.map(([, text]) => make("option", {}, text)));
    offered = options;
    select.selectedIndex = options.findIndex(([value]) => String(value) === String(chosen));
    node.hidden = options.length < 2;
  };
  return { node, show };
}

// Enter submits the text.
function entry(name, label, submit) {
  const input = make("input", { name, autocomplete: "off", enterkeyhint: "go" });
  input.addEventListener("keydown", ({ key }) => key === "Enter" && submit(input.value));
  return { node: labelled(label, input), input };
}

// "40, 300" and "[40 300]" give [40, 300]. Anything else gives no numbers.
const numbersIn = (text) => (/^[\s([]*\d+([\s,]+\d+)*[\s)\]]*$/.test(text) ? text.match(/\d+/g).map(Number) : []);

// "1,601" and "0x641" give 1601. Anything else gives NaN.
const addressIn = (text) => (/^\s*(\d[\d,_]*|0x[\da-f]+)\s*$/i.test(text) ? Number(text.replace(/[,_]/g, "")) : NaN);
