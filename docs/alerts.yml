# Alert rules for Prometheus, to copy and adjust. observability.md says where the metrics come from.
#
# Every process that reports the gauges gives the figures for the whole fleet, so the rules take their maximum.
groups:
  - name: durable
    rules:
      - alert: DurableNoWorker
        expr: max(durable_live_workers) == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No worker is live." }

      - alert: DurableRunsAreLate
        expr: max by (workflow) (durable_oldest_due_seconds) > 300 unless max by (workflow) (durable_workflow_paused) == 1
        for: 5m
        labels: { severity: page }
        annotations: { summary: "A run of {{ $labels.workflow }} has been due for over five minutes. Run `durable doctor`." }

      - alert: DurableRunsAreStalled
        expr: max by (workflow) (durable_stalled_runs) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "Runs of {{ $labels.workflow }} are stalled. Run `durable problems`." }

      - alert: DurableRunsAreUnserved
        expr: max by (workflow) (durable_unserved_runs) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "No live worker serves some runs of {{ $labels.workflow }}." }

      - alert: DurableRunsAreFailing
        expr: >
          sum by (workflow) (rate(durable_passes_total{status="failed"}[10m]))
          > 0.05 * sum by (workflow) (rate(durable_passes_total{status=~"failed|completed"}[10m]))
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Over 5% of the runs of {{ $labels.workflow }} fail. Run `durable problems`." }

      - alert: DurableBacklogGrows
        expr: max by (workflow) (durable_backlog_runs) > 1000 and max by (workflow) (deriv(durable_backlog_runs[15m])) > 0
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "The backlog of {{ $labels.workflow }} has been growing for half an hour." }

      - alert: DurableStepHangs
        expr: max(durable_oldest_step_seconds) > 3600
        labels: { severity: ticket }
        annotations: { summary: "An attempt at a step has been running for over an hour. Run `durable running`." }

      - alert: DurablePauseIsForgotten
        expr: max by (workflow) (durable_workflow_paused) > 0 or max by (workflow) (durable_paused_runs) > 0
        for: 12h
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.workflow }}, or some of its runs, have been paused for half a day." }

      - alert: DurableGaugesAreStale
        expr: absent(durable_live_workers) or min(durable_gauges_age_seconds) > 120
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The gauges cannot be read, so the other alerts cannot fire. Is the database up?" }
