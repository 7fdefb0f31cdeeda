# In each test the server `ill` must fire, though not too early, and `well` must not.
rule_files:
  - alerts.yml

tests:
  - name: NdwireDown
    interval: 1m
    input_series:
      - series: up{job="ndwire",instance="ill"}
        values: 0x30
      - series: up{job="ndwire",instance="well"}
        values: 1 0 1x28
    alert_rule_test:
      - {alertname: NdwireDown, eval_time: 1m, exp_alerts: []}
      - alertname: NdwireDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: critical}
            exp_annotations:
              summary: "ill does not answer Prometheus."

  - name: NdwireDegraded
    interval: 1m
    input_series:
      - series: ndwire_degraded{job="ndwire",instance="ill",cause="no_workers"}
        values: 1x30
      - series: ndwire_degraded{job="ndwire",instance="ill",cause="jobs_held_up"}
        values: 1x30
      - series: ndwire_degraded{job="ndwire",instance="well",cause="no_workers"}
        values: 0 1 0x28
    alert_rule_test:
      - {alertname: NdwireDegraded, eval_time: 1m, exp_alerts: []}
      - alertname: NdwireDegraded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, cause: no_workers, severity: warning}
            exp_annotations:
              summary: "ill is degraded: no_workers. `ndwire status` says what to do."

  - name: NdwireRestarting
    interval: 1m
    input_series:
      - series: ndwire_process_start_time_seconds{job="ndwire",instance="ill"}
        values: 1 2 3 4x10
      - series: ndwire_process_start_time_seconds{job="ndwire",instance="well"}
        values: 1 2 3x11
    alert_rule_test:
      - {alertname: NdwireRestarting, eval_time: 2m, exp_alerts: []}
      - alertname: NdwireRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill has restarted three times or more in 30 minutes."

  - name: NdwireInternalErrors
    interval: 1m
    input_series:
      - series: ndwire_requests_total{job="ndwire",instance="ill",method="Call",status="INTERNAL"}
        values: 0 0 0 1x20
      - series: ndwire_requests_total{job="ndwire",instance="ill",method="Call",status="INVALID_ARGUMENT"}
        values: 0x23
      - series: ndwire_requests_total{job="ndwire",instance="well",method="Call",status="INTERNAL"}
        values: 7x23
      - series: ndwire_requests_total{job="ndwire",instance="well",method="Call",status="INVALID_ARGUMENT"}
        values: 0+60x23
    alert_rule_test:
      - {alertname: NdwireInternalErrors, eval_time: 2m, exp_alerts: []}
      - alertname: NdwireInternalErrors
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill has answered INTERNAL. Its log has the request's id."

  - name: NdwireUnavailable
    interval: 1m
    input_series:
      - series: ndwire_requests_total{job="ndwire",instance="ill",method="Call",status="UNAVAILABLE"}
        values: 0+6x30
      - series: ndwire_requests_total{job="ndwire",instance="ill",method="Call",status="OK"}
        values: 0+94x30
      - series: ndwire_requests_total{job="ndwire",instance="well",method="Call",status="UNAVAILABLE"}
        values: 0+4x30
      - series: ndwire_requests_total{job="ndwire",instance="well",method="Call",status="OK"}
        values: 0+96x30
    alert_rule_test:
      - {alertname: NdwireUnavailable, eval_time: 4m, exp_alerts: []}
      - alertname: NdwireUnavailable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: critical}
            exp_annotations:
              summary: "ill fails over 5% of requests as UNAVAILABLE. Look for a lost GPU or cluster."

  - name: NdwireOverloaded
    interval: 1m
    input_series:
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="SERVER_BUSY"}
        values: 0+3x30
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="MEMORY_BUSY"}
        values: 0+3x30
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="WORK_LIMIT"}
        values: 0x30
      - series: ndwire_requests_total{job="ndwire",instance="ill",method="Call",status="OK"}
        values: 0+100x30
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="SERVER_BUSY"}
        values: 0+2x30
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="MEMORY_BUSY"}
        values: 0+2x30
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="WORK_LIMIT"}
        values: 0+50x30
      - series: ndwire_requests_total{job="ndwire",instance="well",method="Call",status="OK"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: NdwireOverloaded, eval_time: 9m, exp_alerts: []}
      - alertname: NdwireOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill refuses over 5% of requests for lack of room."

  - name: NdwireBadCredentials
    interval: 1m
    input_series:
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="BAD_TOKEN"}
        values: 0+40x30
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="NO_TOKEN"}
        values: 0+40x30
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="BAD_TOKEN"}
        values: 0+25x30
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="NO_TOKEN"}
        values: 0+25x30
    alert_rule_test:
      - {alertname: NdwireBadCredentials, eval_time: 9m, exp_alerts: []}
      - alertname: NdwireBadCredentials
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill refuses over one request a second for its credentials."

  - name: NdwireWorkerDown
    interval: 1m
    input_series:
      - series: ndwire_worker_up{job="ndwire",instance="ill",worker="cuda:0",device="cuda:0"}
        values: 0x30
      - series: ndwire_worker_up{job="ndwire",instance="well",worker="cuda:0",device="cuda:0"}
        values: 1x30
    alert_rule_test:
      - {alertname: NdwireWorkerDown, eval_time: 1m, exp_alerts: []}
      - alertname: NdwireWorkerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: critical, worker: "cuda:0", device: "cuda:0"}
            exp_annotations:
              summary: "cuda:0 of ill takes no work. `ndwire status` says why."

  - name: NdwireCpuFallbacks
    interval: 1m
    input_series:
      - series: ndwire_cpu_fallbacks_total{job="ndwire",instance="ill",worker="cuda:0",device="cuda:0"}
        values: 0+12x30
      - series: ndwire_worker_graphs_total{job="ndwire",instance="ill",worker="cpu",device="cpu"}
        values: 0+100x30
      - series: ndwire_cpu_fallbacks_total{job="ndwire",instance="well",worker="cuda:0",device="cuda:0"}
        values: 0+8x30
      - series: ndwire_worker_graphs_total{job="ndwire",instance="well",worker="cpu",device="cpu"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: NdwireCpuFallbacks, eval_time: 14m, exp_alerts: []}
      - alertname: NdwireCpuFallbacks
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: info}
            exp_annotations:
              summary: "ill runs over 10% of its graphs on the CPU in place of a GPU."

  - name: NdwireGpuMemoryHigh
    interval: 1m
    input_series:
      - series: ndwire_worker_memory_used_bytes{job="ndwire",instance="ill",worker="cuda:0",device="cuda:0"}
        values: 95x30
      - series: ndwire_worker_memory_limit_bytes{job="ndwire",instance="ill",worker="cuda:0",device="cuda:0"}
        values: 100x30
      - series: ndwire_worker_memory_used_bytes{job="ndwire",instance="ill",worker="cpu",device="cpu"}
        values: 0x30
      - series: ndwire_worker_memory_limit_bytes{job="ndwire",instance="ill",worker="cpu",device="cpu"}
        values: 100x30
      - series: ndwire_worker_memory_used_bytes{job="ndwire",instance="well",worker="cuda:0",device="cuda:0"}
        values: 85x30
      - series: ndwire_worker_memory_limit_bytes{job="ndwire",instance="well",worker="cuda:0",device="cuda:0"}
        values: 100x30
      - series: ndwire_worker_memory_used_bytes{job="ndwire",instance="well",worker="cpu",device="cpu"}
        values: 99x30
      - series: ndwire_worker_memory_limit_bytes{job="ndwire",instance="well",worker="cpu",device="cpu"}
        values: 100x30
    alert_rule_test:
      - {alertname: NdwireGpuMemoryHigh, eval_time: 14m, exp_alerts: []}
      - alertname: NdwireGpuMemoryHigh
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning, worker: "cuda:0", device: "cuda:0"}
            exp_annotations:
              summary: "cuda:0 of ill uses over 90% of its memory limit."

  - name: NdwireMemoryOverLimit
    interval: 1m
    input_series:
      - series: ndwire_process_resident_memory_bytes{job="ndwire",instance="ill"}
        values: 12500000000x30
      - series: ndwire_memory_limit_bytes{job="ndwire",instance="ill"}
        values: 10000000000x30
      - series: ndwire_process_resident_memory_bytes{job="ndwire",instance="well"}
        values: 11500000000x30
      - series: ndwire_memory_limit_bytes{job="ndwire",instance="well"}
        values: 10000000000x30
    alert_rule_test:
      - {alertname: NdwireMemoryOverLimit, eval_time: 9m, exp_alerts: []}
      - alertname: NdwireMemoryOverLimit
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill takes far more host memory than --memory-limit."

  - name: NdwireDiskLow
    interval: 1m
    input_series:
      - series: ndwire_disk_free_bytes{job="ndwire",instance="ill"}
        values: 9x30
      - series: ndwire_disk_used_bytes{job="ndwire",instance="ill"}
        values: 91x30
      - series: ndwire_disk_free_bytes{job="ndwire",instance="well"}
        values: 11x30
      - series: ndwire_disk_used_bytes{job="ndwire",instance="well"}
        values: 89x30
    alert_rule_test:
      - {alertname: NdwireDiskLow, eval_time: 9m, exp_alerts: []}
      - alertname: NdwireDiskLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill has under 10% of its room on disk left."

  - name: NdwireDiskFull
    interval: 1m
    input_series:
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="DISK_FULL"}
        values: 0 0 0 1x20
      - series: ndwire_refusals_total{job="ndwire",instance="ill",reason="MEMORY_LIMIT"}
        values: 0x23
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="DISK_FULL"}
        values: 3x23
      - series: ndwire_refusals_total{job="ndwire",instance="well",reason="MEMORY_LIMIT"}
        values: 0+1x23
    alert_rule_test:
      - {alertname: NdwireDiskFull, eval_time: 2m, exp_alerts: []}
      - alertname: NdwireDiskFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: critical}
            exp_annotations:
              summary: "ill has refused a request for lack of room on disk."

  - name: NdwireJobsHeldUp
    interval: 1m
    input_series:
      - series: ndwire_jobs_held_up{job="ndwire",instance="ill"}
        values: 1x30
      - series: ndwire_jobs_held_up{job="ndwire",instance="well"}
        values: 1x9 0 1x19
    alert_rule_test:
      - {alertname: NdwireJobsHeldUp, eval_time: 14m, exp_alerts: []}
      - alertname: NdwireJobsHeldUp
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill has jobs that cannot go on. `ndwire job status` says why."

  - name: NdwireOpenFilesHigh
    interval: 1m
    input_series:
      - series: ndwire_process_open_fds{job="ndwire",instance="ill"}
        values: 900x30
      - series: ndwire_process_max_fds{job="ndwire",instance="ill"}
        values: 1024x30
      - series: ndwire_process_open_fds{job="ndwire",instance="well"}
        values: 700x30
      - series: ndwire_process_max_fds{job="ndwire",instance="well"}
        values: 1024x30
    alert_rule_test:
      - {alertname: NdwireOpenFilesHigh, eval_time: 4m, exp_alerts: []}
      - alertname: NdwireOpenFilesHigh
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "ill has over 80% of the files open that it may."

  - name: NdwireCertificateExpiring
    interval: 1m
    input_series:
      - series: ndwire_certificate_expiry_timestamp_seconds{job="ndwire",instance="ill"}
        values: 500000x30
      - series: ndwire_certificate_expiry_timestamp_seconds{job="ndwire",instance="well"}
        values: 700000x30
    alert_rule_test:
      - {alertname: NdwireCertificateExpiring, eval_time: 9m, exp_alerts: []}
      - alertname: NdwireCertificateExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: ndwire, instance: ill, severity: warning}
            exp_annotations:
              summary: "The certificate of ill has under a week left. Replace its files."
