
// Rows of near-square boxes, largest first. Yields each folder with its x, y, width and height.
function* boxes(folders, by, width, height) {
  const scale = (width * height) / folders.reduce((sum, folder) => sum + folder[by], 0);
  const areas = folders.map((folder) => folder[by] * scale);
  let [x, y, start] = [0, 0, 0];
  while (start < folders.length) {
    const upright = width - x >= height - y;
    const side = upright ? height - y : width - x;
    const depthOf = (end) => areas.slice(start, end).reduce((a, b) => a + b) / side;
    const worst = (end) =>
      Math.max(areas[start] / depthOf(end) ** 2, depthOf(end) ** 2 / areas[end - 1]);
    let end = start + 1;
    while (end < folders.length && worst(end + 1) <= worst(end)) end++;
    const depth = depthOf(end);
    for (let along = 0; start < end; start++) {
      const length = areas[start] / depth;
      yield [folders[start], ...(upright ? [x, y + along, depth, length] : [x + along, y, length, depth])];
      along += length;
    }
    if (upright) x += depth;
    else y += depth;
  }
}

function treemap(figure) {
  const [trail, tiles, detail] = [".trail", ".tiles", ".detail"].map((s) => figure.querySelector(s));
  const assessed = figure.dataset.behind !== "0";
  const files = (n) => `${n.toLocaleString("en")} file${n === 1 ? "" : "s"}`;
  const facts = (folder) => [
    `${folder.size}, ${files(folder.files)}`,
    ...(assessed ? [`${folder.behind[by]} can stay behind`] : []),
    ...(folder.pii_files ? [`${files(folder.pii_files)} with personal data`] : []),
  ];
  const tell = (folder) =>
    detail.replaceChildren(element("bdi", folder.name), `: ${facts(folder).join("; ")}`);
  let by = "bytes";
  let path = [JSON.parse(figure.querySelector("script").textContent)];

  function go(to) {
    path = to;
    draw();
    trail.lastChild.focus({ preventScroll: true });
  }

  function tile([folder, x, y, width, height]) {
    const shade = assessed ? Math.min(3, Math.floor((4 * folder[`rot_${by}`]) / folder[by])) : 1;
    const box = element("button", "", `shade${shade}`);
    const opens = folder.children.length > 0;
    const label = element("div", "");
    const title = element("strong", "", opens ? "opens" : "");
    title.append(element("bdi", folder.name));
    label.append(title, ...facts(folder).map((fact) => element("span", fact)));
    box.append(label);
    box.setAttribute("aria-label", [folder.name, ...facts(folder)].join("; "));
    const [across, down] = [100 / tiles.clientWidth, 100 / tiles.clientHeight];
    Object.assign(box.style, {
      left: `${x * across}%`,
      top: `${y * down}%`,
      width: `${width * across}%`,
      height: `${height * down}%`,
    });
    for (const event of ["mouseenter", "focus"]) box.addEventListener(event, () => tell(folder));
    box.addEventListener("click", () => (opens ? go([...path, folder]) : tell(folder)));
    return box;
  }

  function draw() {
    const here = path.at(-1);
    const inside = here.children.filter((folder) => folder[by]).sort((a, b) => b[by] - a[by]);
    tiles.replaceChildren(...[...boxes(inside, by, tiles.clientWidth, tiles.clientHeight)].map(tile));
    trail.replaceChildren(
      ...path.map((folder, level) => {
        const step = element("button", "");
        step.append(element("bdi", folder.name));
        step.addEventListener("click", () => go(path.slice(0, level + 1)));
        return step;
      }),
    );
    trail.lastChild.setAttribute("aria-current", "location");
    tell(here);
  }

  while (path.at(-1).children.length === 1 && path.at(-1).children[0].children.length) {
    path.push(path.at(-1).children[0]);
  }
  figure.addEventListener("change", (event) => {
    by = event.target.value;
    draw();
  });
  figure.hidden = false;
  draw();
}

document.querySelectorAll("#treemap").forEach(treemap);
