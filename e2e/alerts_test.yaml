# For `promtool test rules`. Each alert has a series that must raise it, and near misses that must not.
rule_files: [../charts/nrl/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'nrl_leader{pod="a"}', values: 1x9 stale}
      - {series: 'nrl_leader{pod="b"}', values: 0x10 1x9 0x20}
    alert_rule_test:
      - {alertname: NrlOperatorDown, eval_time: 19m}
      - alertname: NrlOperatorDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica of nrl's operator acts. Runs go on, but none starts, recovers or frees its GPUs.

  - interval: 1m
    input_series:
      - {series: 'nrl_run_step{namespace="a", run="stuck"}', values: 7x70}
      - {series: 'nrl_run_step{namespace="a", run="busy"}', values: 0+1x70}
      - {series: 'nrl_run_step{namespace="a", run="new"}', values: _x40 0x30}
      - {series: 'nrl_run_step{namespace="a", run="kept"}', values: 7x70}
      - {series: 'nrl_run_phase{namespace="a", run="stuck", phase="Running"}', values: 1x70}
      - {series: 'nrl_run_phase{namespace="a", run="busy", phase="Running"}', values: 1x70}
      - {series: 'nrl_run_phase{namespace="a", run="new", phase="Running"}', values: _x40 1x30}
    alert_rule_test:
      - {alertname: NrlRunStalled, eval_time: 55m}
      - alertname: NrlRunStalled
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, run: stuck}
            exp_annotations: {summary: a/stuck has finished no step for an hour.}

  - interval: 1m
    input_series:
      - {series: 'nrl_run_attempts{namespace="a", run="loops", pod="old"}', values: 1x9 2x9 stale}
      - {series: 'nrl_run_attempts{namespace="a", run="loops", pod="new"}', values: _x20 3x9 4x99}
      - {series: 'nrl_run_attempts{namespace="a", run="twice", pod="new"}', values: 8x9 9x9 10x99}
    alert_rule_test:
      - alertname: NrlRunRestartLoop
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, run: loops}
            exp_annotations: {summary: a/loops has begun 3 new attempts within an hour.}
      - {alertname: NrlRunRestartLoop, eval_time: 100m}

  - interval: 1m
    input_series:
      - {series: 'nrl_run_goodput{namespace="a", run="wasteful"}', values: 0.3x40}
      - {series: 'nrl_run_goodput{namespace="a", run="young"}', values: 0.3x40}
      - {series: 'nrl_run_goodput{namespace="a", run="stopped"}', values: 0.3x40}
      - {series: 'nrl_run_held_seconds{namespace="a", run="wasteful"}', values: 8000x40}
      - {series: 'nrl_run_held_seconds{namespace="a", run="young"}', values: 0+60x40}
      - {series: 'nrl_run_held_seconds{namespace="a", run="stopped"}', values: 8000x40}
      - {series: 'nrl_run_gpus{namespace="a", run="wasteful"}', values: 8x40}
      - {series: 'nrl_run_gpus{namespace="a", run="young"}', values: 8x40}
    alert_rule_test:
      - alertname: NrlRunLowGoodput
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, run: wasteful}
            exp_annotations: {summary: Only 30% of the GPU time of a/wasteful went into steps that stay.}
