groups:
  - name: nrl
    rules:
      - alert: NrlOperatorDown
        expr: absent(nrl_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of nrl's operator acts. Runs go on, but none starts, recovers or frees its GPUs.

      - alert: NrlRunStalled
        expr: |
          max by (namespace, run) (changes(nrl_run_step[45m])) == 0
            and on (namespace, run) nrl_run_step offset 45m
            and on (namespace, run) nrl_run_phase{phase="Running"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.run }} has finished no step for an hour."

      - alert: NrlRunRestartLoop
        # By run, so that another replica of the operator continues the series.
        expr: |
          max by (namespace, run) (nrl_run_attempts)
            - min by (namespace, run) (min_over_time(nrl_run_attempts[1h])) >= 3
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.run }} has begun {{ $value }} new attempts within an hour."

      - alert: NrlRunLowGoodput
        expr: |
          max by (namespace, run) (nrl_run_goodput) < 0.5
            and on (namespace, run) nrl_run_held_seconds > 7200
            and on (namespace, run) nrl_run_gpus > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the GPU time of {{ $labels.namespace }}/{{ $labels.run }} went into steps that stay."
