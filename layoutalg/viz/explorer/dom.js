// Small helpers for the other scripts.

const SVG = "http://www.w3.org/2000/svg";

// Text goes in only as text nodes.
function make(tag, attributes = {}, ...children) {
  const isShape = ["svg", "rect", "text", "path"].includes(tag);
  const node = isShape ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const range = (length) => Array.from({ length }, (_, i) => i);
const quotient = (a, b) => Math.floor(a / b);
const roundDown = (a, b) => a - (a % b);
const clamp = (number, least, most) => Math.min(Math.max(number, least), most);
const short = (number) => String(Number(number.toPrecision(5)));
const box = (x, y, width, height) => `M${x} ${y}h${width}v${height}h${-width}z`;
