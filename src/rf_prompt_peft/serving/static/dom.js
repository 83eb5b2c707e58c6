export const getElement = (id) => document.getElementById(id);

/** Create an element. Strings in `children` become text nodes, so they are never parsed as HTML. */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
