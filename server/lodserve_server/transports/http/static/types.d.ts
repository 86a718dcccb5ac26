// The JSON that the server sends, as far as the console reads it.

type Scalar = boolean | number | string;
type Attribute = Scalar | Scalar[];

interface Slot {
  name: string;
  doc: string;
  dtypes: string[];
  min_rank: number;
  max_rank: number;
  min_lod_levels: number;
  optional: boolean;
  is_list: boolean;
  shape: number[];
}

interface AttributeSpec {
  name: string;
  doc: string;
  type: "bool" | "int" | "float" | "string";
  is_list: boolean;
  required: boolean;
  default_value: Attribute | null;
  minimum: number | null;
  maximum: number | null;
  choices: Scalar[];
}

interface Target {
  name: string;
  kind: string;
  doc: string;
  inputs: Slot[];
  attrs: AttributeSpec[];
}

interface Tensor {
  dtype: string;
  shape: number[];
  lod: number[][];
  data: unknown;
}

interface Example {
  inputs: Record<string, Tensor | Tensor[] | undefined>;
  attrs: Record<string, Attribute | undefined>;
}

interface Detection {
  label: string;
  class: number;
  score: number | null;
  box: (number | null)[];
  keypoints?: (number | null)[][];
  corners?: (number | null)[][];
  track_id?: number;
  mask?: { runs: number[][] };
}

interface Reply {
  version: string;
  outputs: Record<string, Tensor>;
  detections?: Detection[][];
  timings: Record<string, number>;
  step_timings?: Record<string, number>;
}

interface TargetStats {
  target: string;
  requests: Record<string, number>;
  duration_counts: number[];
}

interface PipelineStatus {
  name: string;
  ready: boolean;
  error: string;
  loaded_at: number;
  version: string;
  warnings: string[];
  resident_bytes: number;
}

interface Status {
  version: string;
  isa: string;
  uptime_seconds: number;
  core_plan: { reason: string };
  workers: {
    name: string;
    cpu: number;
    pinned: boolean;
    pin_error: string;
    jobs: number;
    busy_seconds: number;
  }[];
  queue_depth: number;
  in_flight: number;
  targets: TargetStats[];
  duration_bounds_seconds: number[];
  pipelines: PipelineStatus[];
  resident_bytes: number;
  memory_used_bytes: number;
  memory_limit_bytes: number;
  temperatures: { zone: string; type: string; celsius: number }[];
}

// What the console sends. An input is a file, or JSON text, which keeps its numbers as typed.
interface Call {
  target: string;
  inputs: [string, File | string][];
  attrs: [string, string][];
  session?: string;
}
