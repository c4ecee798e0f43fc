// The controls. They are made once and then only updated, so that focus and scrolling stay put.

const labelled = (text, control) => make("label", {}, make("span", {}, text), control);

// An option's value as a link spells it: [128, 8] is "128x8", and null is "none".
const spell = (value) => (Array.isArray(value) ? value.join("x") : String(value ?? "none"));

// `show` takes pairs of value and text, and hides a chooser that has no choice to offer.
// `pick` chooses the option that is spelled so, and returns whether there is one.
function chooser(name, label, choose) {
  const select = make("select", { name }), node = labelled(label, select);
  let offered = [];
  const pick = (spelled) => {
    const option = offered.find(([value]) => spell(value) === spelled);
    if (option) choose(option[0]);
    return Boolean(option);
  };
  const show = (options, chosen) => {
    if (String(options) !== String(offered)) select.replaceChildren(...options.map(([value, text]) => make("option", { value: spell(value) }, text)));
    offered = options;
    select.value = spell(chosen);
    node.hidden = options.length < 2;
  };
  select.addEventListener("change", () => pick(select.value));
  return { node, select, show, pick };
}

// Enter submits the text. `describe` sets the label, and the hint that an empty entry shows.
function entry(name, submit) {
  const input = make("input", { name, autocomplete: "off", enterkeyhint: "go" }), node = labelled("", input);
  input.addEventListener("keydown", ({ key }) => key === "Enter" && submit(input.value));
  const describe = (label, hint) => ([node.firstChild.textContent, input.placeholder] = [label, hint]);
  return { node, input, describe };
}

// "40, 300" and "[40 300]" give [40, 300]. Anything else gives no numbers.
const numbersIn = (text) => (/^[\s([]*\d+([\s,]+\d+)*[\s)\]]*$/.test(text) ? text.match(/\d+/g).map(Number) : []);

// "1,601" and "0x641" give 1601. Anything else gives NaN.
const addressIn = (text) => (/^\s*(\d[\d,_]*|0x[\da-f]+)\s*$/i.test(text) ? Number(text.replace(/[,_]/g, "")) : NaN);
