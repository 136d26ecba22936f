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
  failed_attempts: { attempt: number; error: Failure; build: string; started_at: string; failed_at: string; retry_at: string }[];
  polling: { looks: number; first_look_at: string; last_look_at: string; next_look_at: string } | null;
}

interface Story extends Run {
  read_at: string;
  progressed_at: string | null;
  error: Failure | null;
  obstacles: { kind: string; subject: string | null; until: string | null; explanation: string }[];
  steps: Step[];
  earlier: number | null;
  messages: { id: number; name: string; sent_at: string; received: boolean; rejection: string | null }[];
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

interface QueueInfo {
  name: string;
  paused: boolean;
  queued: number;
  running: number;
  waiting: number;
  stalled: number;
}

interface ScheduleInfo {
  name: string;
  timing: string;
  zone: string;
  missed: string;
  overlap: string;
  workflow: string;
  paused: boolean;
  next_at: string | null;
}

interface Settings {
  allows_actions: boolean;
  schema: string;
}

// What the scripts share.

type Content = Node | string | number | null | undefined | false | Content[];
type Params = Record<string, string | number | boolean | null | undefined>;
type Page = (params: URLSearchParams, settings: Settings) => Promise<{ title: string; content: Content }>;
