groups:
  - name: ndwire
    rules:
      - alert: NdwireDown
        expr: up{job="ndwire"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: NdwireDegraded
        # The causes that are left out have alerts of their own.
        expr: ndwire_degraded{cause!~"worker_failed|jobs_held_up"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is degraded: {{ $labels.cause }}. `ndwire status` says what to do."

      - alert: NdwireRestarting
        expr: changes(ndwire_process_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted three times or more in 30 minutes."

      - alert: NdwireInternalErrors
        expr: |
          sum by (job, instance) (increase(ndwire_requests_total{status="INTERNAL"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has answered INTERNAL. Its log has the request's id."

      - alert: NdwireUnavailable
        expr: |
          sum by (job, instance) (rate(ndwire_requests_total{status="UNAVAILABLE"}[5m]))
            / sum by (job, instance) (rate(ndwire_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of requests as UNAVAILABLE. Look for a lost GPU or cluster."

      - alert: NdwireOverloaded
        expr: |
          sum by (job, instance) (rate(ndwire_refusals_total{reason=~"SERVER_BUSY|MEMORY_BUSY"}[5m]))
            / sum by (job, instance) (rate(ndwire_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over 5% of requests for lack of room."

      - alert: NdwireBadCredentials
        expr: |
          sum by (job, instance) (rate(ndwire_refusals_total{reason=~"NO_TOKEN|BAD_TOKEN"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over one request a second for its credentials."

      - alert: NdwireCertificateExpiring
        expr: ndwire_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has under a week left. Replace its files."

      - alert: NdwireWorkerDown
        expr: ndwire_worker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} takes no work. `ndwire status` says why."

      - alert: NdwireCpuFallbacks
        expr: |
          sum by (job, instance) (rate(ndwire_cpu_fallbacks_total[10m]))
            / sum by (job, instance) (rate(ndwire_worker_graphs_total[10m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} runs over 10% of its graphs on the CPU in place of a GPU."

      - alert: NdwireGpuMemoryHigh
        expr: |
          ndwire_worker_memory_used_bytes{device=~"cuda.*"} / ndwire_worker_memory_limit_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.instance }} uses over 90% of its memory limit."

      # Not the share of the limit in use, which the cache of named tensors may rightly keep full.
      - alert: NdwireMemoryOverLimit
        expr: ndwire_process_resident_memory_bytes > 1.1 * ndwire_memory_limit_bytes + 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes far more host memory than --memory-limit."

      - alert: NdwireDiskLow
        expr: |
          ndwire_disk_free_bytes / (ndwire_disk_free_bytes + ndwire_disk_used_bytes) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under 10% of its room on disk left."

      - alert: NdwireDiskFull
        expr: |
          sum by (job, instance) (increase(ndwire_refusals_total{reason=~"DISK_FULL|DISK_LIMIT"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has refused a request for lack of room on disk."

      - alert: NdwireJobsHeldUp
        expr: ndwire_jobs_held_up > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has jobs that cannot go on. `ndwire job status` says why."

      - alert: NdwireOpenFilesHigh
        expr: ndwire_process_open_fds / ndwire_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over 80% of the files open that it may."
