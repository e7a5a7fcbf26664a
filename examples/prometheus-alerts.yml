groups:
  - name: hf-watch
    rules:
      - alert: JobHanging
        expr: hf_job_state{state="hanging"} == 1
        labels: {severity: critical}
        annotations: {summary: "No step is taken, and no save or evaluation explains it"}
      - alert: JobNotAdvancing
        expr: hf_job_seconds_since_step > 1800
        labels: {severity: critical}
        annotations: {summary: "No step for {{ $value | humanizeDuration }}"}
      - alert: JobFailed
        expr: hf_job_state{state=~"failed|killed"} == 1
        for: 5m # a restart comes sooner
        labels: {severity: critical}
        annotations: {summary: "The job has failed, and has not been restarted"}
      - alert: LossNotFinite
        expr: hf_job_loss * 0 != 0
        labels: {severity: critical}
        annotations: {summary: "The loss is not finite"}
      - alert: HostKeepsFailing
        expr: sum by (instance, host) (hf_job_incidents_total{host!=""}) >= 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.host }} has caused {{ $value }} incidents"}
      - alert: Straggler
        expr: hf_job_straggler_slowdown > 1.15
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds the others up"}
