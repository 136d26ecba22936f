// What the server sends. Times are RFC 3339 text.

interface Run {
  id: string;
  run_id: string;
  workflow: string;
  status: string;
  queue: string;
  limit_key: string | null;
  priority: number;
  parent_id: string | null;
  schedule: string | null;
  worker: string | null;
  created_at: string;
  started_at: string | null;
  finished_at: string | null;
  stopped_at: string | null;
  paused: boolean;
  tags: Record<string, string>;
}

interface Failure {
  kind: string;
  message: string;
  causes: string[];
}

interface Redone {
  run: string;
  key: string;
  had_succeeded: boolean;
}

interface Step {
  key: string;
  kind: string;
  branch: string;
  name: string;
  state: string;
  error: Failure | null;
  attempt: number | null;
  build: string | null;
  started_at: string | null;
  recorded_at: string | null;
  child_id: string | null;
  last_heartbeat_at: string | null;
  late: string | null;
  failed_attempts: { attempt: number; error: Failure; build: string; started_at: string; failed_at: string; retry_at: string }[];
  polling: { looks: number; first_look_at: string; last_look_at: string; next_look_at: string } | null;
}

interface Story extends Run {
  read_at: string;
  progressed_at: string | null;
  error: Failure | null;
  obstacles: { kind: string; subject: string | null; key: string | null; until: string | null; explanation: string }[];
  steps: Step[];
  earlier: number | null;
  messages: { id: number; name: string; sent_at: string; received: boolean; rejection: string | null; answered_at: string | null }[];
  stuck_at: string[];
  refusals: Record<string, string | undefined>;
  progress: { topic: string; key: string; published_at: string }[];
  past_runs: { run_id: string; continued_at: string }[];
  children: Run[];
  actions: { action: string; subject: string | null; related_id: string | null; operator: string; reason: string | null; acted_at: string }[];
}

interface Interval {
  from: string;
  created: number;
  completed: number;
  failed: number;
  cancelled: number;
  backlog: number;
}

interface WorkerInfo {
  id: string;
  host: string;
  pid: number;
  build: string;
  workflows: string[];
  queues: string[] | null;
  concurrency: number;
  running: number;
  started_at: string;
  is_live: boolean;
}

interface Overview {
  activity: Interval[];
  unfinished: { status: string; workflow: string; queue: string; runs: number }[];
  unserved: Overview["unfinished"];
  troubled: Run[];
  workers: WorkerInfo[];
}

interface FleetAction {
  id: string;
  kind: string;
  name: string;
  action: string;
  subject: string | null;
  operator: string;
  reason: string | null;
  acted_at: string;
  state: string | null;
  total: number | null;
  done: number | null;
  refused: number | null;
  stopped_by: string | null;
  error: string | null;
}

interface Problem {
  key: string;
  workflow: string;
  status: string;
  step: string | null;
  cause: string;
  runs: number;
  first_at: string;
  last_at: string;
  example: string;
}

interface RunningStep {
  workflow_id: string;
  workflow: string;
  key: string;
  attempt: number;
  seconds: number;
  worker: string;
  interrupted: boolean;
}

interface Pausable {
  name: string;
  paused: boolean;
  last_action: FleetAction | null;
}

interface WorkflowInfo extends QueueInfo {
  workers: number;
  unserved: number;
  oldest_due_seconds: number;
}

interface QueueInfo extends Pausable {
  queued: number;
  running: number;
  waiting: number;
  stalled: number;
}

interface ScheduleInfo extends Pausable {
  timing: string;
  zone: string;
  missed: string;
  overlap: string;
  workflow: string;
  next_at: string | null;
}

interface Settings {
  allows_actions: boolean;
  schema: string;
  size_limit: number;
  /** Null unless the schema is distributed. */
  nodes_down: string[] | null;
}

/** The answer to a change. Each kind of change has some of these. */
interface Answer {
  is_repeat?: boolean;
  started?: string;
  fork_id?: string | null;
  answer?: string;
  steps?: Redone[];
  compensations?: Redone[];
  maybe_undone?: Redone[];
}

interface DryRunPiece {
  as_of: number;
  total: number | null;
  outcomes: { id: string; refusal: string | null; repeats: number }[];
  next: string | null;
}

// What the scripts share.

type Content = Node | string | number | null | undefined | false | Content[];
type Params = Record<string, string | string[] | number | boolean | null | undefined>;
type Values = Record<string, string | boolean>;
type Change = { action: string } & Record<string, unknown>;
type Handler = (data: DOMStringMap, page: { settings: Settings; refresh: () => void }) => void;
type Page = (params: URLSearchParams, settings: Settings) => Promise<{ title: string; content: Content }>;
