// How a plan's document lays out its devices, stages and memory. Costs and verdicts come from the service.

export const MEMORY_PARTS = [
  { key: "weight_bytes", name: "Weights", colour: "weights" },
  { key: "gradient_bytes", name: "Gradients", colour: "gradients" },
  { key: "optimizer_bytes", name: "Optimizer", colour: "optimizer" },
  { key: "activation_bytes", name: "Activations", colour: "activations" },
  { key: "workspace_bytes", name: "Workspace", colour: "bubble" },
];

export const clusterSize = (cluster) => cluster.groups.reduce((sum, group) => sum + group.devices * group.count, 0);

export const microBatches = (plan) => Math.ceil(plan.batch_size / plan.micro_batch_samples);

/** Each node with its group and its first device. Devices are numbered node by node. */
export function nodesOf(cluster) {
  let first = 0;
  return cluster.groups.flatMap((group) =>
    Array.from({ length: group.count }, () => ({ group, first: (first += group.devices) - group.devices })),
  );
}

export const devicesOf = (node) => Array.from({ length: node.group.devices }, (_, index) => node.first + index);

/** How many meshes a plan has. Interleaved stages go round them, and so share devices. */
export const meshCount = (plan) => new Set(plan.stages.map((stage) => stage.devices[0])).size;

export const isInterleaved = (plan) => meshCount(plan) < plan.stages.length;

/** A mesh goes by the name of its stage, unless it runs several. */
export const meshNoun = (plan) => (isInterleaved(plan) ? "Group" : "Stage");

/** The numbers of the stages that a mesh runs. */
export function stagesOf(plan, mesh) {
  const meshes = meshCount(plan);
  return [...plan.stages.keys()].filter((stage) => stage % meshes === mesh);
}

/** How many of a stage's devices have a role: dp, cp, ep, tp or zero. Only a stage with `axes` says. */
export function degree({ mesh, axes = [] }, role) {
  return axes.reduce((devices, name, axis) => (name.split("+").includes(role) ? devices * mesh[axis] : devices), 1);
}

/** A layer's split as one phrase for each mesh axis of more than one device. Null: it follows its input. */
export function sharding(layer, stage) {
  if (!layer.split) return null;
  // However many axes it has, a layer chooses only for dp and for tp.
  const mesh = stage.axes ? [degree(stage, "dp"), degree(stage, "tp")] : stage.mesh;
  const ways = new Map();
  layer.split.forEach((split, axis) => mesh[axis] > 1 && ways.set(split, (ways.get(split) ?? 1) * mesh[axis]));
  return [...ways].map(([split, devices]) => {
    if (split === "batch") return { kind: "batch", text: `batch ×${devices}` };
    if (split === "none") return { kind: "copy", text: `replicated ×${devices}` };
    return { kind: "weight", text: `${split.replace(/:(?=\d+$)/, " dim ")} ×${devices}` };
  });
}
