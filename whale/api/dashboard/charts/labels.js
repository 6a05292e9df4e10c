// Labels for points, each in the nearest place where it covers no point and no other label.

import { colour } from "./chart.js";

const HEIGHT = 16;
const CHARACTER_WIDTH = 7.5;
const POINT = 16;
const NEAR = 11;
// Above to the right first, where a falling frontier leaves room.
const DIRECTIONS = [
  [1, -1],
  [1, 0],
  [0, -1],
  [-1, 1],
  [-1, 0],
  [0, 1],
  [1, 1],
  [-1, -1],
];

const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

const within = (box, area) =>
  box.x >= area.x &&
  box.y >= area.y &&
  box.x + box.width <= area.x + area.width &&
  box.y + HEIGHT <= area.y + area.height;

function* placesAround([x, y], width) {
  for (let distance = NEAR; distance < 20 * NEAR; distance += NEAR) {
    for (const [right, down] of DIRECTIONS) {
      const anchor = [x + right * distance, y + down * distance];
      const corner = { x: anchor[0] + ((right - 1) * width) / 2, y: anchor[1] + ((down - 1) * HEIGHT) / 2 };
      yield { ...corner, width, height: HEIGHT, anchor, isFar: distance > NEAR };
    }
  }
}

/** A series that labels `points`, clear of an upright line at `lineX`. `textOf` takes an index and the chart's width. */
export function labelSeries(points, textOf, lineX) {
  const { fontFamily } = getComputedStyle(document.body);
  const [ink, edge, paper] = ["text", "edge", "surface"].map(colour);
  const renderItem = ({ coordSys: area }, api) => {
    const pixels = points.map((point) => api.coord(point));
    const taken = pixels.map(([x, y]) => ({ x: x - POINT / 2, y: y - POINT / 2, width: POINT, height: POINT }));
    if (lineX) taken.push({ x: api.coord([lineX, points[0][1]])[0], y: area.y, width: 1, height: area.height });
    const children = pixels.flatMap(([x, y], index) => {
      const text = textOf(index, area.width);
      const places = [...placesAround([x, y], text.length * CHARACTER_WIDTH + 4)];
      const box = places.find((place) => within(place, area) && !taken.some((other) => overlap(place, other)));
      if (!box) return [];
      taken.push(box);
      const middle = { x: box.x + box.width / 2, y: box.y + HEIGHT / 2, align: "center", verticalAlign: "middle" };
      const line = {
        type: "line",
        shape: { x1: x, y1: y, x2: box.anchor[0], y2: box.anchor[1] },
        style: { stroke: edge },
      };
      return [
        ...(box.isFar ? [line] : []),
        { type: "text", style: { ...middle, text, fontFamily, fontSize: 12, fill: ink, backgroundColor: paper } },
      ];
    });
    return { type: "group", $mergeChildren: false, children };
  };
  return { type: "custom", silent: true, z: 3, data: points.slice(0, 1), renderItem };
}
