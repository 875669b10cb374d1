# A Grafana dashboard. The chart turns it into JSON.
uid: nrl
title: nrl
schemaVersion: 39
refresh: 1m
time: {from: now-6h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - &choice
      name: namespace
      type: query
      datasource: &source {type: prometheus, uid: $datasource}
      query: label_values(nrl_run_phase, namespace)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .+
      current: {text: All, value: $__all}
    - <<: *choice
      name: run
      query: label_values(nrl_run_phase{namespace=~"$namespace"}, run)
panels:
  - title: Reward
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_reward{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Step
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_step{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Tokens a second
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_tokens_per_second{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Tokens a second per GPU
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_tokens_per_second_per_gpu{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: MFU of learning
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_mfu{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Time of a step, by phase
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: max by (namespace, run, phase) (nrl_run_phase_seconds{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}} {{phase}}"
  - title: Goodput
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_goodput{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Attempts
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: max by (namespace, run) (nrl_run_attempts{namespace=~"$namespace", run=~"$run"})
        legendFormat: "{{namespace}}/{{run}}"
  - title: Runs by phase
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (phase) (nrl_runs)
        legendFormat: "{{phase}}"
  - title: GPUs held
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (namespace) (nrl_run_gpus{namespace=~"$namespace"})
        legendFormat: "{{namespace}}"
  - title: GPU-hours in the last day
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 24, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (namespace) (increase(nrl_gpu_hours_total{namespace=~"$namespace"}[1d]))
        legendFormat: "{{namespace}}"
  - title: Restarts in the last hour
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum by (cause) (increase(nrl_restarts_total[1h]))
        legendFormat: "{{cause}}"
  - title: Reconcile time, 99th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: histogram_quantile(0.99, sum by (le) (rate(nrl_reconcile_seconds_bucket[5m])))
        legendFormat: "reconcile"
  - title: Reconciles that wait
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 32, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none}}
    targets:
      - refId: A
        expr: sum(nrl_work_queue_depth)
        legendFormat: "waiting"
